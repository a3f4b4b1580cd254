"""The process driver, and its link to the keeper, which is the parent of every process task."""
