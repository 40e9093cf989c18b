"""The allocator that fills NumPy's arrays is Python code that C calls, so it must never raise."""

import subprocess
import sys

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
