"""Defines the messages of the API and of the agent link. A message may gain fields, but never loses one."""
