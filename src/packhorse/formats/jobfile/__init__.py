"""The job file. `job.py` lists its fields, and the other modules describe one group of fields each."""
