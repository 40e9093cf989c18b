"""JAX's devices. On the simulator it has CPU devices, which it chooses and waits for as GPUs."""

import importlib.util

import pytest

from tests import simgpu

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")


@pytest.fixture
def project(project):
    project.env.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)
    if simgpu.simulated():
        project.env |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    return project


def test_a_lease_lasts_until_its_work_is_done(project):
    project.write("""
        import jax, jax.numpy as jnp, pytest
        step, left = jax.jit(lambda x: jnp.matmul(x, x, precision="highest")), []
        @pytest.mark.deterministic(repeats=1)
        def test_leased():
            x = step(jnp.eye(1000 if jax.default_backend() == "cpu" else 8192))
            left.append(gone := x + 1); gone.delete()
            for _ in range(25):
                x = step(x)
            left.append(x)
        def test_after(): assert left[1].is_ready()
    """)
    assert "could not" not in project.run().expect(0, "2 passed").output


@pytest.mark.usefixtures("two_gpus")
def test_each_device_has_its_turn(project):
    project.write("""
        import jax.numpy as jnp, pytest
        seen = []
        def current(): return jnp.zeros(1).devices().pop().id
        @pytest.mark.deterministic(repeats=1, devices=2)
        def test_it(gpudet):
            seen.append(current())
            with gpudet.devices[1]:
                seen.append(current())
        def test_after(): assert seen == [0, 1, 1, 0] and current() == 0
    """)
    project.run().expect(0, "2 passed")


def test_a_fresh_process_has_room_beside_its_parent(project):
    project.write("""
        import os, jax, jax.numpy as jnp, pytest
        @pytest.mark.deterministic(repeats=1, processes=1)
        def test_it():
            assert os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] == "false"
            limit = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 2**22)
            return jnp.zeros((limit // 2**20 // 4, 2**18), "float32").block_until_ready().ndim
    """)
    project.run().expect(0, "gpudet: XLA_PYTHON_CLIENT_PREALLOCATE=false")
