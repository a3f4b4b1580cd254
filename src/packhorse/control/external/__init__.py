"""Schedulers that run outside the master: their plans, their offers, and their copies of the cell."""
