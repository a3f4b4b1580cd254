"""Holds the commands that inspect and operate a cell: its machines, teams, usage and backups."""
