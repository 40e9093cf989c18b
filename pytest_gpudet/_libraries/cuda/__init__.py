"""Code that all CUDA libraries share: the driver, graph captures and stream delays."""
