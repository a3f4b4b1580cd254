"""Chooses machines for waiting tasks: it filters, scores and picks, and returns a plan. Pure."""
