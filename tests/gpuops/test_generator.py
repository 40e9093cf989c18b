import copy
import pickle
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import gpuops
from gpuops._generator import defaults

ONES = np.ones(128, "float32")


def mask(generator=None):
    return gpuops.dropout(ONES, generator=generator).tobytes()


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


def test_an_earlier_state_resumes_the_stream():
    generator = gpuops.Generator(2**64 - 1)
    mask(generator)
    assert generator.state == (2**64 - 1, 1)
    second = mask(generator)
    generator.state = (2**64 - 1, 1)
    assert mask(generator) == second


def test_the_count_of_calls_wraps_around():
    generator = gpuops.Generator(1)
    generator.state = (1, 2**64 - 1)
    mask(generator)
    assert generator.state == (1, 0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_goes_on_alike_but_apart(clone):
    generator = gpuops.Generator(3)
    mask(generator)
    twin = clone(generator)
    assert mask(twin) == mask(generator)


def test_seed_reaches_every_device_even_one_not_yet_named():
    mask()
    gpuops.seed(11)
    assert {gpuops.default_generator(d).state for d in ("cpu", "cuda:0", "cuda:917")} == {(11, 0)}
    assert mask() == mask(gpuops.Generator(11))


def test_one_device_can_be_seeded_apart():
    gpuops.seed(11)
    gpuops.seed(12, device="cuda:1")
    mask()
    states = [gpuops.default_generator(device).state for device in ("cpu", "cuda:0", "cuda:1")]
    assert states == [(11, 1), (11, 0), (12, 0)]


def test_a_default_generator_that_is_held_follows_later_seeding():
    held = gpuops.default_generator("cpu:3")
    gpuops.seed(13)
    assert held is gpuops.default_generator("cpu")
    assert held.state == (13, 0)


def test_unseeded_processes_start_apart():
    code = "import gpuops; print(gpuops.default_generator('cpu').state)"
    assert python(code).stdout != python(code).stdout


def test_threads_never_share_or_skip_a_stream():
    shared, alone = gpuops.Generator(4), gpuops.Generator(4)
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as pool:
            masks = list(pool.map(mask, [shared] * 1000))
    finally:
        sys.setswitchinterval(interval)
    assert shared.state == (4, 1000)
    assert set(masks) == {mask(alone) for _ in range(1000)}


def test_gpuops_on_the_cpu_imports_neither_pytest_nor_cupy():
    code = """
import sys, numpy, gpuops
gpuops.seed(1, device="cuda:0")
x = gpuops.dropout(numpy.ones((2, 2, 2), "float32"))
gpuops.LSTM(2, 2).to("cpu").vjp(x)[1](x)
print(*sys.modules)
"""
    imported = set(python(code).stdout.split())
    assert "gpuops" in imported
    assert not imported & {"pytest", "_pytest", "pytest_gpudet", "cupy", "torch"}


@pytest.mark.parametrize(
    ("seed", "error"),
    [(-1, ValueError), (2**64, ValueError), (1.0, TypeError), (True, TypeError), (None, TypeError)],
)
def test_a_bad_seed_is_refused_and_changes_nothing(seed, error):
    before = defaults.get_state()
    for call in (gpuops.Generator, gpuops.seed, lambda seed: gpuops.seed(seed, "cpu")):
        with pytest.raises(error, match=f"seed must be .*, got {seed}"):
            call(seed)
    assert defaults.get_state() == before


@pytest.mark.parametrize("device", ["gpu", "cuda", "cuda:-1", 0, ""])
def test_a_bad_device_is_refused_and_changes_nothing(device):
    before = defaults.get_state()
    with pytest.raises(ValueError, match='device must be "cpu" or "cuda:N"'):
        gpuops.seed(1, device)
    assert defaults.get_state() == before


@pytest.mark.parametrize("state", [5, (1,), (1, 2, 3), (1, -1), (1, 2.0), (2**64, 0)])
def test_a_bad_state_is_refused_and_changes_nothing(state):
    generator = gpuops.Generator(9)
    with pytest.raises((TypeError, ValueError), match=r"(state|seed|calls) must be"):
        generator.state = state
    assert generator.state == (9, 0)
