"""Exports a Hugging Face checkpoint for training. Most of it needs the extra `export`."""
