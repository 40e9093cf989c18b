"""The plugin with PyTorch and JAX on a GPU."""
