"""Builds the transformers or PEFT model of a checkpoint, around its mapped weights."""
