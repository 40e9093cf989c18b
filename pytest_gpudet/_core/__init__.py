"""Everything that needs no pytest."""
