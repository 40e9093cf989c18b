"""Seeds, and the global generators that they are given to."""
