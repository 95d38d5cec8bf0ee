"""Binds a plan's steps to functions, and loops over them."""
