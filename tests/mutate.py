"""Loads and runs damaged copies of stored files. Anything but a result or our exception ends the process.

usage: mutate.py SEED COUNT [CASE...]    COUNT changed bytes and truncations for each file
"""

import copy
import random
import re
import struct
import sys
import tempfile
from pathlib import Path

import torch
from support import FORMATS, PROGRAMS, files, inputs

import executorch_go as eg

ADAPTER_FILES = ["adapter_config.json", "adapter_model.safetensors"]


def metadata_size(data):
    if data[4:9] == b"\0\0\0\0{":
        return 8 + struct.unpack_from("<Q", data)[0]
    if data[8:12] == b"eh00":
        return struct.unpack_from("<Q", data, 16)[0]
    return sum(struct.unpack_from("<QQ", data, 16)) if data[8:12] == b"FH01" else len(data)


def damaged(data, chance, count):
    for _ in range(count):
        if chance.random() < 0.03:
            size = chance.randrange(len(data))
            yield f"cut at {size}", data[:size]
            continue
        at = chance.randrange(metadata_size(data))
        packed_headers = [found.start() for found in re.finditer(b"EGPK", data)]
        if packed_headers and chance.random() < 0.5:
            at = chance.choice(packed_headers) + chance.randrange(24)
        value = chance.choice(
            [data[at] ^ (1 << chance.randrange(8)), (data[at] + 1) % 256, 0, 0x7F, 0xFF, chance.randrange(256)]
        )
        yield f"byte {at} = {value}", data[:at] + bytes([value]) + data[at + 1 :]


def run_program(buffers, method, given, chance):
    level = chance.choice(list(eg.Verification))
    module = eg._load_for_executorch_from_buffer(buffers[0], buffers[1:], program_verification=level)
    repr(module.method_meta(method))
    for output in module.run_method(method, given):
        if isinstance(output, torch.Tensor):
            output.clone()


def run_model(buffers, method, given, chance):
    model = eg.load(buffers[0], buffers[1:])
    repr(model)
    outputs = model.run_method(method, given)
    for output in outputs if isinstance(outputs, tuple) else [outputs]:
        if isinstance(output, torch.Tensor) and output.requires_grad:
            output.backward(torch.ones_like(output), retain_graph=True)
    model.load_state_dict(copy.deepcopy(model).state_dict())
    with torch.no_grad():
        model.run_method(method, given)
    model.reset_state(parameters=True)
    with tempfile.TemporaryDirectory() as folder:
        if any("lora_" in name for name in model.state_dict()):
            model.save_peft(folder, 16)
            model.load_adapter(folder)


def run_either(buffers, method, given, chance):
    chance.choice([run_program, run_model])(buffers, method, given, chance)


def run_adapter(buffers, model, _, __):
    with tempfile.TemporaryDirectory() as folder:
        for name, data in zip(ADAPTER_FILES, buffers, strict=True):
            Path(folder, name).write_bytes(data)
        model.load_adapter(folder)


def run_bundle(buffers, *_):
    eg._load_bundled_program_from_buffer(
        buffers[0], data_map_buffer=buffers[1]
    ).verify_result_with_bundled_expected_output("forward", 0)


def mutate(name, paths, run, method, given, chance, count):
    buffers, outcomes = [path.read_bytes() for path in paths], [0, 0]
    for index, path in enumerate(paths):
        for change, data in damaged(buffers[index], chance, count):
            print(name, path.name, change, flush=True)
            try:
                run([*buffers[:index], data, *buffers[index + 1 :]], method, given, chance)
                outcomes[0] += 1
            except eg.Error as failure:
                assert "internal error" not in str(failure), failure
                outcomes[1] += 1
    return outcomes


def main(seed, count, *names):
    chance, outcomes = random.Random(int(seed)), []
    # A delegate's blob goes to ExecuTorch, for which we cannot vouch.
    for name in names or sorted({folder.name for folder in PROGRAMS.iterdir()} - {"delegated_xnnpack"}):
        folder = PROGRAMS / name
        call = torch.load(folder / "calls.pt")[0]
        paths = [folder / "model.pte", *sorted(folder.glob("*.ptd"))]
        outcomes.append(mutate(name, paths, run_either, call["method"], call["inputs"], chance, int(count)))
    program, (adapter, _) = files("phi3_lora_split")
    paths, given = [program, FORMATS / "packed_1.ptd", adapter], inputs("phi3_lora_split")
    outcomes.append(mutate("packed", paths, run_either, "forward", given, chance, int(count)))
    paths = [FORMATS / "bundle_0.6.bpte", FORMATS / "external_0.6.ptd"]
    outcomes.append(mutate("bundle", paths, run_bundle, None, None, chance, int(count)))
    paths = [FORMATS / "ours_1_peft" / name for name in ADAPTER_FILES]
    outcomes.append(mutate("adapter", paths, run_adapter, eg.load(*files("phi3_lora_split")), None, chance, int(count)))
    print("results and refusals:", *map(sum, zip(*outcomes, strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
