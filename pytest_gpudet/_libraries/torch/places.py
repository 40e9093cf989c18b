"""Where an op comes from: the user's line, the module, and in backward the forward line."""

import bisect
import os
import weakref
from types import CodeType, FrameType
from typing import Any

import torch

from pytest_gpudet._patching.callers import COMPREHENSIONS, Place, call_for_user, is_pytests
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


class Places:
    def __init__(self, hidden_by: set[str]) -> None:
        self._hidden_by = hidden_by
        self._numbers: list[int] = []  # of autograd's nodes, rising
        self._forward: list[Place] = []  # where each was made
        self._paths: weakref.WeakKeyDictionary[Any, dict[int, str]] = weakref.WeakKeyDictionary()
        self._sites: dict[tuple[str, int], str] = {}  # so that all stacks share their strings

    def of(self, name: str, frame: FrameType | None, makes_node: bool) -> Place | None:
        """None for an op that the plugin or pytest runs for itself."""
        if frame is not None and _is_engine(frame.f_code):  # most ops of a backward pass
            node = torch._C._current_autograd_node()
            if node is not None and not makes_node and (made := self._made(node._sequence_nr())):
                return Place(made.where, made.stack, name, "backward", made.module)
        if (walk := self._walk(frame)) is None:
            return None
        place, in_function, recomputing = walk
        node = None if recomputing else torch._C._current_autograd_node()
        if node is not None:
            made = self._made(node._sequence_nr())
            # A custom backward's own lines follow the forward line that it belongs to.
            place = made._replace(stack=made.stack + self._below_engine(frame)) if made else place
        place = place._replace(op=name, phase="forward" if node is None else "backward")
        if in_function or makes_node:
            self._note_node(in_function or place)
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

    def _walk(self, frame: FrameType | None) -> tuple[Place, Place | None, bool] | None:
        """The place, that of the custom autograd function around it if there is one, and whether
        activation checkpointing is running the forward pass again."""
        own: list[str] = []
        below: list[str] = []
        modules: list[Any] = []
        applied: tuple[int, int] | None = None
        recomputing: bool | None = None
        for_user = False
        while frame is not None:
            code = frame.f_code
            file = code.co_filename
            if (kind := owner(file)) is Owner.USER:
                if code.co_name not in COMPREHENSIONS or not own:
                    own.append(self._site(file, frame.f_lineno))
            elif kind is Owner.RUNNER:
                for_user |= code is call_for_user.__code__
                if not (own or for_user):
                    return None
                if is_pytests(file):
                    break
            elif kind is Owner.LIBRARY:
                if not own and not file.startswith(_PLUMBING):
                    below.append(self._site(file, frame.f_lineno))
                if code is _APPLY:
                    applied = applied or (len(own), len(modules))
                elif code.co_name == "compile_wrapper":
                    self._hidden_by.add("torch.compile")
                elif recomputing is None and (file == _CHECKPOINT or _is_engine(code)):
                    recomputing = file == _CHECKPOINT
            if code.co_name == "forward" and code.co_argcount:
                module = frame.f_locals.get(code.co_varnames[0])
                if isinstance(module, torch.nn.Module):
                    modules.append(module)
            frame = frame.f_back
        outer = applied and self._place(own[applied[0] :], [], modules[applied[1] :])
        return self._place(own, below, modules), outer or None, bool(recomputing)

    def _below_engine(self, frame: FrameType | None) -> tuple[str, ...]:
        sites = []
        while frame is not None and not _is_engine(frame.f_code):
            if owner(frame.f_code.co_filename) is Owner.USER:
                sites.append(self._site(frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        return tuple(reversed(sites))

    def _site(self, file: str, line: int) -> str:
        if (site := self._sites.get((file, line))) is None:
            site = self._sites[file, line] = f"{file}:{line}"
        return site

    def _place(self, own: list[str], below: list[str], modules: list[Any]) -> Place:
        """Each list is innermost first."""
        stack = (*dict.fromkeys(reversed(own)), *reversed(below))
        return Place(own[0] if own else None, stack, module=self._path(modules))

    def _path(self, modules: list[Any]) -> str | None:
        if not modules:
            return None
        inner, kind = id(modules[0]), type(modules[0]).__name__
        for root in reversed(modules):
            if root not in self._paths:
                self._paths[root] = {id(each): name for name, each in root.named_modules()}
            if path := self._paths[root].get(inner):
                return f"{path} ({kind})"
        return kind


def _is_engine(code: CodeType) -> bool:
    return code.co_name in _ENGINE and code.co_filename.startswith(f"{_TORCH}autograd")
