"""GPUs: finding them, leasing them, and describing the machine."""
