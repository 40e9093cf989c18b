"""Choose the results of two runs that are compared, and pair them."""
