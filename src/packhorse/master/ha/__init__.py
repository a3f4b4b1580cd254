"""High availability: electing a leader, standing by, forwarding to the leader, and backups."""
