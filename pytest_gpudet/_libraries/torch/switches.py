"""PyTorch's settings that make ops deterministic."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

ALGORITHMS = "torch.use_deterministic_algorithms(True)"
CUDNN = "torch.backends.cudnn.deterministic = True"
NO_BENCHMARK = "torch.backends.cudnn.benchmark = False"


def for_op(op: str) -> list[str]:
    """The narrowest first."""
    return [CUDNN, ALGORITHMS] if "conv" in op or "cudnn" in op else [ALGORITHMS]


def turn_on(setting: str) -> None:
    """Through the C functions, since the public one imports Inductor, which takes seconds."""
    if setting == ALGORITHMS:
        torch._C._set_deterministic_algorithms(True, warn_only=True)
    elif setting == CUDNN:
        torch._C._set_cudnn_deterministic(True)
    elif setting == NO_BENCHMARK:
        torch._C._set_cudnn_benchmark(False)


@contextmanager
def trying(setting: str) -> Iterator[None]:
    """Turn it on, and afterwards put all of these settings back."""
    c = torch._C
    mode, lenient = c._get_deterministic_algorithms(), c._get_deterministic_algorithms_warn_only()
    with ExitStack() as stack:
        stack.callback(c._set_deterministic_algorithms, mode, warn_only=lenient)
        for name in (
            "cudnn_deterministic",
            "cudnn_benchmark",
            "deterministic_fill_uninitialized_memory",
        ):
            stack.callback(getattr(c, f"_set_{name}"), getattr(c, f"_get_{name}")())
        # The first would fill new memory too, and so cure what is no fault of an op's.
        c._set_deterministic_fill_uninitialized_memory(False)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*deterministic")
        turn_on(setting)
        yield
