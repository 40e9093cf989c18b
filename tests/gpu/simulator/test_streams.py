"""Streams keep CUDA's promises about order, and no others."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import cupy
import pytest
from cupy.cuda import Stream

import gpuops
from tests.gpu import kernels
from tests.simgpu import activity, assert_no_waiting


@pytest.fixture
def x(monkeypatch):
    monkeypatch.setenv("SIMGPU_ORDER", "reverse")
    yield cupy.zeros(1, "uint8")
    cupy.cuda.Device().synchronize()


def write(x, byte, **options):
    stream = Stream(**options)
    x.data.memset_async(byte, 1, stream)
    return stream


def test_the_default_stream_waits_for_blocking_streams_only(x):
    write(x, 1)
    assert x.item() == 1
    stream = write(x, 2, non_blocking=True)
    assert x.item() == 1
    stream.synchronize()
    assert x.item() == 2


def test_an_event_orders_two_streams(x):
    writer, reader = write(x, 1, non_blocking=True), Stream(non_blocking=True)
    reader.wait_event(writer.record())
    x.data.memset_async(2, 1, writer)
    assert x.get(stream=reader) == 1


def test_polling_ends(x):
    stream = write(x, 1, non_blocking=True)
    assert [stream.done, stream.done] == [False, True]


def test_launch_blocking_leaves_nothing_pending(x, monkeypatch):
    monkeypatch.setenv("CUDA_LAUNCH_BLOCKING", "1")
    assert write(x, 1, non_blocking=True).done


def test_a_shuffled_race_goes_both_ways(x, monkeypatch):
    monkeypatch.setenv("SIMGPU_ORDER", "shuffle")
    winners = set()
    for _ in range(100):
        write(x, 1, non_blocking=True)
        write(x, 2, non_blocking=True)
        cupy.cuda.Device().synchronize()
        winners.add(x.item())
    assert winners == {1, 2}


@pytest.mark.parametrize(
    ("action", "named"),
    [
        (lambda x: x.get(), "copy to host"),
        (lambda x: x.device.synchronize(), "deviceSynchronize"),
        (lambda x: Stream.null.synchronize(), "streamSynchronize"),
        (lambda x: Stream.null.record().synchronize(), "eventSynchronize"),
    ],
    ids=["copy", "device", "stream", "event"],
)
def test_a_wait_is_noticed(x, action, named):
    with pytest.raises(AssertionError, match=named), assert_no_waiting():
        action(x)


def test_dropout_is_one_launch_on_the_arrays_device_and_stream_and_never_waits():
    with cupy.cuda.Device(1):
        x = cupy.ones((4, 4), "float32")
    with assert_no_waiting():
        for p in (0, 0.5, 1):
            gpuops.dropout_vjp(x.T, p, axes=0)[1](x)
    with x.device, Stream() as stream, activity() as seen:
        gpuops.dropout(x)
    assert seen == [("launch", "dropout_float32", 1, stream.ptr)]


@pytest.mark.parametrize("order", ["forward", "reverse", "shuffle"])
def test_a_stalled_stream_runs_late_and_holds_up_only_what_must_follow_it(x, monkeypatch, order):
    monkeypatch.setenv("SIMGPU_ORDER", order)
    kernels.write_late(cupy.empty(1, "int32"), 1)
    x.data.memset_async(1, 1)
    free, following = Stream(non_blocking=True), Stream(non_blocking=True)
    following.wait_event(Stream.null.record())
    blocking = write(x, 2)
    assert not any(each.done for each in (Stream.null, following, blocking))
    assert x.get(stream=free) == 0
    assert x.get(stream=blocking) == 2


def in_another_thread(action):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(action).exception()


@pytest.mark.parametrize(
    ("mode", "wait", "breaks"),
    [
        ("Relaxed", lambda: cupy.cuda.Device().synchronize(), True),
        ("Relaxed", lambda: Stream(non_blocking=True).synchronize(), False),
        ("ThreadLocal", lambda: Stream(non_blocking=True).synchronize(), False),
        ("Global", lambda: Stream(non_blocking=True).synchronize(), True),
    ],
    ids=["device", "relaxed", "thread-local", "global"],
)
def test_another_threads_wait_may_break_a_capture(mode, wait, breaks):
    stream = Stream(non_blocking=True)
    stream.begin_capture(getattr(cupy.cuda.runtime, f"streamCaptureMode{mode}"))
    error = in_another_thread(wait)
    assert bool(error) == breaks, error
    with pytest.raises(RuntimeError, match="Invalidated") if breaks else nullcontext():
        stream.end_capture()
