"""Plain typed values that every other package uses: jobs, machines, assignments, events and changes.

The package does no I/O and reads no clock. Most of its structs are stored or sent, so a field that is renamed keeps its
encoded name through `field(name=...)`.

There are two clocks. *Wall time* is seconds since 1970. *Cell time* is wall time without the jumps of the system clock.
Deadlines and budgets use cell time because it is steady and, unlike a monotonic clock, carries over to the next leader.
"""
