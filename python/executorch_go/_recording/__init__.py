"""Records a training step without computing it. It needs only torch; docs/internals/architecture.md explains it."""
