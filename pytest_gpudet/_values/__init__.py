"""What a test computes: collecting it, comparing it and storing it."""
