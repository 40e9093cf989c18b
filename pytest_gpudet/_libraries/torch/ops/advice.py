"""The settings that may make an op deterministic. This module does not import PyTorch.

So the `gpudet` command, whose program runs in other processes, can advise without that import.
"""

from collections.abc import Mapping

from pytest_gpudet._libraries.ops import Advice
from pytest_gpudet._libraries.torch import ENFORCE
from pytest_gpudet._libraries.torch.ops.table import named

ALGORITHMS = "torch.use_deterministic_algorithms(True)"
WARN_ONLY = "torch.use_deterministic_algorithms(True, warn_only=True)"
CUDNN = "torch.backends.cudnn.deterministic = True"
NO_BENCHMARK = "torch.backends.cudnn.benchmark = False"
_ONE_THREAD = "torch.set_num_threads(1)"


def advice(op: str) -> Advice:
    """Return what may make the op of this name deterministic."""
    kind = named(op)
    switches = (CUDNN, ALGORITHMS, ENFORCE) if kind.uses_cudnn else (ALGORITHMS, ENFORCE)
    lines = ((ENFORCE, f"pass --gpudet-enforce, or start with `import gpuops.torch; {ENFORCE}`"),)
    return Advice(switches, _ONE_THREAD, WARN_ONLY, lines, kind.replacement, kind.uses_cublas)


def against_timing(op: str, settings: Mapping[str, str]) -> str | None:
    """Return the setting that stops PyTorch from choosing this op's kernel by timing, if any."""
    is_on = settings.get("torch.backends.cudnn.benchmark") == "True"
    return NO_BENCHMARK if is_on or "conv" in op else None
