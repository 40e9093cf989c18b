"""Finding why a test failed, by experiment. A new cause is a row in `experiments`."""
