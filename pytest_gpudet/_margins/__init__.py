"""Measure how close each check comes to failing, and say what its tolerance should be."""
