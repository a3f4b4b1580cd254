"""Fakes for everything around the control core: the clock, machines, the network, masters and users."""
