"""Dropout of tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from gpuops import _checks
from gpuops._backend import BFLOAT16
from gpuops._dropout import Masker, mask_shape
from gpuops.torch import _bridge
from gpuops.torch._bridge import not_compiled
from gpuops.torch._random import draw

_STORED_AS = {
    torch.bfloat16: BFLOAT16,
    torch.float16: "float16",
    torch.float32: "float32",
    torch.float64: "float64",
}


@not_compiled
def dropout(
    input: torch.Tensor,
    p: float = 0.5,
    training: bool = True,
    inplace: bool = False,
    *,
    axes: int | Sequence[int] = (),
) -> torch.Tensor:
    """Apply dropout, as `torch.nn.functional.dropout`, with the mask shared along `axes`."""
    _bridge.check("input", input, tuple(_STORED_AS))
    p = _checks.probability("p", p) * _checks.flag("training", training)
    inplace = _checks.flag("inplace", inplace)
    shape = mask_shape(tuple(input.shape), axes)
    if p == 0:
        return input
    device = _bridge.device_of(input)
    masker = Masker(p, shape, _STORED_AS[input.dtype], device, lambda: draw(device))
    output = _Masked.apply(input, masker)
    return input.copy_(output) if inplace else output


class Dropout(torch.nn.Dropout):  # type: ignore[misc]
    """`torch.nn.Dropout`, with the same mask on the CPU and on any GPU."""

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__(_checks.probability("p", p), _checks.flag("inplace", inplace))

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return dropout(input, self.p, self.training, self.inplace)


class _Masked(torch.autograd.Function):  # type: ignore[misc]
    """Applies a mask, which is also how its gradient is computed."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, masker: Masker) -> torch.Tensor:
        ctx.masker = masker
        with _bridge.bridge_for(x) as bridge:
            if x.dtype != torch.bfloat16:
                return bridge.tensor(masker(bridge.array("input", x)))
            bits = bridge.array("input", x.resolve_neg().view(getattr(torch, BFLOAT16)))
            return bridge.tensor(masker(bits)).view(x.dtype)

    @staticmethod
    @not_compiled
    def backward(ctx: Any, dy: torch.Tensor) -> tuple[torch.Tensor, None]:
        return _Masked.apply(dy, ctx.masker), None
