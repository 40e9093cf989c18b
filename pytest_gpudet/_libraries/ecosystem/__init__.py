"""Adapters for the libraries that build on an array library."""
