"""Provides high availability: electing a leader, standing by, forwarding requests to the leader, and backups."""
