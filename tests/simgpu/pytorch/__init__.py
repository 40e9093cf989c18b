"""A stand-in for the CUDA side of PyTorch's CPU build, switched on by SIMGPU_TORCH=1.

It supplies the C functions under `torch.cuda`, so PyTorch's own Python code runs above it. Tensors
on "cuda" are real ones in simulated memory, and their ops are the CPU's, queued on simulated
streams. It models what an H200 was seen to do, and is no evidence of what else a GPU does.
"""

from typing import Any


def _supply_bindings(bindings: Any) -> None:
    from . import bindings as ours

    vars(bindings).update(ours.BINDINGS)


def _switch_on(torch: Any) -> None:
    from . import ops

    ops.install(torch)


PATCHES = {"torch._C": _supply_bindings, "torch": _switch_on}
