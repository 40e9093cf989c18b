"""JAX, in a process of its own: once it is loaded, every fork draws a warning."""

import importlib.util

import pytest


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_arrays_and_keys_are_values_and_the_import_moves_no_stream(project):
    project.write("""
        import numpy as np, pytest
        from pytest_gpudet import assert_same_bits
        @pytest.mark.deterministic
        def test_it(gpudet):
            import jax, jax.numpy as jnp
            assert np.random.rand() == np.random.RandomState(gpudet.seed).rand()
            assert_same_bits(jnp.ones(2), np.ones(2, "float32"))
            with pytest.raises(AssertionError, match="at most 128 ULP"):
                assert_same_bits(jnp.ones(2, "bfloat16"), jnp.full(2, 2, "bfloat16"))
            key = jax.random.key(gpudet.seed)
            return key, jax.random.normal(key, (2,), "bfloat16")
    """)
    values = project.run().expect(0).test["values"]
    assert [each["dtype"] for each in values] == ["uint32", "bfloat16"]
