"""Private. Event in, changes out: everything the master decides. Pure."""
