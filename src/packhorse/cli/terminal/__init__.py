"""Provides what all commands share: options, tables, progress bars and error reports."""
