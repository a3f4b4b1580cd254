"""The built-in placement policies, one to a module. `packhorse.plugins` names them."""
