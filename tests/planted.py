"""The tiny phi-3, with one fault planted in a copy of its files."""

import struct

import torch
from support import files, inputs

import executorch_go as eg

CASE = "phi3_lora_split"
LAYERS = "model.base_model.model.model.layers"
SCALED = f"{LAYERS}.1.self_attn.qkv_proj.lora_A.default.weight"
SWAPPED = tuple(f"{LAYERS}.{layer}.mlp.down_proj.weight" for layer in (0, 1))
# What a report of each fault must say.
NAMES = {
    "scaled weight": rf"'{SCALED}' was scaled by (about )?1\.05",
    "swapped keys": rf"'{LAYERS}.[01].mlp.down_proj.weight' and '{LAYERS}.[01].mlp.down_proj.weight' were swapped",
    "alpha": r"LoRA's scale \(alpha / rank\) went from 2 to 4 in \d+ places",
    "epsilon": r"a norm's epsilon went from 1e-05 to 0\.001 in \d+ places",
    "inputs": r"The inputs changed: 'input.0' changed",
}


def plant(fault, folder):
    """Gives the program, its data and its inputs. A fault of None leaves them as they are stored."""
    program, (adapter, base) = files(CASE, into=folder)
    given = inputs(CASE)
    match fault:
        case "scaled weight":
            tensors = eg.load_ptd(adapter)
            eg.save_ptd(tensors | {SCALED: tensors[SCALED] * 1.05}, adapter)
        case "swapped keys":
            tensors, (first, second) = eg.load_ptd(base), SWAPPED
            eg.save_ptd(tensors | {first: tensors[second], second: tensors[first]}, base)
        case "alpha":
            replace_number(program, 2.0, 4.0)
        case "epsilon":
            replace_number(program, 1e-5, 1e-3)
        case "inputs":
            given = [torch.flip(given[0], [1]), given[1]]
    return program, [adapter, base], given


def replace_number(program, old, new):
    """Gives the file that the exporter would, in far less time. Each constant starts at a multiple of 16."""
    contents = program.read_bytes()
    (segments,) = struct.unpack_from("<Q", contents, 24)
    blocks = [contents[start : start + 16] for start in range(segments, len(contents), 16)]
    stored, wanted = (struct.pack("<f", number) for number in (old, new))
    blocks = [wanted + block[4:] if block.rstrip(b"\0") == stored else block for block in blocks]
    program.write_bytes(contents[:segments] + b"".join(blocks))
    assert program.read_bytes() != contents
