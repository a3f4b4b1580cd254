"""Private. The master: gives the controller a clock, a store, an API and links to agents."""
