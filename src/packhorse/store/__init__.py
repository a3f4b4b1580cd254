"""Private. The cell on disk. All SQL is here."""
