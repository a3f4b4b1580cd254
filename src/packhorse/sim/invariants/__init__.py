"""The invariants of a simulated run. Each check keeps its own state, so that it does not trust the code under test."""
