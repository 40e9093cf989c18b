"""A test's result, and a module for each format that shows it."""
