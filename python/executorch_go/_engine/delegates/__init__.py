"""Runs a program with delegates on ExecuTorch's own runtime."""
