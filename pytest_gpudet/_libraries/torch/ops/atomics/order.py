"""What every reordering needs: a call with named arguments, and a random order."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
import xxhash

from pytest_gpudet._libraries.ops import Emulation
from pytest_gpudet._libraries.torch.ops.table import Kind


class Op:
    """One call of an op. `op["dim"]` is the argument of that name, or its default."""

    def __init__(self, kind: Kind, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self.kind, self._function, self._args, self._kwargs = kind, function, args, kwargs
        self._names = [name for name, _ in kind.parameters[: len(args)]]
        self._given = dict(kind.parameters) | dict(zip(self._names, args, strict=True)) | kwargs
        self._plain: list[Any] = []
        self.is_spent = False  # it has begun to run, and must not run again

    def __getitem__(self, name: str) -> Any:
        return self._given[name]

    def get(self, name: str) -> Any:
        """Return an argument, or None if this overload of the op has none of that name."""
        return self._given.get(name)

    @property
    def first(self) -> Any:
        return self._args[0]

    def run(self, /, **changes: Any) -> Any:
        """Run the op with these arguments replacing its own."""
        __tracebackhide__ = True
        args = [changes.pop(name, each) for name, each in zip(self._names, self._args, strict=True)]
        self.is_spent = bool(self.kind.writes)
        return self._function(*args, **self._kwargs | changes)

    def plain(self) -> Any:
        """Run the op as it was called, once, and return its result."""
        __tracebackhide__ = True
        if not self._plain:
            self._plain.append(self.run())
            self.is_spent = False
        return self._plain[0]


class Order:
    """One run's random choices, from generators of its own."""

    def __init__(self, emulation: Emulation) -> None:
        seed, run, turn = emulation.order
        # Each odd run mirrors the previous one, so that two runs expose two competing writes.
        self._is_mirrored = run % 2 == 1
        self._paired = _generator(seed, run // 2, turn, "paired")
        self._own = _generator(seed, run, turn)

    def permutation(self, length: int) -> Any:
        order = torch.randperm(length, generator=self._paired, device="cpu")
        return order.flip(0) if self._is_mirrored else order

    def numbers(self, end: int, shape: Sequence[int] = ()) -> Any:
        """Return random whole numbers from 0 up to `end`."""
        return torch.randint(end, tuple(shape), generator=self._own, device="cpu")


def _generator(*parts: object) -> Any:
    return torch.Generator().manual_seed(xxhash.xxh32_intdigest(repr(parts).encode()))


def widened(tensor: Any) -> Any:
    """Upcast half precision to float32, in which most kernels accumulate."""
    return tensor.float() if tensor.dtype in (torch.float16, torch.bfloat16) else tensor


Way: TypeAlias = Callable[[Op, Order], Any]
"""Computes an op's result in another order. Invalid arguments are left to `op.plain()`."""
