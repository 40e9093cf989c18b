"""The time steps of each cell on a GPU: one launch a step, forward or backward."""

import functools

from gpuops._arrays import Array, name_of
from gpuops._backend import Cell, Tape, TapeGradients
from gpuops._cuda.launch import THREADS, Kernel, Pointer
from gpuops._cuda.products import tiles


def forward_steps(
    cell: Cell, weight: Array, bias: Array, tape: Tape, lengths: Array | None
) -> None:
    steps, (_, batch, units) = len(tape.gates), tape.h.shape
    blocks = tiles(batch, 4 * units if cell.gates > 1 else units, 32, 32)
    kernel = _kernel("forward_step", name_of(weight.dtype), 5)
    kernel.repeat(
        blocks, THREADS, weight, bias, *tape, lengths, cell, steps, batch, units, last=range(steps)
    )


def backward_steps(
    cell: Cell, weight: Array, tape: Tape, grads: TapeGradients, lengths: Array | None
) -> None:
    steps, (_, batch, units) = len(tape.gates), tape.h.shape
    kernel = _kernel("backward_step", name_of(weight.dtype), 9)
    arguments = weight, *tape, *grads, lengths, cell, steps, batch, units
    kernel.repeat(tiles(batch, units, 16, 16), THREADS, *arguments, last=reversed(range(-1, steps)))


@functools.cache
def _kernel(name: str, dtype: str, arrays: int) -> Kernel:
    parameters = [Pointer(dtype)] * arrays + [Pointer("i8"), "i4", "i8", "i8", "i8", "i8"]
    return Kernel("cells.cu", f"{name}_{dtype}", parameters)
