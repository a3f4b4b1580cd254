"""Reads jobs' past use from other systems' records."""
