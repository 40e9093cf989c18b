"""An asynchronous error is blamed on the test that caused it, and ends that process's GPU tests."""

import pytest

BROKEN = "CUDA is unusable in this process since test_it.py::test_culprit"
SUITE = """
    import cupy
    import kernels
    import pytest
    from pytest_gpudet import deterministic

    @pytest.fixture
    def faulty_teardown():
        yield
        kernels.write_to_nowhere()

    @deterministic
    def test_before():
        return cupy.zeros(3)

    {culprit}

    @deterministic
    def test_after():
        return cupy.zeros(3)

    @deterministic(devices=0)
    def test_on_the_cpu():
        return 1

    def test_plain():
        pass
"""


def run(project, culprit, *arguments):
    project.write(SUITE.format(culprit=culprit.replace("\n", "\n    ")))
    result = project.run(*arguments, env={"SIMGPU_ORDER": "reverse"})
    result.expect(1, "cudaErrorIllegalAddress", BROKEN)
    outcomes = result.outcomes
    culprit_outcome = outcomes.pop("test_culprit")
    assert outcomes == {
        "test_before": "passed",
        "test_after": "error",
        "test_on_the_cpu": "passed",
        "test_plain": "passed",
    }, result
    assert result.tests["test_after"]["runs"] == 0
    return culprit_outcome, result.tests["test_culprit"]


def test_a_test_that_never_waits_is_blamed_and_is_not_rerun(project):
    outcome, culprit = run(
        project,
        "@deterministic\ndef test_culprit():\n"
        "    with cupy.cuda.Stream(non_blocking=True):\n"
        "        kernels.write_to_nowhere()",
        "--gpudet-rerun=10",
    )
    assert (outcome, culprit["runs"]) == ("failed", 1)
    assert not (culprit["same_seed"] or {}).get("runs")


def test_a_teardown_is_blamed(project):
    outcome, _ = run(project, "@deterministic\ndef test_culprit(faulty_teardown): pass")
    assert outcome == "error"


def test_a_plain_test_that_never_waits_is_named_by_the_next_that_needs_the_gpu(project):
    outcome, _ = run(project, "def test_culprit(): kernels.write_to_nowhere()")
    assert outcome == "passed"


@pytest.mark.usefixtures("two_gpus")
def test_an_error_on_the_second_leased_device_is_found(project):
    outcome, _ = run(
        project,
        "@deterministic(devices=2)\ndef test_culprit(gpudet):\n"
        "    with gpudet.devices[1]:\n"
        "        kernels.write_to_nowhere()",
    )
    assert outcome == "failed"


def test_an_error_that_does_not_stick_stops_nothing(project):
    project.write(SUITE.format(culprit="@deterministic\n    def test_culprit(): cupy.empty(2**45)"))
    result = project.run().expect(1, "OutOfMemoryError", "1 failed, 4 passed")
    assert BROKEN not in result.output


@pytest.mark.usefixtures("on_simulator")
def test_a_device_that_is_taken_for_now_is_not_broken_for_good(project):
    project.write("""
        import os, cupy, pytest
        def test_another_process_takes_it(): os.environ["SIMGPU_TAKEN"] = "1"
        def test_needs_it(gpudet): cupy.zeros(1)
        def test_only_leases_it(gpudet): pass
        def test_it_is_let_go(): del os.environ["SIMGPU_TAKEN"]
        def test_after(gpudet): return cupy.zeros(1)
    """)
    result = project.run().expect(1, "cudaErrorDevicesUnavailable", "1 failed, 4 passed")
    assert "unusable" not in result.output
