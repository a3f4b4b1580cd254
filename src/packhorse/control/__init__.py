"""Makes all of the master's decisions, with no I/O. Events go in, and changes and orders for agents come out."""
