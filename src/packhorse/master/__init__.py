"""The master process. It gives the controller a clock, a database, an HTTP API and links to agents."""
