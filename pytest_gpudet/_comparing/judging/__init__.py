"""Decide whether two runs differ by rounding. Nothing here knows any op or library."""
