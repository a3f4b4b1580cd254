"""Questions about what would happen, answered by the production controller on a copy of the cell."""
