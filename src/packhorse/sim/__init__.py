"""Private. The production control code, run without real machines."""
