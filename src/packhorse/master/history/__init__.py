"""Reads and maintains the cell's history: queries, events, webhooks, replay and retention."""
