"""What the user asked for: options, marks, and the plan for each test."""
