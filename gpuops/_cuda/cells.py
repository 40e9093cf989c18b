"""The time steps of a layer on a GPU: one launch for each, or for a narrow layer one for all."""

import functools

from gpuops._arrays import Array, name_of
from gpuops._backend import Cell, Tape, TapeGradients
from gpuops._cuda.arrays import copy
from gpuops._cuda.launch import THREADS, Kernel, Pointer
from gpuops._cuda.products import tiles

# With one launch for all steps, each sequence's block reads all of weight_hh from the L2 cache at
# every step. These limits keep that shorter than a launch. They change no bit.
_MAX_WEIGHT_BYTES = 2**19  # for one block
_MAX_STEP_BYTES = 2**25  # for all blocks
_MAX_BATCH = 256
_MIN_STEPS = 3  # transposing the weights takes a launch too
_LARGE_STEP = 2**17  # outputs, from which a backward step in float32 is quicker in large tiles


def forward_steps(
    cell: Cell, weight: Array, bias: Array, tape: Tape, lengths: Array | None
) -> None:
    steps, (_, batch, units), dtype = len(tape.gates), tape.h.shape, name_of(weight.dtype)
    arguments = bias, *tape, lengths, cell, steps, batch, units
    if _in_one_launch(steps, batch, weight.nbytes):
        transposed = copy(weight.T)
        kernel = _sequence_kernel("forward", dtype)
        kernel(batch, THREADS, transposed, *arguments, shared=_shared_bytes(transposed))
    else:
        blocks = tiles(batch, 4 * units if cell.gates > 1 else units, 32, 32)
        _step_kernel("forward", dtype).repeat(
            blocks, THREADS, weight, *arguments, last=range(steps)
        )


def backward_steps(
    cell: Cell, weight: Array, tape: Tape, grads: TapeGradients, lengths: Array | None
) -> None:
    steps, (_, batch, units), dtype = len(tape.gates), tape.h.shape, name_of(weight.dtype)
    arguments = weight, *tape, *grads, lengths, cell, steps, batch, units
    if _in_one_launch(steps, batch, weight.nbytes):
        _sequence_kernel("backward", dtype)(
            batch, THREADS, *arguments, shared=_shared_bytes(weight)
        )
    else:
        is_large = dtype == "float32" and batch * units >= _LARGE_STEP
        side, prefix = (32, "large_") if is_large else (16, "")
        blocks, times = tiles(batch, units, side, side), reversed(range(-1, steps))
        _step_kernel("backward", dtype, prefix).repeat(blocks, THREADS, *arguments, last=times)


def _in_one_launch(steps: int, batch: int, weight_bytes: int) -> bool:
    return (
        steps >= _MIN_STEPS
        and batch <= _MAX_BATCH
        and weight_bytes <= _MAX_WEIGHT_BYTES
        and batch * weight_bytes <= _MAX_STEP_BYTES
    )


def _shared_bytes(matrix: Array) -> int:
    """Return the shared memory that `RowProduct` in sequence.cu needs for this matrix."""
    terms, columns = matrix.shape
    return int((4 * tiles(terms, columns, 64, 4) + terms) * matrix.itemsize)


@functools.cache
def _step_kernel(which: str, dtype: str, prefix: str = "") -> Kernel:
    return Kernel("cells.cu", f"{prefix}{which}_step_{dtype}", [*_parameters(which, dtype), "i8"])


@functools.cache
def _sequence_kernel(which: str, dtype: str) -> Kernel:
    return Kernel("sequence.cu", f"{which}_sequence_{dtype}", _parameters(which, dtype))


def _parameters(which: str, dtype: str) -> list[object]:
    arrays = [Pointer(dtype)] * (5 if which == "forward" else 9)
    return [*arrays, Pointer("i8"), "i4", "i8", "i8", "i8"]
