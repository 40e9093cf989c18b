"""The allocator that fills NumPy's arrays is Python code that C calls, so it must never raise."""

import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest

from pytest_gpudet._conditions.conditions import UNFILLED, Conditions
from pytest_gpudet._runs.scope import trial_scope
from pytest_gpudet._values import checks
from pytest_gpudet._values.unasked import assertions

START = """
import signal, numpy as np
from pytest_gpudet._libraries.numpy.memory import fill_new_arrays
fill_new_arrays(7)
"""


def output_of(program):
    done = subprocess.run([sys.executable, "-c", START + program], capture_output=True, text=True)
    return done.returncode, done.stderr, done.stdout.strip()


def test_what_a_signal_raises_reaches_the_test():
    program = """
signal.signal(signal.SIGALRM, signal.default_int_handler)
for turn in range(300):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        while True:
            np.ones(3) + np.ones(3)
    except KeyboardInterrupt:
        pass
print(np.empty(3, "uint8"))
"""
    assert output_of(program) == (0, "", "[7 7 7]")


def test_a_recursion_without_end_is_an_error_and_no_crash():
    program = """
def deeper(x): return deeper(x + 1)
try:
    deeper(np.ones(3))
except (RecursionError, MemoryError):
    print("raised")
"""
    assert output_of(program) == (0, "", "raised")


def test_arrays_are_filled_again_after_an_assertion_has_passed_or_failed():
    with ExitStack() as stack:
        checks.watch(stack, assertions.take_operands, everything=False)
        stack.enter_context(trial_scope(Conditions(0, host_fill=9, malloc_fill=UNFILLED)))
        np.testing.assert_allclose([1.0], [1.0])
        after_pass = np.empty(3, "uint8")
        with pytest.raises(AssertionError):
            np.testing.assert_allclose([1.0], [2.0])
        after_failure = np.empty(3, "uint8")
    assert [*after_pass, *after_failure] == [9] * 6
