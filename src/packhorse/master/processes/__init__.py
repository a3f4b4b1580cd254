"""The master's child processes: how they are started and watched, and how frames pass between them and it."""
