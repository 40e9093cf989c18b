"""The events of the user's code are the same from a trace function and from `sys.monitoring`."""

import json
import sys
import threading
from contextlib import ExitStack, suppress

from pytest_gpudet._patching.following import follow, on_return


def events_of(function, followers=1):
    """Return what each follower sees, with lines counted from their function's first."""
    seen = [[] for _ in range(followers)]

    def entering(events):
        def on_event(frame, event, argument):
            line = frame.f_lineno - frame.f_code.co_firstlineno
            if event != "exception":
                events.append((frame.f_code.co_name, line if event == "line" else [argument]))
            return on_event

        return lambda frame: on_event

    with ExitStack() as stack:
        for events in seen:
            stack.callback(follow(entering(events), lambda: False))
        function()
    return seen


def loop():
    n = 0
    while (n := n + 1) < 3: pass  # fmt: skip  # noqa: E701
    return json.loads("7")


def test_a_loop_within_one_line_and_no_library():
    [seen] = events_of(loop)
    assert seen[:1] + seen[-2:] == [("loop", 1), ("loop", 3), ("loop", [7])]
    assert seen[1:-2] in ([("loop", 2)] * 2, [("loop", 2)] * 3)  # as the loop is compiled


def numbers():
    yield 1
    raise KeyError


def drained():
    with suppress(KeyError):
        list(numbers())


def test_a_generator_that_raises():
    [seen] = events_of(drained)
    assert [x for name, x in seen if name == "numbers"] == [1, [1], 2, [None]]


def test_more_followers_than_there_are_free_tools_and_nothing_is_left():
    before = sys.gettrace()
    seen = [[x for x in each if x[0] == "loop"] for each in events_of(loop, followers=3)]
    assert seen == events_of(loop) * 3
    assert sys.gettrace() is before


def test_another_thread_is_left_alone():
    thread = threading.Thread(target=loop)
    [seen] = events_of(lambda: (thread.start(), thread.join()))
    assert {name for name, _ in seen} == {"<lambda>"}


def test_a_librarys_result_can_be_asked_for():
    results = []

    def hook(value):
        on_return(sys._getframe(1), results.append)
        return value

    events_of(lambda: json.loads("{}", object_hook=hook))
    assert results == [({}, 2)]
