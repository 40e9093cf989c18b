"""Apply the deterministic settings, and keep other code from changing them."""

import copy
import os
import warnings
from contextlib import ExitStack
from typing import Any

import torch

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"
_COMPILED = (
    "gpuops.torch.enforce() cannot guarantee that code compiled by torch.compile is deterministic, "
    "because Inductor generates kernels of its own. Set TORCHDYNAMO_DISABLE=1 to run it eagerly."
)


def hold(stack: ExitStack) -> None:
    """Apply the settings until `stack` closes."""
    c = torch._C
    was_on, warned = c._get_deterministic_algorithms(), c._get_deterministic_algorithms_warn_only()
    stack.callback(c._set_deterministic_algorithms, was_on, warn_only=warned)
    stack.callback(c._set_cudnn_benchmark, c._get_cudnn_benchmark())
    stack.callback(c._set_cudnn_deterministic, c._get_cudnn_deterministic())
    # `torch.use_deterministic_algorithms` would import Inductor, which takes seconds.
    c._set_deterministic_algorithms(True, warn_only=False)
    c._set_cudnn_benchmark(False)
    c._set_cudnn_deterministic(True)
    if _WORKSPACE not in os.environ:
        os.environ[_WORKSPACE] = ":4096:8"
        stack.callback(os.environ.pop, _WORKSPACE, None)

    # Many scripts set these as they start. The replacements rely on the mode, and would then vary.
    _replace(stack, c, "_set_deterministic_algorithms", _ignore)
    _replace(stack, c, "_set_cudnn_benchmark", _ignore)
    _replace(stack, vars(type(torch.backends.cudnn))["benchmark"], "setter", _ignore)
    _watch_inductor(stack)
    # Under the mode, `interpolate` avoids these kernels on a GPU, and takes far longer than we do.
    _replace(stack, torch._decomp.decompositions, "_upsample_linear_vec", _upsample_linear)


def _upsample_linear(x: torch.Tensor, *options: object) -> torch.Tensor:
    name = {3: "linear1d", 4: "bilinear2d", 5: "trilinear3d"}[x.dim()]
    return getattr(torch._C._nn, f"upsample_{name}")(x, *options)


def _ignore(*args: object, **kwargs: object) -> None:
    pass


def _replace(stack: ExitStack, owner: object, name: str, value: object) -> None:
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)


def _watch_inductor(stack: ExitStack) -> None:
    """Have Inductor compile in its own deterministic mode, and warn that this is no guarantee."""
    backend = torch._TorchCompileInductorWrapper
    compile_graph = backend.__call__

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        from torch._inductor import config

        warnings.warn(_COMPILED, stacklevel=1)
        if hasattr(config, "deterministic"):  # as an option, it reaches the backward graph too
            self = copy.copy(self)
            self.config = self.config | {"deterministic": True}
        return compile_graph(self, *args, **kwargs)

    _replace(stack, backend, "__call__", call)
