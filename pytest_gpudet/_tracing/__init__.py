"""Watching a run line by line and op by op, to find where it goes wrong."""
