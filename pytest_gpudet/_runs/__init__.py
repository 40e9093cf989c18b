"""Running a test many times: trials, repeats, sweeps and reruns."""
