"""The recurrent layers of `torch.nn`, computed by gpuops."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from gpuops import _checks
from gpuops._backend import Cell
from gpuops._rnn import parameters
from gpuops._rnn.call import Options
from gpuops.torch import _bridge
from gpuops.torch._bridge import FLOATS, not_compiled
from gpuops.torch._rnn_autograd import Network, reordered

_CELLS = {"RNN_TANH": Cell.TANH, "RNN_RELU": Cell.RELU, "GRU": Cell.GRU, "LSTM": Cell.LSTM}


class _Layer(torch.nn.RNNBase):  # type: ignore[misc]
    """Replaces a layer's initial weights and its computation. The rest is inherited."""

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, *args: Any, **kwargs: Any
    ) -> None:
        sizes = (
            _checks.positive("input_size", input_size),
            _checks.positive("hidden_size", hidden_size),
            _checks.positive("num_layers", num_layers),
        )
        # The least that any options need. PyTorch would loop over a huge `num_layers` for ever.
        parameters.require_room(*sizes, directions=1, gates=1, itemsize=4)
        super().__init__(*sizes, *args, **kwargs)
        self._shapes = parameters.shapes(
            *sizes[:2],
            gates=_CELLS[self.mode].gates,
            layers=self.num_layers,
            directions=1 + bool(self.bidirectional),
            bias=self.bias,
        )

    def flatten_parameters(self) -> None:
        """Do nothing: only cuDNN needs the weights in one buffer."""

    def reset_parameters(self) -> None:
        """Draw the weights as `torch.nn` does on the CPU, whichever device they are on."""
        if self.proj_size:
            raise ValueError(f"proj_size is not supported, got {self.proj_size}")
        weights = [weight for weight in self.parameters() if not weight.is_meta]
        for weight in weights:
            _bridge.check("a weight", weight, FLOATS)
            _bridge.refuse_in_capture(weight, "building a network")
        with torch.no_grad():
            for weight in weights:
                # Scaled afterwards, since `uniform_` rounds other bounds differently on some CPUs.
                unit = torch.empty(weight.shape, dtype=weight.dtype, device="cpu").uniform_(-1, 1)
                weight.copy_(unit.mul_(1 / math.sqrt(self.hidden_size)))

    @not_compiled
    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        """Return the output and the final state, for a tensor or a `PackedSequence`."""
        weights = [getattr(self, name) for name in self._shapes]
        for name, weight in zip(self._shapes, weights, strict=True):
            _bridge.check(name, weight, FLOATS)
        if self.training and self.num_layers > 1 and 0 < self.dropout < 1:
            # Before PyTorch launches the casts and the padding.
            _bridge.refuse_in_capture(weights[0], "a network with dropout in training")
        dtype, is_lstm = weights[0].dtype, self.mode == "LSTM"
        given = [] if hx is None else _checks.pair("hx", hx, "(h, c)") if is_lstm else [hx]
        state = [_argument("hx", part, dtype) for part in given]
        if isinstance(input, PackedSequence):
            out, final = self._run_packed(input, state, weights)
        else:
            x = _argument("input", input, dtype)
            out, *final = self._run(x, state, weights, self.batch_first, None)
        return out, tuple(final) if is_lstm else final[0]

    def _run_packed(
        self, packed: PackedSequence, state: list[torch.Tensor], weights: Sequence[torch.Tensor]
    ) -> tuple[PackedSequence, list[torch.Tensor]]:
        """Pad the sequences, which are packed longest first, run them, and pack the output."""
        data, batch_sizes, sort, unsort = packed
        data = _argument("input", data, weights[0].dtype)
        if data.ndim != 2:
            raise ValueError(f"packed data must have 2 dimensions, got shape {tuple(data.shape)}")
        x, lengths = pad_packed_sequence(PackedSequence(data, batch_sizes))
        # A state that does not fit stays as it is, to be refused with the other arguments.
        if all(part.shape[1:2] == x.shape[1:2] and part.device == x.device for part in state):
            state = [reordered(part, sort, unsort) for part in state]
        out, *final = self._run(x, state, weights, False, lengths.tolist())
        packed = PackedSequence(pack_padded_sequence(out, lengths).data, batch_sizes, sort, unsort)
        return packed, [reordered(part, unsort, sort) for part in final]

    def _run(
        self,
        x: torch.Tensor,
        state: Sequence[torch.Tensor],
        weights: Sequence[torch.Tensor],
        batch_first: bool,
        lengths: list[int] | None,
    ) -> Any:
        options = Options(
            _CELLS[self.mode],
            self.input_size,
            self.hidden_size,
            self.num_layers,
            1 + bool(self.bidirectional),
            batch_first,
            _checks.probability("dropout", self.dropout) if self.training else 0,
            str(weights[0].dtype).removeprefix("torch."),
            _bridge.device_of(weights[0]),
            self._shapes,
        )
        tensors = x, *weights, *state
        keep = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
        return Network.apply(options, lengths, keep, *tensors)


def _argument(name: str, value: Any, dtype: torch.dtype) -> torch.Tensor:
    """Check a tensor. Under autocast, widen one that an earlier layer gave in half precision."""
    _bridge.check(name, value := _bridge.widened(value, dtype), (dtype,))
    return value


class RNN(_Layer, torch.nn.RNN):  # type: ignore[misc]
    """`torch.nn.RNN`, with the same bits on the CPU and on any GPU."""


class LSTM(_Layer, torch.nn.LSTM):  # type: ignore[misc]
    """`torch.nn.LSTM` without `proj_size`, with the same bits on the CPU and on any GPU."""


class GRU(_Layer, torch.nn.GRU):  # type: ignore[misc]
    """`torch.nn.GRU`, with the same bits on the CPU and on any GPU."""
