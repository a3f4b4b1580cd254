"""Compares a job with its assignments, to find what must stop and what needs a place. One module for each kind."""
