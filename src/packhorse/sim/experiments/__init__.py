"""Packing experiments, which count the machines that a workload needs."""
