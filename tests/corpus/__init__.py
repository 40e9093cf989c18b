"""Seeded pairs of functions, sound and faulty, that measure how well two runs are compared."""
