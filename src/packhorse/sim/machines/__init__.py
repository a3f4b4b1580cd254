"""Fake machines. Each has the real supervisor, and only imagines the processes that it starts."""
