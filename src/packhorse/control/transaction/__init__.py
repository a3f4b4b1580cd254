"""How a rule changes the cell: it records changes and decisions, and notes what to send and whom to wake."""
