"""Everything that an agent decides. Assignments and observations go in, and actions come out. Pure."""
