"""Private. The cell in memory: its records, columns over its machines, and what "fits" means. Pure."""
