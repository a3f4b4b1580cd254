"""The built-in placement policies, one in each module. `packhorse.plugins` registers them by name."""
