"""Holds the commands that query the cell's record, and the commands for events and webhooks."""
