"""What is the same for every library that uses CUDA: the driver, graph captures and stalls."""
