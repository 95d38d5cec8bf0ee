"""A real PEFT model whose backbone runs on a plan. docs/architecture.md explains it."""
