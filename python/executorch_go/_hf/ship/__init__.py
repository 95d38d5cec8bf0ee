"""`ship`: from an export and an adapter to the files that a device runs."""
