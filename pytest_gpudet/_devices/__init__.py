"""Find GPUs, lock them, and describe the machine."""
