"""Moves jobs along over time: acts on the reconcilers' findings, judges rollouts, and starts scheduled runs."""
