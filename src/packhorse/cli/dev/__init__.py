"""`dev`, which runs a whole cell on this computer."""
