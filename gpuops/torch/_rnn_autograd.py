"""The autograd functions of the recurrent layers."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch

from gpuops._arrays import Array
from gpuops._backend import Cell
from gpuops._rnn.call import Call, Options, State
from gpuops.torch import _bridge
from gpuops.torch._bridge import Bridge, not_compiled
from gpuops.torch._random import draw


class Network(torch.autograd.Function):  # type: ignore[misc]
    """Takes the input, the weights and the state's parts. Returns the output and the state's parts.

    All that `backward` reads goes through `save_for_backward`. So PyTorch frees it after the pass,
    notices a weight that has changed since, and can offload or recompute it.
    """

    @staticmethod
    def forward(
        ctx: Any,
        options: Options,
        lengths: list[int] | None,
        keep: bool,
        x: torch.Tensor,
        *others: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        weights, initial = others[: len(options.shapes)], others[len(options.shapes) :]
        saved: list[Array] = []
        with _bridge.bridge_for(weights[0]) as bridge:
            array, params = bridge.array("input", x), _params(bridge, options, weights)
            state = _state(bridge, options, initial) if initial else None
            call = Call(options, params, array, state, lengths, lambda: draw(options.device))
            out, final = call.forward(params, array, state, saved if keep else None)
            learned = [part for part in initial if part.requires_grad]  # see `_Gradients`
            ctx.save_for_backward(x, *weights, *map(bridge.tensor, saved), *learned)
            ctx.call, ctx.options, ctx.has_state = call, options, bool(initial)
            ctx.saved_count = len(saved)
            return bridge.tensor(out), *_tensors(bridge, final)

    @staticmethod
    @not_compiled
    def backward(ctx: Any, *given: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return None, None, None, *_Gradients.apply(ctx, len(given), *given, *ctx.saved_tensors)


class _Gradients(torch.autograd.Function):  # type: ignore[misc]
    """The backward pass, as a function of all the layer's inputs that cannot be differentiated.

    `once_differentiable` would leave those out, and a gradient penalty would then silently be lost.
    """

    @staticmethod
    def forward(_: Any, ctx: Any, count: int, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        options, (d_out, *d_final), (x, *others) = ctx.options, tensors[:count], tensors[count:]
        weights, rest = others[: len(options.shapes)], others[len(options.shapes) :]
        saved = rest[: ctx.saved_count]
        with _bridge.bridge_for(x) as bridge:
            gradients = ctx.call.backward(
                _params(bridge, options, weights),
                bridge.array("input", x),
                # A hook that offloads them may give them back in another layout.
                [bridge.array("a saved tensor", each.contiguous()) for each in saved],
                bridge.array("the output's gradient", d_out),
                _state(bridge, options, d_final),
            )
            d_weights = map(bridge.tensor, gradients.params.values())
            d_state = _tensors(bridge, gradients.state) if ctx.has_state else []
            return bridge.tensor(gradients.x), *d_weights, *d_state

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor) -> NoReturn:
        raise RuntimeError("gpuops cannot differentiate twice through a recurrent layer")


def _params(bridge: Bridge, options: Options, weights: Sequence[torch.Tensor]) -> dict[str, Array]:
    named = zip(options.shapes, weights, strict=True)
    return {name: bridge.array(name, weight) for name, weight in named}


def _state(bridge: Bridge, options: Options, parts: Sequence[torch.Tensor]) -> State:
    arrays = tuple(bridge.array("hx", part) for part in parts)
    return arrays if options.cell is Cell.LSTM else arrays[0]


def _tensors(bridge: Bridge, state: State) -> list[torch.Tensor]:
    return [bridge.tensor(part) for part in (state if isinstance(state, tuple) else [state])]


def reordered(
    state: torch.Tensor, order: torch.Tensor | None, inverse: torch.Tensor | None
) -> torch.Tensor:
    """Return `state[:, order]` for a permutation and its inverse. None keeps the order."""
    return state if order is None else _Reorder.apply(state, order, inverse)


class _Reorder(torch.autograd.Function):  # type: ignore[misc]
    """PyTorch's gradient of `index_select` adds with atomics, which flush subnormals on a GPU."""

    @staticmethod
    def forward(
        ctx: Any, state: torch.Tensor, order: torch.Tensor, inverse: torch.Tensor
    ) -> torch.Tensor:
        ctx.save_for_backward(inverse)
        return state.index_select(1, order)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return gradient.index_select(1, *ctx.saved_tensors), None, None
