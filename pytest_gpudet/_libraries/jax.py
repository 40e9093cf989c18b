"""JAX's arrays. Its keys are explicit, so there is nothing to seed."""

from typing import Any

from pytest_gpudet._libraries.adapter import Library, Parts, Raw
from pytest_gpudet._libraries.numpy import unpack_array


class Jax(Library):
    def unpack(self, value: Any) -> Raw | Parts | None:
        import numpy as np

        jax = self.module
        if not isinstance(value, jax.Array) or isinstance(value, jax.core.Tracer):
            return None
        if jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            return Parts([(".key_data", jax.random.key_data(value))])
        from_gpu = any(device.platform != "cpu" for device in value.devices())
        return unpack_array(np.asarray(value), borrowed=True, from_gpu=from_gpu)

    def settings(self) -> dict[str, str]:
        names = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl")
        return {name: str(getattr(self.module.config, name, None)) for name in names}
