"""The cell's key and certificate authority, and the sealing of secrets."""
