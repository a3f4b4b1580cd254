"""Compose files and Swarm stacks as jobs."""
