"""Where an op comes from: the user's line, the module, and in backward the forward line."""

import bisect
import os
import sys
import weakref
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from pytest_gpudet._patching.callers import (
    COMPREHENSIONS,
    Place,
    call_for_user,
    is_pytests,
    site_of,
)
from pytest_gpudet._patching.ownership import Owner, owner

_TORCH = os.path.dirname(torch.__file__) + os.sep
# Frames that only pass a call on, and so are left out of a stack.
_PLUMBING = tuple(
    _TORCH + name.replace("/", os.sep)
    for name in ("nn/modules/module.py", "_ops.py", "_compile.py", "_dynamo/", "utils/_contextlib")
)
_APPLY = torch.autograd.Function.apply.__func__.__code__
_CHECKPOINT = os.path.join(_TORCH, "utils", "checkpoint.py")
_ENGINE = ("_engine_run_backward", "backward", "grad")
_NO_NODE = 2**64 - 1  # the number of the nodes that add to a leaf's gradient


class _Route(NamedTuple):
    """All that follows from the lines on a stack, whichever modules run them."""

    place: Place
    applied: Place | None  # of the custom autograd function around it, if there is one
    modules_within: int  # of that function
    recomputing: bool  # activation checkpointing is running the forward pass again


class Places:
    def __init__(self, hidden_by: set[str]) -> None:
        self._hidden_by = hidden_by
        self._numbers: list[int] = []  # of autograd's nodes, rising
        self._forward: list[Place] = []  # where each was made
        self._paths: weakref.WeakKeyDictionary[Any, dict[int, str]] = weakref.WeakKeyDictionary()
        self._routes: dict[tuple[int, ...], _Route | None] = {}
        self._codes: dict[int, CodeType] = {}  # kept alive, since routes are known by their ids

    def of(self, name: str, frame: FrameType | None, makes_node: bool) -> Place | None:
        """None for an op that the plugin or pytest runs for itself."""
        node = torch._C._current_autograd_node()
        made = None if node is None else self._made(node._sequence_nr())
        if made and not makes_node and frame and _is_engine(frame.f_code):  # most of a backward
            return Place(made.where, made.stack, name, "backward", made.module)
        route, modules = self._walk(frame)
        if route is None:
            return None
        if made and not route.recomputing:
            # A custom backward's own lines follow the forward line that it belongs to.
            stack = made.stack + _below_engine(frame)
            place = Place(made.where, stack, name, "backward", made.module)
        else:
            phase = "forward" if node is None or route.recomputing else "backward"
            place = Place(route.place.where, route.place.stack, name, phase, self._path(modules))
        if route.applied:
            outer = self._path(modules[route.modules_within :])
            self._note_node(route.applied._replace(module=outer))
        elif makes_node:
            self._note_node(place)
        return place

    def _note_node(self, place: Place) -> None:
        """Autograd has numbered an op's node just before the op runs."""
        number = torch.autograd._get_sequence_nr() - 1
        if not self._numbers or number > self._numbers[-1]:
            self._numbers.append(number)
            self._forward.append(place)

    def _made(self, number: int) -> Place | None:
        index = bisect.bisect_right(self._numbers, number) - 1
        return self._forward[index] if index >= 0 and number != _NO_NODE else None

    def _walk(self, start: FrameType | None) -> tuple[_Route | None, list[Any]]:
        """With the modules that are running, innermost first. Most ops share a route."""
        lines: list[int] = []
        modules, frame = [], start
        while frame is not None and not is_pytests((code := frame.f_code).co_filename):
            lines += id(code), frame.f_lasti
            if code.co_name == "forward" and (module := _module_of(frame)) is not None:
                modules.append(module)
                lines.append(-1)
            frame = frame.f_back
        if (key := tuple(lines)) not in self._routes:
            self._routes[key] = self._follow(start)
        return self._routes[key], modules

    def _follow(self, frame: FrameType | None) -> _Route | None:
        own: list[str] = []
        below: list[str] = []
        applied: tuple[int, int] | None = None
        recomputing: bool | None = None
        modules, for_user, is_ours = 0, False, False
        while frame is not None:
            code = self._codes[id(frame.f_code)] = frame.f_code
            file = code.co_filename
            if (kind := owner(file)) is Owner.USER:
                if code.co_name not in COMPREHENSIONS or not own:
                    own.append(site_of(frame))
            elif kind is Owner.RUNNER:
                for_user |= code is call_for_user.__code__
                is_ours |= not (own or for_user)
                if is_pytests(file):
                    break
            elif kind is Owner.LIBRARY:
                if not own and not file.startswith(_PLUMBING):
                    below.append(site_of(frame))
                if code is _APPLY:
                    applied = applied or (len(own), modules)
                elif code.co_name == "compile_wrapper" and not is_ours:
                    self._hidden_by.add("torch.compile")
                elif recomputing is None and (file == _CHECKPOINT or _is_engine(code)):
                    recomputing = file == _CHECKPOINT
            modules += code.co_name == "forward" and _module_of(frame) is not None
            frame = frame.f_back
        if is_ours:
            return None
        outer = _place(own[applied[0] :], []) if applied else None
        return _Route(_place(own, below), outer, applied[1] if applied else 0, bool(recomputing))

    def _path(self, modules: list[Any]) -> str | None:
        if not modules:
            return None
        inner, kind = id(modules[0]), type(modules[0]).__name__
        for root in reversed(modules):
            if (paths := self._paths.get(root)) is None:
                paths = self._paths[root] = {id(each): name for name, each in root.named_modules()}
            if path := paths.get(inner):
                return f"{path} ({kind})"
        return kind


def _module_of(frame: FrameType) -> Any:
    """The module whose `forward` this frame runs, if it is one."""
    code = frame.f_code
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    return first if isinstance(first, torch.nn.Module) else None


def _place(own: list[str], below: list[str]) -> Place:
    """Each list is innermost first."""
    return Place(own[0] if own else None, (*dict.fromkeys(reversed(own)), *reversed(below)))


def _below_engine(frame: FrameType | None) -> tuple[str, ...]:
    sites = []
    while frame is not None and not _is_engine(frame.f_code):
        if owner(frame.f_code.co_filename) is Owner.USER:
            sites.append(sys.intern(site_of(frame)))
        frame = frame.f_back
    return tuple(reversed(sites))


def _is_engine(code: CodeType) -> bool:
    return code.co_name in _ENGINE and code.co_filename.startswith(f"{_TORCH}autograd")
