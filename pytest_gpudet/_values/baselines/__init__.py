"""Digests in a committed file, and how far a value has moved from them."""
