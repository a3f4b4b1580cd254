"""Private. Plain typed values that every other package speaks in. Pure."""
