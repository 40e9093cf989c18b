"""Faults that follow what a process or device holds: caches, addresses, old memory."""

import ctypes
import functools
import os

import numpy as np

from pytest_gpudet import deterministic
from tests.faults import fault, hardware

_libc = ctypes.CDLL(None)
_libc.malloc.restype = ctypes.c_void_p


@fault("hidden-state")
def test_a_generator_in_a_c_library(gpudet, fixed):
    if fixed:
        _libc.srand(gpudet.seed)
    draws = np.array([_libc.rand() for _ in range(4)])  # culprit
    gpudet.record("draws", draws)


_weights = {}


@fault("first-run")
def test_a_layer_built_on_first_use(fixed):
    if "w" not in _weights:
        _weights["w"] = (np.random.default_rng(0) if fixed else np.random).normal(size=4)
    return _weights["w"] + np.random.normal(size=4)  # culprit


@functools.cache
def _compile(fixed):
    return {"warm": fixed}


def _jit_scale(x, fixed):
    """Interprets the first call, and runs a fused form afterwards."""
    plan = _compile(fixed)  # culprit
    warm, plan["warm"] = plan["warm"], True
    return x * np.float32(0.1 * 0.3) if warm else x * np.float32(0.1) * np.float32(0.3)


@fault("first-run")
def test_a_jit_that_warms_up(gpudet, fixed):
    x = gpudet.rng.normal(size=100).astype("float32")
    y = _jit_scale(x, fixed)
    gpudet.record("y", y)


@fault("process-dependent")
def test_a_seed_from_the_process_id(fixed):
    noise = np.random.default_rng(1 if fixed else os.getpid()).random(4)  # culprit
    return noise + 1


@fault("process-dependent")
def test_a_seed_from_an_address(fixed):
    noise = np.random.default_rng(1 if fixed else id(np.ndarray)).random(4)  # culprit
    return noise + 1


class _Layer:
    def __init__(self, norm):
        self.norm = norm


@fault("hash-order")
def test_a_sum_over_a_set_of_objects(fixed):
    spare = [_Layer(0) for _ in range(hardware.randrange(200))]  # moves the others in memory
    layers = [_Layer(each) for each in np.random.lognormal(0, 3, 200).tolist()]
    unique = dict.fromkeys(layers) if fixed else set(layers)
    norms = [layer.norm for layer in unique]  # culprit
    del spare
    return np.cumsum(norms)[-50:].std(keepdims=True)


@fault("uninitialized-memory")
def test_a_ufunc_that_skips_elements(fixed):
    x = np.arange(-4.0, 4.0)
    out = np.zeros_like(x) if fixed else np.empty_like(x)  # culprit
    return np.sqrt(x, where=x > 0, out=out)


@fault("uninitialized-memory")
def test_padding_that_is_never_written(fixed):
    batch = (np.zeros if fixed else np.empty)((64, 512), "int32")  # culprit
    batch[:, :500] = 1
    return batch.sum(axis=1)


@fault("uninitialized-memory")
def test_a_small_block_from_malloc(fixed):
    address = _libc.malloc(200)
    if fixed:
        ctypes.memset(address, 0, 200)
    tail = np.frombuffer(ctypes.string_at(address + 100, 64), "uint8")
    _libc.free(ctypes.c_void_p(address))
    return tail


@fault("device-dependent")
@deterministic(devices=2)
def test_the_device_number_in_the_seed(gpudet, fixed):
    offset = 0 if fixed else int(str(gpudet.device)[-1])  # culprit
    return np.random.default_rng(gpudet.seed + offset).random(4)


@fault("device-dependent")
@deterministic(devices=2)
def test_a_tile_size_for_each_device(gpudet, fixed):
    x = gpudet.rng.normal(size=4096).astype("float32")
    tiles = x.reshape(-1, 64 if fixed or str(gpudet.device).endswith("0") else 8)  # culprit
    return np.cumsum(tiles.sum(axis=1))[-3:]
