"""In a CUDA graph capture, a call of gpuops that would draw is refused, and any other works."""

import contextlib
from functools import partial

import cupy
import numpy as np
import pytest

import gpuops
from pytest_gpudet import assert_no_draws, assert_same_bits
from tests import simgpu
from tests.gpuops.networks import build, results

pytestmark = pytest.mark.usefixtures("gpudet")

FIRST, SECOND = np.random.default_rng(0).standard_normal((2, 3, 2, 4), "float32")


@pytest.fixture
def stream():
    with cupy.cuda.Stream(non_blocking=True) as stream:
        yield stream
        stream.synchronize()


def network(**options):
    return build("lstm", 4, 4, **options, generator=None, device=cupy.cuda.Device())


# Each takes an array, does what must precede the capture, and returns the call to capture.
DRAWING = {
    "dropout": lambda x: lambda: gpuops.dropout(x),
    "dropout_vjp": lambda x: lambda: gpuops.dropout_vjp(x.T, axes=0),
    "construction": lambda x: network,
    "network": lambda x: partial(network(num_layers=2, dropout=0.5), x, training=True),
    "vjp": lambda x: partial(network(num_layers=2, dropout=0.5).vjp, x, training=True),
}
NOT_DRAWING = {
    "inference": lambda x: lambda: gpuops.dropout(x.T, training=False),
    "p=0": lambda x: lambda: gpuops.dropout(x, 0),
    "p=1": lambda x: lambda: gpuops.dropout(x, 1),
    "dropout's backward": lambda x: partial(gpuops.dropout_vjp(x.T, axes=0)[1], x.T),
    "cumsum": lambda x: partial(gpuops.cumsum, cupy.broadcast_to(x, (50, *x.shape))),
    "index_add": lambda x: partial(gpuops.index_add, x, cupy.asarray([2, 0, 2]), x),
    "network in inference": lambda x: partial(network(num_layers=2, dropout=0.5), x),
    "one layer in training": lambda x: partial(
        results, network(dropout=0.5), x, None, x, None, training=True
    ),
    "lengths": lambda x: partial(
        results,
        network(bidirectional=True),
        x,
        None,
        cupy.ones((3, 2, 8), "f"),
        None,
        lengths=[1, 3],
    ),
    "network's backward": lambda x: partial(
        network(num_layers=2, dropout=0.5).vjp(x, training=True)[1], x
    ),
}


@pytest.mark.parametrize("name", DRAWING)
def test_a_call_that_would_draw_is_refused_and_the_capture_goes_on(stream, name):
    x = cupy.asarray(FIRST)
    call, y = DRAWING[name](x), x + x
    watching = simgpu.activity() if simgpu.simulated() else contextlib.nullcontext([])
    with assert_no_draws():
        stream.begin_capture()
        try:
            with watching as seen, pytest.raises(RuntimeError, match="captured in a CUDA graph"):
                call()
            cupy.add(y, y, out=y)
        finally:
            graph = stream.end_capture()
    assert seen == []
    graph.launch()
    assert_same_bits(y.get(), 4 * FIRST)


@pytest.mark.parametrize("name", NOT_DRAWING)
def test_a_call_that_draws_nothing_is_replayed_on_new_input(stream, name):
    x = cupy.asarray(FIRST)
    call = NOT_DRAWING[name](x)
    # The graph's scratch memory must stay its own, and be there before the capture begins.
    pool = cupy.cuda.MemoryPool()
    with cupy.cuda.using_allocator(pool.malloc):
        call()
        stream.begin_capture()
        try:
            replayed = call()
        finally:
            graph = stream.end_capture()
    x[...] = cupy.asarray(SECOND)
    graph.launch()
    stream.synchronize()
    assert_same_bits(replayed, call())


def test_lengths_on_the_device_are_refused_since_checking_them_waits(stream):
    net, x, lengths = network(), cupy.asarray(FIRST), cupy.ones(2, int)
    stream.begin_capture()
    try:
        with pytest.raises(RuntimeError, match="lengths must be on the host during"):
            net(x, lengths=lengths)
    finally:
        stream.end_capture()
