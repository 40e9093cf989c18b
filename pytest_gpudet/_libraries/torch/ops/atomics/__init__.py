"""Run ops on the CPU in another order, wherever their CUDA kernels leave the order open."""
