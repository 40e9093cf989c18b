"""What a run can be given, and a module that puts each such thing into effect."""
