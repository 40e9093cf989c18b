"""The default CUDA generators. Each call raises in a capture, or after a sticky error, if it did
so on an H200."""

import struct
from typing import Any, Self

import torch

from ..machine import machine
from .calls import cuda_call
from .streams import capturing

_STATE = struct.Struct("<Qq")


class Generator:
    def __init__(self) -> None:
        self.device = torch.device("cuda")
        self._seed, self._offset = 67280421310721, 0
        self._rnn: torch.Generator | None = None

    def initial_seed(self) -> int:
        return self._seed

    def manual_seed(self, seed: int) -> Self:
        if capturing() and seed != self._seed:
            raise RuntimeError("set_current_seed can be called during stream capture only if ...")
        return self._set(seed, 0)

    def get_offset(self) -> int:
        if capturing():
            raise RuntimeError("Cannot call get_offset during CUDA graph capture.")
        return self._offset

    def set_offset(self, offset: int) -> Self:
        self.get_offset()
        return self._set(self._seed, offset)

    @cuda_call
    def get_state(self) -> Any:
        machine.enter()
        return torch.frombuffer(bytearray(_STATE.pack(self._seed, self._offset)), dtype=torch.uint8)

    @cuda_call
    def set_state(self, state: Any) -> Self:
        machine.enter()
        return self._set(*_STATE.unpack(bytes(state.tolist())))

    def _set(self, seed: int, offset: int) -> Self:
        self._seed, self._offset, self._rnn = seed, offset, None
        return self

    def draw(self) -> int:
        """A seed for one op's numbers."""
        self._offset += 4
        return hash((self._seed, self._offset)) % 2**32

    def for_rnn(self) -> torch.Generator:
        """cuDNN's dropout keeps a stream of its own, and seeds it anew once this one is set."""
        if self._rnn is None:
            self._rnn = torch.Generator().manual_seed(self.draw())
        return self._rnn
