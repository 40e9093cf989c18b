import pytest


@pytest.mark.usefixtures("two_gpus")
def test_the_selfcheck_passes_on_two_workers_with_nothing_skipped(project):
    result = project.run("--pyargs", "pytest_gpudet.selfcheck", "-n2").expect(0)
    tests = result.report["tests"]
    assert {test["outcome"] for test in tests} == {"passed"}
    assert {device for test in tests for device in test["devices"]} >= {"cuda:0", "cuda:1"}
