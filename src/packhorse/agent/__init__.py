"""The agent process. It gives the supervisor a clock, a disk, drivers and a link to the master."""
