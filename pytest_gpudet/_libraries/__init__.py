"""One adapter for each library, under the module whose import brings it to life."""

from pytest_gpudet._core.registry import Registry
from pytest_gpudet._libraries.cupy import CuPy
from pytest_gpudet._libraries.gpuops import GpuOps
from pytest_gpudet._libraries.jax import Jax
from pytest_gpudet._libraries.numpy import NumPy, NumPyTesting
from pytest_gpudet._libraries.numpy_random import NumPyRandom
from pytest_gpudet._libraries.stdlib import Random
from pytest_gpudet._libraries.torch import Torch

registry = Registry(
    {
        "random": Random,
        "numpy": NumPy,
        "numpy.random": NumPyRandom,
        "numpy.testing": NumPyTesting,
        "gpuops": GpuOps,
        "cupy": CuPy,
        "torch": Torch,
        "jax": Jax,
    }
)
