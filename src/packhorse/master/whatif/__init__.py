"""Answers what-if questions on a copy of the cell, off the event loop."""
