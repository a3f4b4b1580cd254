"""Machines joining, falling silent and being drained, and the reports that their agents send."""
