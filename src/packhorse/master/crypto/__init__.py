"""Manages the cell's key and certificate authority, and seals secrets."""
