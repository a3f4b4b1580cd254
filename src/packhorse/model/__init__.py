"""Plain typed values that every other package uses: jobs, machines, assignments, events and changes. Pure."""
