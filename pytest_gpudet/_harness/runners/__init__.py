"""Running a pytest item, in this process and in fresh ones."""
