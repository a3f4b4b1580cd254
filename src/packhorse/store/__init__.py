"""Keeps the cell and its history in SQLite or PostgreSQL. All SQL is in this package."""
