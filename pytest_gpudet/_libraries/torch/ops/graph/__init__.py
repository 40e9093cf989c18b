"""Record PyTorch's ops as a graph, and compute each one in float64 beside the real run."""
