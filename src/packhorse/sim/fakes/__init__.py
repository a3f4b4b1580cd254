"""Stand-ins for the rest of what surrounds the core: masters' loops, the network, users and outside schedulers."""
