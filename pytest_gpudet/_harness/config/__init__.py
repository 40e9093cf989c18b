"""What the user or a parent process asked for: options, marks, and each test's plan."""
