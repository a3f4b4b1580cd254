"""Private. The agent's decisions: assignments and observations in, actions out. Pure."""
