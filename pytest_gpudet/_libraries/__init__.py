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
    "optax": "optax:Optax",
    "safetensors.numpy": "safetensors:Safetensors",
    "safetensors.torch": "safetensors:Safetensors",
    "safetensors.flax": "safetensors:Safetensors",
    "scipy.sparse": "scipy:Sparse",
    "cupyx.scipy.sparse": "scipy:CuPySparse",
    "pandas": "pandas:Pandas",
    "numba": "numba:Numba",
    "joblib": "joblib:Joblib",
}

registry = Registry({module: f"{__name__}.{adapter}" for module, adapter in _ADAPTERS.items()})
