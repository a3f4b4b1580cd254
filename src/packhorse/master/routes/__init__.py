"""The HTTP routes, with one module for each kind of resource.

OpenAPI publishes each handler's name, parameters and docstring. The first sentence of the docstring also appears in the
manual's table of routes, so it must say by itself what the route does.
"""
