"""Amazon ECS task and service definitions as jobs."""
