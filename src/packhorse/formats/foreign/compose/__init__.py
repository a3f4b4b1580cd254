"""Converts Compose files and Swarm stacks into jobs."""
