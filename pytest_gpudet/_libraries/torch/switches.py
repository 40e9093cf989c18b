"""PyTorch's settings that make ops deterministic."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

ALGORITHMS = "torch.use_deterministic_algorithms(True)"
WARN_ONLY = "torch.use_deterministic_algorithms(True, warn_only=True)"
CUDNN = "torch.backends.cudnn.deterministic = True"
NO_BENCHMARK = "torch.backends.cudnn.benchmark = False"
_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"  # up to 2.9, matrix products on a GPU are refused without it


def for_op(op: str) -> list[str]:
    """The narrowest first."""
    return [CUDNN, ALGORITHMS] if "conv" in op or "cudnn" in op else [ALGORITHMS]


def turn_on(setting: str) -> None:
    """Through the C functions, since the public one imports Inductor, which takes seconds."""
    if setting in (ALGORITHMS, WARN_ONLY):  # only the first orders attention's backward
        torch._C._set_deterministic_algorithms(True, warn_only=setting == WARN_ONLY)
    elif setting == CUDNN:
        torch._C._set_cudnn_deterministic(True)
    elif setting == NO_BENCHMARK:
        torch._C._set_cudnn_benchmark(False)


def run_even_if_refused(
    op: Callable[..., Any], on_refusal: Callable[[str | None], object], /, *args: Any, **kwargs: Any
) -> Any:
    """Run an op, with `warn_only` if it is refused, so that one run shows every refusal.

    `on_refusal` gets the environment variable that PyTorch asks for, if it asks for one.
    """
    __tracebackhide__ = True
    c = torch._C
    try:
        return op(*args, **kwargs)
    except RuntimeError as error:
        message, is_on = str(error), c._get_deterministic_algorithms()
        is_strict = is_on and not c._get_deterministic_algorithms_warn_only()
        if not (is_strict and "determinis" in message.lower()):
            raise
    turn_on(WARN_ONLY)
    try:
        with warnings.catch_warnings(action="ignore"):
            result = op(*args, **kwargs)
    finally:
        turn_on(ALGORITHMS)
    on_refusal(f"{_WORKSPACE}=:4096:8" if _WORKSPACE in message else None)
    return result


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
