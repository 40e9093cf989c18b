"""Planted faults. Each `test_*` here is parametrized over `fixed`: the fault, and its sound twin.

The files are not named test_*.py, so only tests/diagnosis runs them, each as a user's project.
A test's `@fault(...)` gives the cause that it must get, and `# culprit` marks the line to blame.
"""

import os
import random

import pytest

hardware = random.Random(os.getpid())
"""Stands in for a scheduler: no seed reaches it, and no two processes agree. With it a fault fires
on every machine, where true timing would fire only on some."""


def fault(cause):
    cases = [pytest.param(False, id=cause), pytest.param(True, id="fixed")]
    return pytest.mark.parametrize("fixed", cases)
