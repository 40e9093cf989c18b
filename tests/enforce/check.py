"""Check and time each replacement on a real GPU. `python -m tests.hardware` runs this."""

import sys
import time
import traceback
import warnings

import torch

from gpuops.torch import enforce
from tests.atomics import uses
from tests.benchmarks.__main__ import format_row
from tests.benchmarks.enforce import op_rows
from tests.enforce.cases import CASES, Draw, evaluated

SEEDS, RUNS = 10, 12


def disagreement(name, device):
    """Return how a case differs from PyTorch's own kernels, on the CPU, or None if it does not."""
    for seed in range(SEEDS):
        if name.startswith("order_statistic") and not CASES[name](Draw(seed))[-1].dim():
            continue  # under its deterministic mode, PyTorch cannot scatter into a CUDA scalar
        expected = evaluated(name, seed)
        with enforce():
            found = [each.cpu() for each in evaluated(name, seed, device=device)]
        try:
            torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9, equal_nan=True)
        except AssertionError as error:
            return f"it differs from PyTorch's op at seed {seed}. {error}"
    return None


def variation(use, card):
    """`card` gives the context of a run."""
    with enforce():
        return "it varies" if uses.varies(uses.runs(use, card, RUNS)) else None


def sparse_product():
    matrix = torch.nn.functional.dropout(torch.randn(200, 5000), 0.9)
    x = uses.r(5000, 64)
    return matrix.to_sparse_csr() @ x + torch.sparse.mm(matrix.to_sparse(), x)


def synchronized():
    torch.cuda.synchronize()
    return time.perf_counter()


def main():
    warnings.simplefilter("ignore")
    colliding = {name: use for name, (_, use) in (uses.SUMS | uses.WINNERS).items()}
    colliding["sparse products"] = sparse_product
    checks = [(name, disagreement, name, "cuda") for name in CASES]
    checks += [(x, variation, use, lambda _: torch.device("cuda")) for x, use in colliding.items()]
    failures = 0
    for name, check, *arguments in checks:
        try:
            problem = check(*arguments)
        except Exception:
            problem = f"it raises:\n{traceback.format_exc()}"
        if problem:
            failures += 1
            print(f"  {name}: {problem}")
    passed = f"{len(checks) - failures} of {len(checks)} checks of enforce() pass"
    print(f"{passed}, on PyTorch {torch.__version__}", flush=True)
    for row in op_rows("cuda", synchronized):
        print(format_row(row), flush=True)
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
