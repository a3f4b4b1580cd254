"""Computes summaries of the whole cell, which many callers can watch at once without slowing the master."""
