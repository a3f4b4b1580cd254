"""Serves what runs outside the master: other schedulers, callers that lease slots, and managers of VMs."""
