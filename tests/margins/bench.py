"""A runner for plain functions, with its checks measured, so that no test here needs a process."""

import ast
import inspect
import textwrap
from contextlib import ExitStack

from pytest_gpudet._margins.instrument import instrument
from pytest_gpudet._margins.listening import watch_checks
from pytest_gpudet._margins.meter import Meter
from pytest_gpudet._margins.search import Search, conclude
from pytest_gpudet._runs.schedule import Schedule
from pytest_gpudet._runs.scope import trial_scope


def compiled(body, **names):
    """Return a function with this body, instrumented as a helper module would be."""
    tree = ast.parse(f"def test():\n{textwrap.indent(inspect.cleandoc(body), '    ')}")
    instrument(tree)
    exec(compile(tree, "/project/lib.py", "exec"), names)
    return names["test"]


def search(test, most=1000, seed=1, repeats=1):
    """Return the findings and the margins of `--gpudet-margins` for a function."""

    def run(conditions, reference=None, *, last=False):
        with trial_scope(conditions, reference=reference) as (trial, _):
            try:
                test()
            except AssertionError:
                trial.error = "AssertionError"
        return trial

    meter = Meter(run)
    with ExitStack() as stack:
        watch_checks(stack, meter.hear)
        findings = Search(meter, lambda: True)(None, Schedule(repeats), seed, most)
    return findings, conclude(meter, findings)
