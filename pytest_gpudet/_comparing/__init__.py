"""Find where two different runs part, and whether by more than rounding."""
