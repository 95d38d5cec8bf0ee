"""What the tests of packed weights share."""

import struct

import torch
from support import single_operator

import executorch_go as eg

PREFIX = "executorch_go.packed:"
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def product_files(folder, x, weight, *, transposed=True):
    """A program that multiplies by the key "w" or by its transpose, and the data for that."""
    if transposed:
        name, arguments, result = "aten::linear.out", [x, weight, None], x @ weight.t()
    else:
        name, arguments, result = "aten::mm.out", [x, weight], x @ weight
    (folder / "model.pte").write_bytes(single_operator(name, arguments, [result], external={"w": weight}))
    eg.save_ptd({"w": weight, "other": torch.arange(3), "blob": b"opaque"}, folder / "base.ptd")
    return folder / "model.pte", folder / "base.ptd"


def pack(program, *data, **options):
    output = program.with_name("packed.ptd")
    return eg.quantize(program, data, output=output, force=True, progress=False, **options).path


def stored_blobs(path):
    """Every key's bytes, as ExecuTorch's own reader finds them."""
    from executorch.exir._serialize._cord import Cord
    from executorch.extension.flat_tensor.serialize.serialize import FlatTensorSerializer

    payload = FlatTensorSerializer().deserialize(Cord(path.read_bytes()))
    return {key: bytes(payload.buffers[entry.buffer_index]) for key, entry in payload.named_data.items()}


def levels_and_scales(blob):
    """Follows docs/reference/formats.md, and none of the product's code."""
    magic, version, bits, code, rows, columns, group = struct.unpack_from("<4sIBB2xIII", blob)
    assert (magic, version) == (b"EGPK", 1)
    dtype, groups = {5: torch.float16, 6: torch.float32, 15: torch.bfloat16}[code], -(-columns // group)
    scales = torch.frombuffer(bytearray(blob), dtype=dtype, count=rows * groups, offset=64).view(rows, groups)
    start = 64 + scales.nbytes + -scales.nbytes % 64
    levels = torch.frombuffer(bytearray(blob), dtype=torch.int8, offset=start).view(rows, -1)
    if bits == 4:
        pairs = levels.view(rows, -1, 16).int() % 256
        nibbles = torch.cat([pairs % 16, pairs // 16], 2).flatten(1)
        assert not nibbles[:, columns:].any()
        levels = (nibbles - 16 * (nibbles >= 8))[:, :columns].to(torch.int8)
    return levels, scales


def by_torchao(weight, bits, group, algorithm="affine"):
    """The weight as ExecuTorch's recipe quantizes it. Zeros fill a last group, which torchao would refuse."""
    from torchao import quantization as ao

    group = min(group or weight.shape[1], weight.shape[1])
    layer = torch.nn.Linear(1, 1, bias=False)
    layer.weight = torch.nn.Parameter(torch.nn.functional.pad(weight, (0, -weight.shape[1] % group)))
    config = ao.Int8DynamicActivationIntxWeightConfig(
        weight_dtype=getattr(torch, f"int{bits}"),
        weight_granularity=ao.PerGroup(group),
        intx_choose_qparams_algorithm=algorithm,
    )
    ao.quantize_(layer, config)
    return layer.weight


def dequantized(weight, bits=4, group=32):
    return by_torchao(weight, bits, group).dequantize()[:, : weight.shape[1]]
