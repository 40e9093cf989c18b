"""Where an op comes from: the user's line, the module, and in backward the forward line."""

import bisect
import inspect
import os
import sys
import weakref
from array import array
from collections import defaultdict
from functools import partial
from itertools import count, takewhile
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from pytest_gpudet._libraries import problems
from pytest_gpudet._libraries.ops import COMPILED
from pytest_gpudet._patching import callers
from pytest_gpudet._patching.attributes import Undo, replace
from pytest_gpudet._patching.callers import Place, is_pytests, site_of, walk_stack
from pytest_gpudet._patching.ownership import Owner

_TORCH = os.path.dirname(torch.__file__) + os.sep
# Frames that only pass a call on, and so are left out of a stack.
_PLUMBING = tuple(
    _TORCH + name.replace("/", os.sep)
    for name in (
        "nn/modules/module.py",
        "_ops.py",
        "_compile.py",
        "_dynamo/",
        "utils/_contextlib",
        "utils/_device.py",
    )
)
_MODULE_CALL = torch.nn.Module._call_impl.__code__
_CONTEXT = torch.autograd.function.BackwardCFunction  # a custom function's `ctx`, and its node
DYNAMO = os.path.join(_TORCH, "_dynamo", "eval_frame.py")
_COMPILED = "_TorchDynamoContext.__call__.<locals>."  # the wrapper's own name has changed
_CHECKPOINT = os.path.join(_TORCH, "utils", "checkpoint.py")
_TRANSFORMS = os.path.join(_TORCH, "_functorch", "eager_transforms.py")
_ENGINE = ("_engine_run_backward", "backward", "grad")
_NO_NODE = 2**64 - 1  # the number of the nodes that add to a leaf's gradient
_MOST_NODES = (
    2**20
)  # whose places are kept. The backward of an older one has only its caller's line


class _Route(NamedTuple):
    """All that follows from the lines on a stack, whichever modules run them."""

    place: Place
    own: tuple[str, ...]  # its stack, without the library's lines
    recomputing: bool  # activation checkpointing is running the forward pass again
    is_transformed: bool  # by `torch.func`, whose gradients the ops' tensors do not show
    places: dict[tuple[str, str, str | None], Place]  # by op, phase and module


class _Callers(NamedTuple):
    """The frames above a module's `forward`. They stay as they are until that returns.

    It is kept as a frame's trace function, the one thing that ends with a frame. If the frame of
    `forward` has one already, that of the module's call keeps it.
    """

    number: int  # the same for the same lines
    modules: tuple[Any, ...]  # from that frame on, innermost first
    path: str | None  # of those modules

    def __call__(self, *event: object) -> None:
        pass


_NO_CALLERS, _new_number = _Callers(0, (), None), count(1).__next__


