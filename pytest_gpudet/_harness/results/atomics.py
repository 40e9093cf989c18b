"""What a test's result says of --gpudet-shake=atomics."""

from pytest_gpudet._harness.runners.case import Case
from pytest_gpudet._libraries import registry
from pytest_gpudet._libraries.cuda import driver
from pytest_gpudet._report.result import Emulated
from pytest_gpudet._runs.findings import Findings


def emulated(case: Case, findings: Findings) -> Emulated | None:
    """Return what the first and the last run emulated under the `atomics` shake."""
    observed = (trial.observed for trial in (findings.first, findings.last))
    runs = [each.emulation for each in observed if each and each.emulation]
    if not runs:
        return None
    places = dict.fromkeys(place for each in runs for place in each.left_to_libraries)
    return Emulated(
        tuple(dict.fromkeys(op for each in runs for op in each.reordered)),
        tuple(each.shortened(case.session.names.shorten) for each in places),
        any(each.has_compiled for each in runs),
    )


def could_emulate(case: Case, findings: Findings) -> bool:
    """Return True for an audit that has loaded PyTorch, but has used no GPU."""
    if not case.session.options.audit or findings.first.error:
        return False
    if case.program is not None:
        return case.program.has_ops and not findings.first.used_gpu
    return any(each.shows_ops for each in registry.loaded()) and not driver.has_started()
