"""Follows machines as they join, fall silent and are drained, and applies the reports that their agents send."""
