"""Lets tasks find jobs by name, through DNS and service addresses. An agent imports it only if it serves either."""
