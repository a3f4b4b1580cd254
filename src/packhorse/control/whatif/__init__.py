"""Answers questions about what would happen, by running the production controller on a copy of the cell."""
