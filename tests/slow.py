"""Mark the end-to-end cases that the README's command leaves to `pytest -m slow`."""

import pytest

# Beginnings of node ids. Each of these starts many interpreters, or compiles many kernels.
_SLOW = (
    "command/test_command.py",
    "command/test_outputs.py",
    "command/test_processes.py",
    "command/test_training.py",
    "command/test_unseeded.py",
    "command/test_files.py",
    "comparing/test_gate.py",
    "comparing/test_jax.py",
    "comparing/test_sides.py::test_a_recomputation",
    "comparing/test_sides.py::test_under_diagnosis",
    "comparing/test_stored.py::test_a_program",
    "comparing/test_stored.py::test_a_crash",
    "comparing/test_stored.py::test_coverage",
    "comparing/test_stored.py::test_the_gate",
    "comparing/test_transformers.py",
    "corpus/test_slice.py",
    "devices/test_between_processes.py",
    "diagnosis/test_faults.py",
    "diagnosis/test_forks.py",
    "diagnosis/test_fresh.py",
    "diagnosis/test_many.py",
    "diagnosis/test_order.py",
    "diagnosis/test_plain_bugs.py",
    "enforce/test_extract.py::test_a_script_is_written",
    "enforce/test_flag.py",
    "files/test_random_programs.py",
    "gpu/simulator/test_hardware.py",
    "gpu/simulator/test_relay.py",
    "gpu/test_devices.py",
    "gpu/test_errors.py",
    "gpu/test_graphs.py",
    "gpu/test_locating.py",
    "gpu/ops/test_rnn_cost.py",
    "gpu/test_sanitize.py",
    "gpu/ops/test_selfcheck.py",
    "gpu/test_stalls.py",
    "gpu/ops/test_static.py",
    "harness/test_crashes.py",
    "harness/test_second_interpreter.py",
    "libraries/test_failures.py",
    "ranks/test_torchrun.py",
    "ranks/test_traces.py",
    "ranks/test_training.py",
    "ranks/test_within.py",
    "report/test_known.py::test_known_offenders_are_green",
    "runs/test_reruns.py::test_numbers_from_the_base_seed",
    "test_docs.py::test_the_examples",
    "tracing/test_lines.py::test_what_a_child_process_reads",
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.nodeid.removeprefix("tests/").startswith(_SLOW):
            item.add_marker(pytest.mark.slow)
