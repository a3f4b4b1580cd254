"""How few of a cell's own machines hold its work.

A bisection would pack the whole cell a dozen times, and its random prefixes keep as much of every pool as the fullest
pool needs. So the work is packed once. Jobs that suit the same machines go together, those with the least choice
first. They are given what their volume demands, and one more machine whenever a task finds no room.
"""
