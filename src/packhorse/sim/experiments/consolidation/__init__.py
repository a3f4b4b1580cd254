"""Finds a small set of a cell's own machines that holds all its work, for `sim compact --snapshot`.

Bisection, as in `compact`, would pack the whole cell a dozen times. Its random prefixes would also keep as much of
every machine pool as the fullest pool needs. So the work is packed once, and a smaller set may exist. Machines start
*closed* (cordoned), and are opened as they are needed:

1. System jobs go on every machine that suits them. They take room on each machine that is kept, but never cause a
   machine to be kept.
2. Jobs that suit the same machines form a batch, and the batches with the fewest machines go first. Within a batch,
   jobs that others must be near go first, then jobs that need many machines, then jobs with large tasks (`batches`).
3. A batch opens as many machines as its total request needs, starting with those that hold the most of it. More are
   opened whenever a task finds no room. A job that must spread over zones keeps the zones it can use (`opening`).
4. When the machines run out, they are copied, and the result says how many would have to be added.

A task that finds no room where its affinity requires is placed elsewhere, and counted separately. Volumes are assumed
to follow their tasks, and no room is lent or reserved.
"""
