"""Write the model of `make demo` and its export: a tiny phi-3 with random weights, whose tokens are ASCII codes."""

import argparse
import json
from pathlib import Path

import torch
from transformers import Phi3Config, Phi3ForCausalLM

import executorch_go

# With the usual 0.02, a frozen head this narrow cannot make any token likely, whatever LoRA learns.
WEIGHT_DEVIATION = 0.3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    folder = parser.parse_args().out

    torch.manual_seed(0)
    config = Phi3Config(
        vocab_size=128,
        hidden_size=32,
        intermediate_size=64,
        num_attention_heads=4,
        num_hidden_layers=2,
        pad_token_id=0,
        eos_token_id=1,
        initializer_range=WEIGHT_DEVIATION,
    )
    Phi3ForCausalLM(config).save_pretrained(folder / "checkpoint")
    record_path = (
        executorch_go.export(folder / "checkpoint", folder / "run", max_length=64, max_batch=8) / "export.json"
    )

    # In any clone, the record's relative path finds the checkpoint. This one only names it.
    record = json.loads(record_path.read_text())
    record["base"]["path"] = "examples/tiny_phi3/checkpoint"
    record_path.write_text(json.dumps(record, indent=2) + "\n")


if __name__ == "__main__":
    main()
