"""Implements the command line. `main.py` lists the commands, and each folder holds one group of them."""
