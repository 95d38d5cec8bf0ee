"""Says how two files, programs or exports differ."""
