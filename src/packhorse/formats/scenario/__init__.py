"""The simulator's scenario files."""
