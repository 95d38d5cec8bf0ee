"""A real PEFT model whose backbone runs on a plan. docs/internals/architecture.md explains it."""
