"""Stand-ins for what surrounds the core: the clock, machines, the network, masters and users."""
