"""One call of an op or a Triton kernel, and the stages that a call passes through."""

import zlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeAlias

import torch

from pytest_gpudet._libraries.torch.digests import position_on_gpu
from pytest_gpudet._libraries.torch.ops.table import Kind
from pytest_gpudet._libraries.torch.random import state_bytes
from pytest_gpudet._patching.callers import Place

_TENSOR, _NUMBERS, _NESTS = torch._C.TensorBase, (int, float, complex), (list, tuple)
_GENERATOR, _NOWHERE = torch.Generator, Place(None)
BATCH_NORMS = frozenset(f"aten.{each}_batch_norm" for each in ("native", "cudnn", "miopen"))
_ITSELF = ((0, "self"),)

Finish: TypeAlias = Callable[[Any], object]
"""The rest of a stage's work on a call, which receives the result."""


class Stage:
    """One processing step for ops. A subclass overrides the methods that it needs."""

    needs_place = False  # it reads `call.place`
    needs_eager = True  # torch.compile is turned off, so that it sees every op
    views: dict[int, tuple[Place, ...]] | None = None  # for `Views` to fill in
    always = False  # it also sees ops that do not belong to the test

    def start(self, stack: ExitStack) -> None:
        """Set up what the stage needs until `stack` closes."""

    def sees(self, kind: Kind) -> bool:
        """Tell whether the stage is to be given the calls of an op."""
        return not kind.idle

    def enter(self, call: "Call") -> Finish | None:
        """Act before the op runs. It may replace `call.function`, and must not call it."""

    def forget(self) -> None:
        """Record that any tensor may have been written without our seeing it."""


class Call:
    """One call of an op: its arguments, what it writes, and how to run it."""

    emulated: str | None = None  # see `Replayed`

    def __init__(self, kind: Kind, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.kind, self.function, self.args, self.kwargs = kind, function, args, kwargs
        self.place = _NOWHERE
        # Among its arguments, at any depth:
        self.tensors: list[Any] = []
        self.numbers: list[complex] = []
        self.generators: list[Any] = []
        self._sort((*args, *kwargs.values()) if kwargs else args)

    def _sort(self, nest: Any) -> None:
        for each in nest:
            if isinstance(each, _TENSOR):
                self.tensors.append(each)
            elif isinstance(each, _NUMBERS):
                self.numbers.append(each)
            elif isinstance(each, _NESTS):
                self._sort(each)
            elif type(each) is _GENERATOR:
                self.generators.append(each)
            elif self.kind.writes is None and (tensor := described_tensor(each)) is not None:
                self.tensors.append(tensor)

    def given(self, arguments: tuple[tuple[int, str], ...]) -> list[Any]:
        args = self.args
        return [args[n] if n < len(args) else self.kwargs.get(name) for n, name in arguments]

    def inputs(self) -> list[Any]:
        """Return the op's input tensors, except for scratch memory."""
        scratch = set(map(id, self.given(self.kind.scratch_arguments)))
        return [each for each in self.tensors if id(each) not in scratch]

    def named_arguments(self) -> dict[str, Any]:
        """Return every argument in its order, with the defaults. A Triton kernel's are numbered."""
        if not (parameters := self.kind.parameters):
            return {**{f"argument {n}": x for n, x in enumerate(self.args)}, **self.kwargs}
        named = dict(parameters)
        named.update(zip(named, self.args, strict=False))
        named.update(self.kwargs)
        return named

    def scratch(self) -> list[Any]:
        """Return the scratch memory that a backward op takes back from its forward op."""
        return tensors(self.given(self.kind.scratch_arguments))

    def written(self) -> list[Any]:
        """Return the tensors that the op may change."""
        if self.kind.writes is None:
            return self.tensors
        if self.kind.name in BATCH_NORMS and self.args[5]:  # its schema hides that it writes these
            return tensors(self.args[3:5])
        return tensors(self.given(self.kind.writes)) if self.kind.writes else []

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def outputs(self, result: Any) -> list[Any]:
        """Return the tensors that the op has written and returned, except for scratch memory."""
        writes, scratch, given = self.kind.writes, self.kind.scratch, len(self.args)
        is_all = writes == () or (writes == _ITSELF and given and result is self.args[0])
        if is_all and not scratch and isinstance(result, _TENSOR):  # as for most ops
            return [result]
        if scratch:
            parts = result if isinstance(result, tuple) else (result,)
            result = [each for n, each in enumerate(parts) if n not in scratch]
        # A batch norm's running statistics come last, so that its result is its first output.
        found = tensors([self.written(), result] if writes != () else [result, self.written()])
        return list({id(each): each for each in found}.values())

    def may_draw(self) -> bool:
        """Tell whether one of PyTorch's own ops may draw. Attention does only for its dropout."""
        return self.kind.draws and self.named_arguments().get("dropout_p") != 0

    def generator_state(self) -> str:
        """Digest the state of the generators that the op is about to draw from."""
        if gpus := gpus_of(self.tensors, self.kwargs):
            defaults = torch.cuda.default_generators  # there are none until CUDA has started
            generators = self.generators or [x for n, x in enumerate(defaults) if n in gpus]
            return f"{zlib.crc32(repr(list(map(position_on_gpu, generators))).encode()):08x}"
        with torch._C._DisableTorchDispatch():
            return f"{zlib.crc32(state_bytes([*self.generators, torch.default_generator][0])):08x}"

    @property
    def may_be_unfinished(self) -> bool:
        """Whether it is a non-blocking copy, whose result the host may not read yet."""
        if self.kind.name == "aten.copy_":
            return self.args[2:] == (True,) or bool(self.kwargs.get("non_blocking"))
        return self.kind.name == "aten._to_copy" and bool(self.kwargs.get("non_blocking"))


def tensors(nest: Any) -> list[Any]:
    if isinstance(nest, _NESTS):
        return [tensor for each in nest for tensor in tensors(each)]
    return [nest] if isinstance(nest, _TENSOR) else []


def described_tensor(argument: Any) -> Any:
    """Return the tensor in a `TensorDescriptor` or a `triton.reinterpret`, or else None."""
    is_tritons = type(argument).__module__.startswith("triton.")
    base = getattr(argument, "base", None) if is_tritons else None
    return base if isinstance(base, _TENSOR) else None


def gpus_of(arguments: list[Any], kwargs: dict[str, Any]) -> list[int]:
    """Return the GPUs that an op with these tensors and keywords works on."""
    devices = [each.device for each in arguments if each.is_cuda]
    if getattr(target := kwargs.get("device"), "type", None) == "cuda":
        devices.append(target)
    return sorted({torch.cuda.current_device() if x.index is None else x.index for x in devices})
