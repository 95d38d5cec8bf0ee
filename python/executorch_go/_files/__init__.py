"""Loaders, data maps, stores and programs. Importing these does not import torch."""
