"""Checks a request about jobs against grants, quota and dependencies, and makes the next version of each job."""
