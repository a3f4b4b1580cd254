"""Everything that the master decides. Events go in, and changes and orders for agents come out. Pure."""
