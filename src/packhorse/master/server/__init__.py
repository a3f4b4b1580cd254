"""Accepts connections, and assembles the routes into one application."""
