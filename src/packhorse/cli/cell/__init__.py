"""The commands that inspect and operate a cell: its machines, teams, use and backups."""
