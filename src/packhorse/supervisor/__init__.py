"""Makes an agent's decisions, without any I/O. Assignments and observations go in, and actions come out."""
