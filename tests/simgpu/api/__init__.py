"""The CUDA libraries that CuPy calls."""
