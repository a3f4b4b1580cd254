"""Converts Nomad job specifications, written in HCL, into jobs."""
