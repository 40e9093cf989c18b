"""The conditions of a traced run, for tests that have no lab."""

import time
from types import SimpleNamespace

from pytest_gpudet._diagnosis import locate

_LAB = SimpleNamespace(now=time.time())


def traced(conditions):
    return locate.traced(_LAB, conditions)
