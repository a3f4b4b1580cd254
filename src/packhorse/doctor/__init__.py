"""Looks a machine or a cell over, changing nothing, and says how to mend what is wrong."""
