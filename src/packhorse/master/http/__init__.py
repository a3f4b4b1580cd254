"""Provides what every route relies on: authentication, rights, limits, idempotency and paging."""
