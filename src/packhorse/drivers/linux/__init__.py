"""What the drivers use of the kernel: cgroups, counters, priorities, users and process trees."""
