"""Keeps a call within the memory limit."""
