"""Runs an attempt on a real machine, as plain processes or as containers."""
