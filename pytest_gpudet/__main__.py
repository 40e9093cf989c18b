"""`python -m pytest_gpudet` is the `gpudet` command."""

import sys

from pytest_gpudet._command import main

if __name__ == "__main__":
    sys.exit(main())
