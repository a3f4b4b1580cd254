"""The messages of the API and of the agent link. They gain fields and never lose one."""
