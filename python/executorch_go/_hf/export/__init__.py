"""Exports a Hugging Face checkpoint for training."""
