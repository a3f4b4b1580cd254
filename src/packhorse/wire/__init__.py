"""Private. The messages of the API and of the agent link, version 1. They gain fields and never lose one."""
