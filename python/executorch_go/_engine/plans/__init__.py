"""Joins a method's plan to its weights, and runs it."""
