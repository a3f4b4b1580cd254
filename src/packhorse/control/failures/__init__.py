"""Decides what follows when an attempt fails: a retry on another machine, or a machine's quarantine."""
