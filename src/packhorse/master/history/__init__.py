"""Reads and tends the record of decisions: queries, events, webhooks, replay and retention."""
