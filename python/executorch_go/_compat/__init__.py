"""ExecuTorch's own Python API, over our engine."""
