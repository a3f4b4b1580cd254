"""Holds the master's end of each agent's connection, over which it sends orders and receives reports."""
