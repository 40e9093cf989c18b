"""The values of a training run: its optimizer steps, its replicas and its data loaders."""
