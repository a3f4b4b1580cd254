"""Chooses machines for waiting tasks, and returns the choices as a plan.

The package is pure: it reads a `Cell`, changes nothing in it, and does no I/O. Start with `engine`, which plans one
job, and `queue`, which decides which job is next.

The array code uses these terms throughout:

- A *row* is a machine's index in the cell's columns. A *position* is an index into some subset of the machines.
- An *occupant* is a live assignment, and its *place* is its index in `cell.occupants`.
- `gone` is a mask over places. It marks occupants that a calculation treats as having left already.
- `room` usually says how many more of the job's tasks each machine could take. `Machines.room()` is different: it holds
  the free amount of every resource, side by side.
- A *domain* is a set of machines that share a value of an attribute, such as a zone. Domains are numbered by *codes*,
  and code 0 stands for machines that lack the attribute.
"""
