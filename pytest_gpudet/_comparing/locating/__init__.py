"""Find the op and the line where two runs begin to differ, and say why."""
