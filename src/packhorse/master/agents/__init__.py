"""The master's end of each agent's connection: orders go down it, and reports come up."""
