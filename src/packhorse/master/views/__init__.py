"""Turns the state of the cell into what the API shows. Nothing here changes the cell."""
