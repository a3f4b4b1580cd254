"""Reads and writes job files. `job.py` lists the fields, and the other modules describe one group of fields each."""
