"""Random numbers from PyTorch's generators, which activation checkpointing knows how to restore."""

import sys
from types import FrameType

import torch

from gpuops._generator import Draw

_CALL_OF_A_MODULE = torch.nn.Module._call_impl.__code__
_GOLDEN = 0x9E3779B97F4A7C15


def draw(device: str) -> Draw:
    """Take a seed from the CPU's generator, so that all devices get the same mask.

    The replicas of a `DataParallel` run at once, and would race for that generator. So each takes
    its GPU's, as PyTorch's own dropout does.
    """
    if device == "cpu" or not _is_in_replica():
        return Draw(torch.randint(2**63 - 1, (), device="cpu").item(), 0)
    index = torch.device(device).index
    generator = torch.cuda.default_generators[index]
    offset = generator.get_offset()
    generator.set_offset(offset + 4)  # the least step that it allows
    return Draw((generator.initial_seed() + (index + 1) * _GOLDEN) % 2**64, offset)


def _is_in_replica() -> bool:
    """The answer must be the same when a checkpoint runs its function again, on another thread."""
    frame: FrameType | None = sys._getframe()
    is_checkpointed = False
    while frame is not None:
        if frame.f_globals.get("__name__") == "torch.utils.checkpoint":
            is_checkpointed = True
        elif frame.f_code is _CALL_OF_A_MODULE and vars(frame.f_locals["self"]).get("_is_replica"):
            if is_checkpointed:
                raise RuntimeError(
                    "under DataParallel, a checkpointed function must call dropout through a "
                    "module of the model, such as gpuops.torch.Dropout, or its mask cannot be "
                    "drawn again"
                )
            return True
        frame = frame.f_back
    return False
