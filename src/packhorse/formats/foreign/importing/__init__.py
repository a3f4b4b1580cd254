"""Provides what all importers share, above all `Entry` for reading a foreign file and `JobBuilder` for the job."""
