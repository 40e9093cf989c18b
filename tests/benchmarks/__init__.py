"""Our speed beside our peers'. No part of the timed tests: run `python -m tests.benchmarks`."""
