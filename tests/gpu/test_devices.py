"""Discovery, home devices and locks, through the driver."""

import os
import subprocess
from pathlib import Path

import cupy
import pytest

from pytest_gpudet import deterministic
from pytest_gpudet._devices import probe
from pytest_gpudet._devices.discovery import discover

VISIBLE = "CUDA_VISIBLE_DEVICES"
CONTEXTS = """
    import ctypes

    def contexts():
        driver, flags, active = ctypes.CDLL("libcuda.so.1"), ctypes.c_uint(), ctypes.c_int()
        assert driver.cuInit(0) == 0
        found = []
        for device in range(2):
            state = ctypes.byref(flags), ctypes.byref(active)
            if driver.cuDevicePrimaryCtxGetState(device, *state) == 0 and active.value:
                found.append(device)
        return found
"""


@pytest.fixture
def names(two_gpus):
    """What CUDA_VISIBLE_DEVICES calls our first two GPUs."""
    return os.environ.get(VISIBLE, "0,1").split(",")[:2]


def test_discovery_finds_what_cupy_finds():
    count = cupy.cuda.runtime.getDeviceCount()
    names = [cupy.cuda.runtime.getDeviceProperties(n)["name"].decode() for n in range(count)]
    assert [gpu.name for gpu in discover().gpus] == names
    assert len({gpu.uuid for gpu in discover().gpus}) == count


@pytest.mark.parametrize(
    ("visible", "expected"),
    [
        ("{1}", [1]),
        ("{1},{0}", [1, 0]),
        ("{uuid[1]},{uuid[0]}", [1, 0]),
        ("{uuid[1]:.12}", [1]),
        ("{1},99,{0}", [1]),
        ("-1", []),
        ("", []),
    ],
)
def test_discovery_follows_the_visible_devices(monkeypatch, two_gpus, names, visible, expected):
    monkeypatch.setenv(VISIBLE, visible.format(*names, uuid=[gpu.uuid for gpu in two_gpus]))
    assert list(discover().gpus) == [two_gpus[index] for index in expected]


def test_asking_for_hidden_gpus_is_a_usage_error_that_says_why(project):
    project.write("def test_it(): pass")
    project.run(env={VISIBLE: ""}).expect(4, "CUDA_ERROR_NO_DEVICE", f"{VISIBLE}=''")


@deterministic(devices=2, repeats=1)
def test_the_runs_device_is_current_and_another_can_be_entered(gpudet):
    def current():
        return f"cuda:{cupy.empty(1).device.id}"

    first, second = map(str, gpudet.devices)
    assert gpudet.xp is cupy
    assert current() == first != second
    with gpudet.devices[1]:
        assert current() == str(gpudet.device) == second
    assert current() == first


def test_gpus_are_leased_without_cupy(project):
    project.write("import sys\nsys.modules['cupy'] = None", "conftest.py")
    project.write(
        """
        from pytest_gpudet import deterministic

        @deterministic
        def test_leased(gpudet):
            assert str(gpudet.device) == "cuda:0"

        def test_xp(gpudet):
            gpudet.xp

        @deterministic(devices=1000)
        def test_greedy():
            pass
        """
    )
    too_few = f"needs 1000 GPUs, found {len(discover().gpus)}"
    result = project.run("-rs").expect(1, "gpudet.xp on cuda:0 needs CuPy", too_few)
    assert list(result.outcomes.values()) == ["passed", "failed", "skipped"]


def test_a_context_is_made_only_for_a_leased_gpu_once_cupy_is_loaded(project):
    project.write(CONTEXTS, "driver.py")
    project.write(
        """
        import sys

        from driver import contexts
        from pytest_gpudet import deterministic

        @deterministic
        def test_leased_without_cupy():
            assert "cupy" not in sys.modules

        def test_plain():
            import cupy

        @deterministic(devices=0)
        def test_on_the_cpu():
            pass

        def test_none_so_far():
            assert contexts() == []

        @deterministic
        def test_on_one_gpu(gpudet):
            return gpudet.xp.random.rand(1)

        def test_only_that_one():
            assert contexts() == [0]
        """
    )
    project.run().expect(0, "6 passed")


def test_cuda_0_is_each_workers_home_even_if_a_conftest_starts_cuda(project, two_gpus, names):
    project.write("import cupy\ncupy.zeros(1)", "conftest.py")
    project.write(
        """
        import os
        from pathlib import Path

        import cupy
        from pytest_gpudet._devices.probe import probe

        def test_it(gpudet):
            assert str(gpudet.device) == "cuda:0" and cupy.zeros(1).device.id == 0
            uuids = [uuid for uuid, name in probe("libcuda.so.1")["gpus"]]
            Path(os.environ["PYTEST_XDIST_WORKER"]).write_text(" ".join(uuids))
        """
    )
    project.run("-n2", "--dist=each", env={VISIBLE: ",".join(names)}).expect(0, "2 passed")
    uuids = [gpu.uuid for gpu in two_gpus]
    assert [project.read(worker).split() for worker in ("gw0", "gw1")] == [uuids, uuids[::-1]]


def test_a_lock_belongs_to_the_gpu_whatever_its_number(project, two_gpus, names):
    project.write("def test_holder(gpudet):\n    input('holding\\n')", "test_holder.py")
    project.write("def test_it(gpudet): pass")

    def run(visible):
        return project.run("test_it.py", "--gpudet-lock-timeout=0.1", env={VISIBLE: visible})

    hold = {"env": {VISIBLE: two_gpus[1].uuid}, "stdin": subprocess.PIPE}
    with project.start("-s", "test_holder.py", **hold) as holder:
        assert any("holding" in line for line in holder.stdout)
        run(names[0]).expect(0)
        run(f"{names[1]},{names[0]}").expect(1, "cuda:0", "test_holder.py::test_holder")
        holder.communicate("\n")
    assert holder.returncode == 0


FIRST_GPU = """
    import os, pathlib
    from pytest_gpudet._devices.probe import probe
    def test_it({fixture}):
        uuid = probe("libcuda.so.1")["gpus"][0][0]
        pathlib.Path(os.environ["PYTEST_XDIST_WORKER"]).write_text(uuid)
"""


def first_gpus(project, conftest, *, leases):
    """Each of two workers' `cuda:0`."""
    project.write(conftest, "conftest.py")
    text = FIRST_GPU.format(fixture="gpudet" * leases)
    if not leases:
        text = text.replace("from pytest_gpudet._devices.probe", "from probe")
        project.write(Path(probe.__file__).read_text(), "probe.py")
    project.write(text)
    project.run("-n2", "--dist=each").expect(0, "2 passed")
    return [project.read(worker) for worker in ("gw0", "gw1")]


@pytest.mark.skipif(VISIBLE in os.environ, reason=f"needs {VISIBLE} unset")
@pytest.mark.parametrize("leases", [False, True])
def test_a_conftest_can_choose_the_gpu_itself(project, two_gpus, leases):
    conftest = f"""
        import os
        if worker := os.environ.get("PYTEST_XDIST_WORKER"):
            os.environ.setdefault("{VISIBLE}", str(1 - int(worker[2:])))
    """
    assert first_gpus(project, conftest, leases=leases) == [gpu.uuid for gpu in two_gpus[::-1]]


@pytest.mark.parametrize("leases", [False, True])
def test_the_gpus_are_renumbered_only_for_a_suite_that_leases_them(project, two_gpus, leases):
    conftest = "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"
    assert first_gpus(project, conftest, leases=leases) == [two_gpus[0].uuid, two_gpus[leases].uuid]
