"""Finds a PyTorch kernel for each operator that a file names, and has those that PyTorch lacks."""
