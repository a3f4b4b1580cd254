"""Keeps the cell in SQLite or PostgreSQL. All SQL is here."""
