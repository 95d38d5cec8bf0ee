"""The commands `train`, `chat` and `merge`, over `from_pretrained` and transformers' `Trainer`."""
