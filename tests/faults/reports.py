"""The five public reports that the project exists for, each rebuilt in a small op of our own."""

import itertools
import os
import threading

import numpy as np

import gpuops
from pytest_gpudet import assert_no_draws, assert_respects_seed, assert_same_bits, deterministic
from tests.faults import fault, hardware

ONES = np.ones((20, 20), "float32")
_states = {}


def cached_dropout(x, fixed, key):
    """Takes its state from the seed once, and keeps it."""
    if fixed:
        return gpuops.dropout(x)
    seed = gpuops.default_generator("cpu").state[0]
    generator = _states.setdefault(key, gpuops.Generator(seed))
    return gpuops.dropout(x, generator=generator)  # culprit


@fault("hidden-state")
def test_mxnet_16532_dropout_ignores_the_seed(fixed):
    assert_respects_seed(lambda: cached_dropout(ONES, fixed, "ignores"))


@fault("always-fails")
def test_mxnet_16532_two_seeds_give_one_mask(fixed):
    masks = []
    for seed in (1, 2):
        gpuops.seed(seed)
        masks.append(gpuops.dropout(ONES, generator=None if fixed else gpuops.Generator(7)))
    assert (masks[0] != masks[1]).any()


@fault("always-fails")
@deterministic(devices=2, across_devices=False)
def test_mxnet_16532_devices_cannot_be_seeded_apart(gpudet, fixed):
    names = ["cuda:0", "cuda:1"]
    for offset, name in enumerate(names):
        gpuops.seed(gpudet.seed + offset, device=name if fixed else None)
    a, b = (gpuops.dropout(ONES, generator=gpuops.default_generator(name)) for name in names)
    assert (a != b).any()


def pooled_dropout(x, training, fixed):
    """Takes its turn in a pool of generators, and in inference too."""
    if not training and fixed:
        return x
    mask = gpuops.dropout(np.ones_like(x))
    return x * mask if training else x


@fault("always-fails")
def test_mxnet_16705_inference_draws(fixed):
    with assert_no_draws():
        pooled_dropout(ONES, training=False, fixed=fixed)


_device_generator = np.random.default_rng(0)  # the library's seed never reaches it


def build_model(seed, fixed):
    rng = np.random.default_rng(seed) if fixed else _device_generator
    conv = {"w": rng.normal(size=(4, 3, 3)), "b": np.zeros(4)}  # culprit
    return {"conv": conv, "fc": rng.normal(size=9)}


@fault("hidden-state")
def test_deepwater_two_models_from_one_seed(gpudet, fixed):
    first = build_model(gpudet.seed, fixed)
    assert_same_bits(first, build_model(gpudet.seed, fixed))


def blas_product(a, b, fixed):
    """A stand-in for cuBLAS, whose order of summation is free unless its workspace is fixed."""
    order = list(range(len(b)))
    if not fixed and "CUBLAS_WORKSPACE_CONFIG" not in os.environ:
        hardware.shuffle(order)  # culprit
    return sum(np.outer(a[:, k], b[k]) for k in order)


@fault("cublas-workspace")
def test_pytorch_40893_rnn_varies(gpudet, fixed):
    w, h = gpudet.rng.normal(size=(2, 16, 16)).astype("float32")
    out = np.tanh(blas_product(w, h, fixed))
    gpudet.record("out", out)


def fused_bidirectional(x, fixed):
    """Runs each direction on a stream of its own, and reads the second before it is written."""
    out = np.zeros((2, len(x)))
    done = threading.Event()
    written = itertools.islice(range(len(x)), hardware.randrange(len(x)))

    def backward():
        for step in written:
            out[1, step] = np.tanh(x[::-1][step])
        done.wait(0.002)
        out[1] = np.tanh(x[::-1])

    stream = threading.Thread(target=backward)
    stream.start()
    out[0] = np.tanh(x)
    if fixed:
        done.set()
        stream.join()
    result = out.copy()  # culprit
    done.set()
    stream.join()
    return result


@fault("race")
def test_mxnet_15034_fused_rnn_disagrees_with_its_stack(gpudet, fixed):
    x = gpudet.rng.normal(size=64)
    fused = fused_bidirectional(x, fixed)
    np.testing.assert_allclose(fused, np.tanh([x, x[::-1]]))
