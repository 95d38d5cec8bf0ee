"""The steps that are no operator of the file's: products, fusions and tiles."""
