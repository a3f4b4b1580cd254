"""Times every feature through the CLI, the SDK and the API, at a usual size and at ten times that.

To add a feature, declare a row in a module of `rows`. The module `row` says how.
"""
