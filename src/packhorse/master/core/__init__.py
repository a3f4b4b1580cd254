"""The loop that owns the cell while this master leads, and the committing of its changes."""
