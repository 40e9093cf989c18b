"""The supported PyTorch versions, and what is lost if one lacks a hook that we need."""

import re
from operator import attrgetter
from typing import Any, NamedTuple

from pytest_gpudet._libraries import problems

OLDEST, NEWEST = (2, 6), (2, 16)


class Feature(NamedTuple):
    action: str  # completes "gpudet cannot"
    hooks: tuple[str, ...]  # names under `torch`


_MODES = "utils._python_dispatch.TorchDispatchMode", "_C._DisableTorchDispatch", "_C.TensorBase"
OPS = Feature(
    "watch PyTorch's ops, so it cannot find an op that varies or try a fix",
    (
        *_MODES,
        "_C._current_autograd_node",
        "_C._dispatch_keys",
        "autograd._get_sequence_nr",
        "autograd.function.BackwardCFunction",
        "autograd.set_multithreading_enabled",
    ),
)
COMPILED_OPS = Feature("see the ops of functions given to torch.compile", ("compiler.set_stance",))
STALLS = Feature("delay PyTorch's streams", (*_MODES, "cuda._sleep"))
PINNED_FILL = Feature(
    "fill PyTorch's pinned memory, so a read of it before a write may pass",
    ("cuda.host_memory_stats", "_C._host_emptyCache"),
)


def version_of(torch: Any) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", str(torch.__version__))[:2]))


class Support:
    """Warns of what this PyTorch lacks, and only when the feature that needs it is used."""

    def __init__(self, torch: Any) -> None:
        self._torch = torch
        self._told: set[str] = set()

    def has(self, feature: Feature) -> bool:
        """Return True if this PyTorch has the feature's hooks, and otherwise warn."""
        version = str(self._torch.__version__)
        if not OLDEST <= version_of(self._torch) <= NEWEST:
            known = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
            self.tell(
                f"gpudet supports PyTorch {known}. On {version} it may miss an op that varies, a "
                "race between streams or a read of unwritten GPU memory, or name a wrong line."
            )
        for hook in feature.hooks:
            try:
                attrgetter(hook)(self._torch)
            except AttributeError:
                self.tell(f"PyTorch {version} has no torch.{hook}. gpudet cannot {feature.action}.")
                return False
        return True

    def tell(self, problem: str) -> None:
        """Warn about a problem once per process."""
        if problem not in self._told:
            self._told.add(problem)
            problems.listener(problem)
