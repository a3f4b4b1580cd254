"""Summaries of the whole cell that many can watch at once without slowing it."""
