"""Keeps what an operator sets up for teams: namespaces, reserved room, tokens and webhooks."""