class Places:
    def __init__(self, hidden_by: set[str]) -> None:
        self._hidden_by = hidden_by
        self._numbers = array("q")  # of autograd's nodes, rising
        self._forward: list[Place] = []  # where each was made
        self._next_number = torch.autograd._get_sequence_nr()  # the first that has no place yet
        self._has_transforms = False
        self._shared: dict[Place, Place] = {}  # so that a long run keeps each place once
        self._applied: weakref.WeakKeyDictionary[Any, Place] = weakref.WeakKeyDictionary()
        # By a model's id, since a weak dictionary is far slower: the path of each module's id.
        self._paths: dict[int, tuple[weakref.ref[Any], dict[int, str]]] = {}
        self._routes: dict[tuple[int, ...], _Route | None] = {}
        self._callers: dict[tuple[int, ...], int] = defaultdict(_new_number)
        self._codes: dict[int, CodeType] = {}  # kept alive, since routes are known by their ids

    def follow_functions(self) -> Undo:
        """Note where each custom autograd function is applied, by the context that is made for it.

        Its `apply` may be in C, or kept under another name, and its forward may run no op.
        """
        has_ended = False

        def made(context: Any, *args: object, **kwargs: object) -> None:
            if not has_ended:
                with problems.contained("follow a custom autograd function"):
                    self._note_function(context, sys._getframe(1))

        def end() -> None:
            nonlocal has_ended
            has_ended = True
            undo()

        undo = replace(_CONTEXT, "__init__", made)
        return end

    def _note_function(self, context: Any, frame: FrameType) -> None:
        route, path = self._walk(frame)
        if route is not None:
            self._applied[context] = Place(route.place.where, route.own, module=path)

    def of(self, name: str, frame: FrameType | None, makes_node: bool) -> Place | None:
        """Return an op's place, or None if the plugin or pytest runs the op for itself."""
        node = torch._C._current_autograd_node()
        made = None if node is None else self._made(node)
        may_make_node = makes_node or self._has_transforms
        if made and not may_make_node and frame and _is_engine(frame.f_code):  # most of a backward
            return Place(made.where, made.stack, name, "backward", made.module)
        route, path = self._walk(frame)
        if route is None:
            return None
        place: Place | None
        if made and not route.recomputing:
            # A custom backward's own lines follow the forward line that it belongs to.
            stack = made.stack + _below_engine(frame)
            place = Place(made.where, stack, name, "backward", made.module)
        else:
            phase = "forward" if node is None or route.recomputing else "backward"
            if (place := route.places.get(key := (name, phase, path))) is None:
                place = route.places[key] = Place(route.place.where, route.place.stack, *key)
        if makes_node or route.is_transformed:
            self._note_node(place, route.is_transformed)
        return place

    def _note_node(self, place: Place, is_transformed: bool) -> None:
        """Note the place of the node that autograd has numbered just before the op runs.

        Each level of a transform numbers a node of its own.
        """
        if (number := torch.autograd._get_sequence_nr() - 1) >= self._next_number:
            self._numbers.append(self._next_number if is_transformed else number)
            self._next_number = number + 1
            self._forward.append(self._shared.setdefault(place, place))
            if len(self._forward) > _MOST_NODES * 5 // 4:
                del self._numbers[:-_MOST_NODES], self._forward[:-_MOST_NODES]

    def _made(self, node: Any) -> Place | None:
        if isinstance(node, _CONTEXT):
            return self._applied.get(node)
        index = bisect.bisect_right(self._numbers, number := node._sequence_nr()) - 1
        return self._forward[index] if index >= 0 and number != _NO_NODE else None

    def _walk(self, start: FrameType | None) -> tuple[_Route | None, str | None]:
        """Return a stack's route, which most ops share, and the path of its innermost module."""
        lines: list[int] = []
        modules: list[Any] = []
        keepers: list[tuple[Any, int, int]] = []  # frames, with the lines and modules below each
        frame, known, needs_keeper = start, _NO_CALLERS, True
        while frame is not None and not is_pytests((code := frame.f_code).co_filename):
            lines += id(code), frame.f_lasti
            if type(kept := frame.f_trace) is _Callers:
                known = kept
                break
            if code is _MODULE_CALL:
                if needs_keeper and kept is None:  # or else a debugger or coverage.py is using it
                    keepers.append((frame, len(lines), len(modules)))
            elif code.co_name == "forward" and (module := module_of(frame)) is not None:
                needs_keeper = kept is not None or bool(code.co_flags & callers.RESUMES)
                if not needs_keeper:
                    keepers.append((frame, len(lines), len(modules)))
                modules.append(module)
            frame = frame.f_back
        for keeper, first_line, first_module in reversed(keepers):
            running = *modules[first_module:], *known.modules
            number = self._callers[known.number, *lines[first_line:]]
            del lines[first_line:], modules[first_module:]
            keeper.f_trace = known = _Callers(number, running, self._path(running))
            keeper.f_trace_lines = False
        key = known.number, *lines
        if (route := self._routes.get(key)) is None and key not in self._routes:
            route = self._routes[key] = self._follow(start)
        return route, self._path((*modules, *known.modules)) if modules else known.path

    def _follow(self, start: FrameType | None) -> _Route | None:
        own: list[str] = []
        below: list[str] = []
        recomputing: bool | None = None
        for_user = is_ours = is_transformed = False
        for frame, kind in walk_stack(start):
            code = self._codes[id(frame.f_code)] = frame.f_code
            file = code.co_filename
            if kind is Owner.USER:
                if code.co_name not in callers.COMPREHENSIONS or not own:
                    own.append(site_of(frame))
            elif kind is Owner.RUNNER:
                for_user |= code is callers.call_for_user.__code__
                is_ours |= not (own or for_user)
                if is_pytests(file):
                    break
            elif kind is Owner.LIBRARY:
                is_transformed |= file == _TRANSFORMS
                if not (own or file.startswith(_PLUMBING) or (below and _is_decorator(code))):
                    below.append(site_of(frame))
                if enters_compiled_code(code) and not is_ours:
                    self._hidden_by.add(COMPILED)
                elif recomputing is None and (file == _CHECKPOINT or _is_engine(code)):
                    recomputing = file == _CHECKPOINT
        if is_ours:
            return None
        self._has_transforms |= is_transformed
        own_stack = _place(own, []).stack
        return _Route(_place(own, below), own_stack, bool(recomputing), is_transformed, {})

    def _path(self, modules: tuple[Any, ...]) -> str | None:
        for inner in modules:  # one that no model holds, such as a wrapper, goes by its caller
            for root in reversed(modules):
                _, paths = self._paths.get(id(root)) or self._learn_paths(root)
                if path := paths.get(id(inner)):
                    return f"{path} ({type(inner).__name__})"
        return type(modules[0]).__name__ if modules else None

    def _learn_paths(self, root: Any) -> tuple[weakref.ref[Any], dict[int, str]]:
        paths = {id(module): name for name, module in root.named_modules()}
        reference = weakref.ref(root, partial(self._paths.pop, id(root)))
        return self._paths.setdefault(id(root), (reference, paths))


def module_of(frame: FrameType) -> Any:
    """The module whose `forward` this frame runs, if it is one."""
    code = frame.f_code
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
    return first if isinstance(first, torch.nn.Module) else None


def outermost_forward(frame: FrameType | None) -> FrameType | None:
    calls = (each for each, _ in walk_stack(frame) if each.f_code.co_name == "forward")
    return [None, *(each for each in calls if module_of(each) is not None)][-1]


def _place(own: list[str], below: list[str]) -> Place:
    """Make a place of the user's lines and the library's below them, each innermost first."""
    return Place(own[0] if own else None, (*reversed(dict.fromkeys(own)), *reversed(below)))


def _below_engine(frame: FrameType | None) -> tuple[str, ...]:
    below = takewhile(lambda pair: not _is_engine(pair[0].f_code), walk_stack(frame))
    return tuple(sys.intern(site_of(each)) for each, kind in below if kind is Owner.USER)[::-1]


def enters_compiled_code(code: CodeType) -> bool:
    """Tell whether this is the wrapper that `torch.compile` puts around a function."""
    return code.co_filename == DYNAMO and code.co_qualname.startswith(_COMPILED)


def _is_decorator(code: CodeType) -> bool:
    """Tell whether this is a closure that passes on whatever arguments it is given."""
    takes_any = code.co_flags & inspect.CO_VARARGS and code.co_flags & inspect.CO_VARKEYWORDS
    return bool(takes_any and code.co_freevars not in ((), ("__class__",)))


def _is_engine(code: CodeType) -> bool:
    return code.co_name in _ENGINE and code.co_filename.startswith(f"{_TORCH}autograd")
