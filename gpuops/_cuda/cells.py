"""One time step of each cell on a GPU: one launch, forward or backward."""

from collections.abc import Callable

from gpuops._arrays import Array
from gpuops._backend import Cell, Tape, TapeGradients
from gpuops._cuda.launch import Kernel, Pointer
from gpuops._cuda.products import BLOCK, tiles


def forward_step(cell: Cell, weight: Array, bias: Array, tape: Tape) -> Callable[[int], None]:
    _, batch, units = tape.h.shape
    grid = tiles((batch, 4 * units if cell.gates > 1 else units), (32, 32))
    return _step("forward_step", grid, cell, tape, [weight, bias, *tape])


def backward_step(
    cell: Cell, weight: Array, tape: Tape, grads: TapeGradients
) -> Callable[[int], None]:
    grid = tiles(grads.h.shape, (16, 16))
    return _step("backward_step", grid, cell, tape, [weight, *tape, *grads])


def _step(
    name: str, grid: tuple[int], cell: Cell, tape: Tape, arrays: list[Array]
) -> Callable[[int], None]:
    dtype = tape.h.dtype.name
    parameters = [Pointer(dtype)] * len(arrays) + ["i4", "i8", "i8", "i8", "i8"]
    kernel = Kernel("cells.cu", f"{name}_{dtype}", parameters)
    return kernel.bind(grid, BLOCK, *arrays, cell, len(tape.gates), *tape.h.shape[1:])
