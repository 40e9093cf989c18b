"""One adapter for each library, listed under the module whose import activates it.

They are listed by name and imported lazily, so a suite pays only for the libraries that it uses.
"""

from pytest_gpudet._libraries.loading import Registry

_ADAPTERS = {
    "random": "stdlib:Random",
    "numpy": "numpy:NumPy",
    "numpy.random": "numpy.random:NumPyRandom",
    "numpy.testing": "numpy:NumPyTesting",
    "gpuops": "gpuops:GpuOps",
    "cupy": "cupy:CuPy",
    "torch": "torch:Torch",
    "jax": "jax:Jax",
    "optax": "ecosystem.optax:Optax",
    "safetensors.numpy": "ecosystem.safetensors:Safetensors",
    "safetensors.torch": "ecosystem.safetensors:Safetensors",
    "safetensors.flax": "ecosystem.safetensors:Safetensors",
    "scipy.sparse": "ecosystem.scipy:Sparse",
    "cupyx.scipy.sparse": "ecosystem.scipy:CuPySparse",
    "pandas": "ecosystem.pandas:Pandas",
    "numba": "ecosystem.numba:Numba",
    "joblib": "ecosystem.joblib:Joblib",
}

registry = Registry({module: f"{__name__}.{adapter}" for module, adapter in _ADAPTERS.items()})
