"""Checks what a call is given."""
