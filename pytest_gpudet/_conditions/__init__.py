"""The conditions of a run, and a module that applies each of them."""
