"""PyTorch's settings that make ops deterministic, and the stage that tries one."""

import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from pytest_gpudet._libraries.ops import OpTask
from pytest_gpudet._libraries.torch import ENFORCE
from pytest_gpudet._libraries.torch.ops.advice import ALGORITHMS, CUDNN, NO_BENCHMARK, WARN_ONLY
from pytest_gpudet._libraries.torch.ops.calls import Call, Stage
from pytest_gpudet._libraries.torch.ops.table import Kind
from pytest_gpudet._patching.callers import Place

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"  # up to 2.9, matrix products on a GPU are refused without it


def apply(stack: ExitStack, setting: str) -> None:
    """Apply a setting until `stack` closes, as the same line in the user's code would."""
    if setting == ENFORCE:
        import gpuops.torch

        stack.enter_context(gpuops.torch.enforce())
        return
    c = torch._C
    on, warns = c._get_deterministic_algorithms(), c._get_deterministic_algorithms_warn_only()
    stack.callback(c._set_deterministic_algorithms, on, warn_only=warns)
    for name in "cudnn_deterministic", "cudnn_benchmark":
        stack.callback(getattr(c, f"_set_{name}"), getattr(c, f"_get_{name}")())
    _turn_on(setting)


def _turn_on(setting: str) -> None:
    """Call the C functions, since the public one imports Inductor, which takes seconds."""
    if setting in (ALGORITHMS, WARN_ONLY):  # only the first orders attention's backward
        torch._C._set_deterministic_algorithms(True, warn_only=setting == WARN_ONLY)
    elif setting == CUDNN:
        torch._C._set_cudnn_deterministic(True)
    elif setting == NO_BENCHMARK:
        torch._C._set_cudnn_benchmark(False)


class Switch(Stage):
    """Keeps a setting on, and notes the ops that PyTorch refuses under it."""

    always = True

    def __init__(self, task: OpTask, setting: str) -> None:
        self._task, self._setting = task, setting

    def start(self, stack: ExitStack) -> None:
        apply(stack, self._setting)
        # The setting would also fill new memory, and so hide a fault that is not the op's.
        set_fill = torch._C._set_deterministic_fill_uninitialized_memory
        stack.callback(set_fill, torch._C._get_deterministic_fill_uninitialized_memory())
        set_fill(False)
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*deterministic")

    def sees(self, kind: Kind) -> bool:
        return True

    def enter(self, call: Call) -> None:
        _turn_on(self._setting)  # again, since the test may have set the opposite
        call.function = partial(self._run_even_if_refused, call.function, call.place)

    def _run_even_if_refused(
        self, op: Callable[..., Any], place: Place, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run an op, with `warn_only` if it is refused, so that one run shows every refusal."""
        __tracebackhide__ = True
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:
            if not (is_strict() and "determinis" in (message := str(error)).lower()):
                raise
        _turn_on(WARN_ONLY)
        try:
            with warnings.catch_warnings(action="ignore"):
                result = op(*args, **kwargs)
        finally:
            _turn_on(ALGORITHMS)
        if _WORKSPACE in message:
            self._task.lacking.add(f"{_WORKSPACE}=:4096:8")
        elif place.op is not None:
            self._task.refused.add(place)
        return result


def is_strict() -> bool:
    """Tell whether PyTorch is set to raise at an op that has no deterministic form."""
    is_on = torch._C._get_deterministic_algorithms()
    return bool(is_on and not torch._C._get_deterministic_algorithms_warn_only())
