"""Converts Amazon ECS task definitions and service definitions into jobs."""
