"""Reads the files that users write: jobs, namespaces, scenarios, traces, and the files of other systems."""
