"""Values of tests that record none: what they return, check and hold."""
