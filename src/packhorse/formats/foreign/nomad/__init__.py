"""Nomad job specifications, in HCL, as jobs."""
