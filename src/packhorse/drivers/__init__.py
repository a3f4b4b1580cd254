"""Private. The ways to run an attempt on a real machine."""
