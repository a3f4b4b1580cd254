"""Turns measured use into what each task is charged, and counts how often machines met the compliance goals."""
