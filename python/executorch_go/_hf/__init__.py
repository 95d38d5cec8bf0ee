"""All that knows transformers and PEFT. Most of it needs the extra `export`."""
