"""One dispatch mode, which passes each of PyTorch's ops through an ordered list of stages."""
