"""The border with Go: its runtime, the messages that cross, and one typed function for each of its calls."""
