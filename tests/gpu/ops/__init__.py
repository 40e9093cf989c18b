"""The CUDA kernels of gpuops."""
