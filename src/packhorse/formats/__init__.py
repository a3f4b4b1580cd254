"""Private. The files that users write: jobs, scenarios and traces."""
