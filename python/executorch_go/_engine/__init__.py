"""Binds the plans that Go makes to PyTorch's kernels, and runs them."""
