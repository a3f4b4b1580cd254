"""Wraps the kernel features that the drivers use: cgroups, counters, priorities, users and process trees."""
