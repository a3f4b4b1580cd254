"""The commands that read the record of decisions, and those for events and webhooks."""
