"""The simulator, which runs the production control code on a virtual clock, without real machines."""
