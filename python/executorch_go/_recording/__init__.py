"""Records a training step without computing it. It needs only torch; docs/exporter.md explains it."""
