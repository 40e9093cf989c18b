"""Faults that come with doing things at once."""

import ctypes
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from threadpoolctl import threadpool_info

from tests.faults import fault, hardware


@fault("unordered-sum")
def test_atomic_adds_in_any_order(gpudet, fixed):
    values, out = gpudet.rng.normal(size=999).astype("float32"), np.zeros(3, "float32")
    arrival = slice(None) if fixed else hardware.sample(range(999), 999)  # culprit
    np.add.at(out, (np.arange(999) % 3)[arrival], values[arrival])
    return out


def _all_reduce(parts, fixed):
    total = np.zeros_like(parts[0])
    for part in parts if fixed else hardware.sample(list(parts), len(parts)):  # culprit
        total += part
    return total


@fault("unordered-sum")
def test_an_all_reduce_checked_with_a_bare_assert(gpudet, fixed):
    parts = gpudet.rng.normal(size=(12, 50))
    total = _all_reduce(parts, fixed)
    assert (total == _all_reduce(parts, fixed=True)).all()


def _augment(fixed):
    """Workers share one generator, so each gets whichever numbers are next."""
    rng = np.random.default_rng(0)
    own = rng.spawn(4)

    def work(index):
        threading.Event().wait(hardware.random() / 500)
        return (own[index] if fixed else rng).random()

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(work, range(4)))  # culprit


@fault("race")
def test_a_pool_that_shares_a_generator(fixed):
    noise = _augment(fixed)
    return np.array(noise)


def _load(rng):
    threading.Event().wait(hardware.random() / 500)
    return rng.normal(size=4)  # culprit


@fault("race")
def test_a_prefetching_thread_that_uses_the_global_generator(fixed):
    rng, outputs = np.random.default_rng(0) if fixed else np.random, []
    with ThreadPoolExecutor(1) as pool:
        for _ in range(6):
            batch = pool.submit(_load, rng)
            threading.Event().wait(hardware.random() / 500)
            mask = np.random.random(4) < 0.9
            outputs.append(batch.result() * mask)
    return outputs


def _copy_on_another_stream(x, fixed):
    """A stand-in for a missing stream wait, which blocking launches hide."""
    waits = fixed or os.environ.get("CUDA_LAUNCH_BLOCKING")
    arrived = len(x) if waits else hardware.randrange(99)  # culprit
    return np.where(np.arange(len(x)) < arrived, x, 0)


@fault("race")
def test_a_read_before_the_copy_has_arrived(gpudet, fixed):
    y = _copy_on_another_stream(gpudet.rng.normal(size=100), fixed)
    gpudet.record("y", y)


@fault("cublas-workspace")
def test_a_library_that_insists_on_the_workspace(fixed):
    """A stand-in for PyTorch's deterministic mode, which raises without the variable."""
    assert fixed or os.environ.get("CUBLAS_WORKSPACE_CONFIG") in (":4096:8", ":16:8")


def _threads():
    return threadpool_info()[0]["num_threads"]  # culprit


@fault("thread-count")
def test_one_chunk_for_each_thread(gpudet, fixed):
    x = gpudet.rng.normal(size=(1200, 8)).astype("float32")
    partial = [chunk.sum(axis=0) for chunk in np.split(x, 4 if fixed else _threads())]
    return sum(partial)


@fault("thread-count")
def test_one_generator_for_each_thread(gpudet, fixed):
    workers = 2 if fixed else threadpool_info()[0]["num_threads"]  # culprit
    return np.concatenate([rng.random(12 // workers) for rng in gpudet.rng.spawn(workers)])


@fault("nondeterministic")
def test_entropy_that_only_c_can_see(fixed):
    data = np.zeros(8, "uint8")
    if not fixed:
        ctypes.CDLL(None).getentropy(ctypes.c_void_p(data.ctypes.data), 8)  # culprit
    return data


@fault("nondeterministic")
def test_a_choice_that_nothing_explains(fixed):
    choice = np.array([1 if fixed else hardware.getrandbits(32)])  # culprit
    return choice * 2
