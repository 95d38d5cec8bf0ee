"""Runs programs for tests, and says why their results differ."""
