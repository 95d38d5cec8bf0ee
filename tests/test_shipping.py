"""`ship`, whose files are run on ExecuTorch's runtime and compared with PEFT."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import os
import shutil
from pathlib import Path

import checkpoints
import msgspec
import pytest
import tokenizers
import torch
from checkpoints import WORDS, peft_twin, randomize
from packing import by_torchao
from support import FORMATS, assert_same, run_isolated

import executorch_go as eg
from executorch_go._cli import main
from executorch_go._engine import executorch_runtime
from executorch_go._ship.folder import DeviceFolder

pytestmark = pytest.mark.filterwarnings("ignore:.*has a tokenizer.json", "ignore:.*base is quantized")
TEXT = torch.arange(16)[None] * 11 % WORDS


def digest():
    package = Path(eg.__file__).parent
    sources = [path.read_text() for folder in ("_ship", "_export") for path in sorted((package / folder).glob("*.py"))]
    versions = [importlib.metadata.version(name) for name in ("executorch", "torch", "torchao", "transformers", "peft")]
    return hashlib.sha256("".join([*sources, *versions]).encode()).hexdigest()[:12]


@pytest.fixture
def shipped(request, tmp_path, monkeypatch):
    """Trains nothing, but ships a random adapter. The program is kept, since an export takes most of a minute."""

    def ship(name, bits=32):
        monkeypatch.setitem(checkpoints.SIZES, "num_hidden_layers", 2 if name == "phi3" else 1)
        if bits == 4:
            # XNNPACK takes no smaller group.
            monkeypatch.setitem(checkpoints.SIZES, "hidden_size", 32)
            monkeypatch.setitem(checkpoints.SIZES, "intermediate_size", 64)
        run = checkpoints.export(name, tmp_path)
        if bits != 32:
            eg.quantize(run, bits=bits, progress=False)
        model = randomize(eg.load(run)).eval()
        model.save(tmp_path / "adapter.ptd")
        kept = request.config.cache.mkdir("exports") / f"shipped-{name}-{bits}-{digest()}"
        if kept.exists():
            shutil.copytree(kept, tmp_path / "device")
        result = eg.ship(run, tmp_path / "adapter.ptd", tmp_path / "device", force=True, progress=False)
        if not kept.exists():
            scratch = shutil.copytree(tmp_path / "device", kept.with_suffix(f".{os.getpid()}"))
            with contextlib.suppress(OSError):  # another worker was quicker
                scratch.rename(kept)
        return model, result

    return ship


def on_executorch(result, folder):
    """With none of our code at run time: a prompt, and then single tokens to the end of the cache."""
    assert main(["convert", str(result.base), str(result.adapter), str(folder / "merged.ptd"), "--force"]) == 0
    executorch_runtime.import_libraries(["llama", "quantized_decomposed"])
    module = executorch_runtime.find()._load_for_executorch(str(result.program), str(folder / "merged.ptd"))
    return torch.cat([module.forward([TEXT[:, at], at])[0] for at in torch.arange(16).split([7] + [1] * 9)], dim=1)


@torch.no_grad()
def by_peft(model, folder):
    return peft_twin(model, folder / "peft")(input_ids=TEXT).logits


@pytest.mark.parametrize("name", checkpoints.CONFIGS)
def test_each_architecture_follows_peft(name, shipped, tmp_path):
    model, result = shipped(name)
    assert_same(on_executorch(result, tmp_path), by_peft(model, tmp_path))
    assert result.relative_difference < 1e-4 and result.agreeing_tokens == result.tokens == 16
    operators = eg.inspect(result.program)["methods"][0]["operators"]
    assert ("llama::custom_sdpa.out" in operators) == (name != "gemma")
    assert main(["verify", *map(str, (result.program, result.base, result.adapter)), "--runtime", "executorch"]) == 0


@pytest.mark.parametrize("bits", [4, 8])
def test_the_device_gets_the_levels_that_were_trained_on(bits, shipped, tmp_path):
    model, result = shipped("llama", bits)
    with torch.no_grad():
        trained = model.as_peft()(input_ids=TEXT).logits
    # XNNPACK also rounds the activations to 8 bits.
    assert 0 < (on_executorch(result, tmp_path) - trained).norm() / trained.norm() < 0.05
    assert 0 < result.relative_difference < 0.05

    blobs = {bytes(value) for value in eg.load_ptd(result.base).values() if not isinstance(value, torch.Tensor)}
    weight = eg.load_ptd(tmp_path / "base")["model.layers.0.mlp.down_proj.weight"]
    torchaos = by_torchao(weight, bits, 32 if bits == 4 else 0)
    levels = torchaos.qdata.flatten()
    stored = levels if bits == 8 else (levels[1::2] + 8).byte() << 4 | (levels[::2] + 8).byte()
    scales = torchaos.scale if bits == 8 else torchaos.scale.bfloat16().view(torch.int16)
    assert {stored.numpy().tobytes(), scales.numpy().tobytes()} <= blobs


def test_another_adapter_needs_no_export(shipped, tmp_path, capsys):
    model, first = shipped("llama")
    expected_first, before = by_peft(model, tmp_path), first.program.stat().st_mtime_ns
    randomize(model).save_peft(tmp_path / "second")
    assert main(["ship", *(str(tmp_path / name) for name in ("run", "second", "device")), "-q"]) == 0
    assert capsys.readouterr().out.count("wrote") == 1 and first.program.stat().st_mtime_ns == before
    second = dataclasses.replace(first, adapter=tmp_path / "device/second.ptd")
    assert_same(on_executorch(second, tmp_path), by_peft(model, tmp_path))
    assert_same(on_executorch(first, tmp_path), expected_first)


def test_swapping_and_saving_adapters(shipped, tmp_path):
    model, result = shipped("llama")
    device, other = (eg.load(result.program, [result.base, result.adapter]) for _ in range(2))
    first = device(TEXT, torch.arange(16))

    expected = by_peft(randomize(model), tmp_path)
    device.load_adapter(tmp_path / "peft")
    assert_same(device(TEXT, torch.arange(16)), expected)
    assert torch.equal(other(TEXT, torch.arange(16)), first)
    for saver in (model, device):
        saver.save(result.adapter, target=result.program)
        assert_same(on_executorch(result, tmp_path), expected)
        assert eg.load_ptd(result.adapter)["__lora_alpha__"] == 16
    device.reset_state(parameters=True)
    assert torch.equal(device(TEXT, torch.arange(16)), first)
    with pytest.raises(eg.Error, match="would lose"):
        model.save(result.base, target=result.program)

    config = tmp_path / "peft/adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 4}))
    for each in (model, device):
        with pytest.warns(UserWarning, match="rescaled"):
            each.load_adapter(tmp_path / "peft")
    assert_same(device(TEXT, torch.arange(16)), by_peft(model, tmp_path))

    model._settings = msgspec.structs.replace(
        model._settings, lora=msgspec.structs.replace(model._settings.lora, lora_alpha=3)
    )
    with pytest.raises(eg.Error, match="lora_alpha of 16, and this model one of 3"):
        model.save(tmp_path / "wrong.ptd", target=result.program)


def test_executorchs_runner_takes_the_folder(shipped, tmp_path):
    model, result = shipped("llama")
    letters = {chr(ord("!") + number): number for number in range(94)} | {"Ġ": 94, "Ċ": 95}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(tmp_path / "base/tokenizer.json"))
    again = eg.ship(tmp_path / "run", tmp_path / "adapter.ptd", tmp_path / "device", prompt="hello", progress=False)
    assert again.tokens == 5 and not again.exported
    model.save_peft(tmp_path / "chatty")
    (tmp_path / "chatty/chat_template.jinja").write_text("{{ messages }}")
    with pytest.warns(UserWarning, match="has another 'chat_template.jinja'"):
        eg.ship(tmp_path / "run", tmp_path / "chatty", tmp_path / "device", progress=False)

    ids = torch.tensor([tokenizer.encode("hello").ids])
    told = peft_twin(model, tmp_path / "peft").generate(input_ids=ids, max_new_tokens=6, do_sample=False)[0, 5:]
    on_executorch(result, tmp_path)
    output = run_isolated(
        """
        from executorch.extension.llm.custom_ops import custom_ops
        from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
        pieces, config = [], GenerationConfig(max_new_tokens=6, temperature=0, echo=False, num_bos=0)
        TextLLMRunner(*sys.argv[1:]).generate("hello", config, pieces.append)
        print("\\nsaid:" + "".join(pieces), end="")
        """,
        result.program,
        tmp_path / "device/tokenizer.json",
        tmp_path / "merged.ptd",
    )
    assert output.rpartition("\nsaid:")[2] == tokenizer.decode(told.tolist())


@pytest.mark.parametrize(("name", "bits"), [("llama", 4), ("gemma", 32)])
def test_calls_that_would_crash_or_mislead_raise(name, bits, shipped):
    _, result = shipped(name, bits)
    device = eg.load(result.program, [result.base, result.adapter])
    for tokens, positions, message in [
        ([1, 2, 3], [0], "a position for each"),
        ([], [], "at least one token"),
        ([1, 2], [0, 9], "consecutive"),
        ([1], [-1], "length is 16"),
        ([1, 2], [15, 16], "length is 16"),
        *(([number], [0], "96 rows|embedding") for number in (96, -100, 10**7)),
    ]:
        with pytest.raises(eg.Error, match=message):
            device(torch.tensor([tokens], dtype=torch.long), torch.tensor(positions, dtype=torch.long))


def test_refusals_come_before_any_export(shipped, tmp_path):
    model, result = shipped("llama", 4)
    (tmp_path / "other").mkdir()
    randomize(model).save(tmp_path / "other/adapter.ptd")
    run, adapter, device = tmp_path / "run", tmp_path / "adapter.ptd", tmp_path / "device"
    before = {path: path.read_bytes() for path in device.iterdir()}
    eg.save_ptd({"stray": torch.ones(1)}, tmp_path / "stray.ptd")
    for arguments, options, message in [
        ((run, adapter, device), {"bits": 8}, "has 4 bits, so one of 8 would be another model"),
        ((run, adapter, device), {"bits": 5}, "bits must be 4, 8 or 32"),
        ((run, adapter, device), {"max_length": 12}, "pass --force"),
        ((run, tmp_path / "stray.ptd", device), {}, "does not fit"),
        ((run, shutil.copy(adapter, tmp_path / "base.ptd"), device), {}, "which is the base's"),
        ((run, tmp_path / "other/adapter.ptd", device), {}, "holds other weights"),
        ((run, adapter, tmp_path / "new"), {"max_length": 1}, "at least 2"),
        ((run, adapter, run), {}, "is the folder of an export"),
        ((result.program, adapter, device), {}, "is not the folder of an export"),
    ]:
        with pytest.raises(eg.Error, match=message):
            eg.ship(*arguments, **options, progress=False)
    eg.quantize(run, algorithm="hqq_scale_only", force=True, progress=False)
    with pytest.raises(eg.Error, match="pass --force"):
        eg.ship(run, adapter, device, progress=False)
    assert {path: path.read_bytes() for path in device.iterdir()} == before and not (tmp_path / "new").exists()


def test_lora_on_an_embedding_is_refused(tmp_path):
    run = checkpoints.export("gpt2", tmp_path, target_modules=["wpe"], dropout=0)
    with pytest.raises(eg.Error, match=r"only LoRA on linear layers.*lora_embedding_A"):
        eg.ship(run, run / "adapter.ptd", tmp_path / "device", progress=False)


def test_bits_that_were_not_trained_on_warn(tmp_path):
    """This one always exports. Its rows are too short for XNNPACK's 4 bits, so its products get expanded weights."""
    run = checkpoints.export("gemma", tmp_path)
    (tmp_path / "device").mkdir()
    for stale in ("model.pte", "tokenizer.json"):
        (tmp_path / "device" / stale).write_text("of another model")
    with pytest.warns(UserWarning, match="other weights than the adapter was trained on"):
        result = eg.ship(
            run, run / "adapter.ptd", tmp_path / "device", bits=4, max_length=8, force=True, progress=False
        )
    assert result.exported and result.tokens == 8 and 0 < result.relative_difference < 0.5
    assert sorted(path.name for path in (tmp_path / "device").iterdir()) == ["adapter.ptd", "base.ptd", "model.pte"]
    assert "packed_base" not in eg.inspect(run)["export"]


def test_the_stored_folder_still_opens(tmp_path):
    """tests/data/formats/shipped_1 is never made again."""
    folder = FORMATS / "shipped_1"
    device = DeviceFolder(folder, folder / "adapter.ptd")
    assert (device.design().bits, device.design().length) == (32, 16)
    model = eg.load(device.program, [device.base, device.adapter])
    logits = model(TEXT, torch.arange(16))
    weights = eg.load_ptd(device.adapter)
    doubled = {key: value * 2 if "lora_B" in key else value for key, value in weights.items()}
    eg.save_ptd(doubled | {"__lora_alpha__": torch.tensor(8.0)}, tmp_path / "half_the_alpha.ptd")
    with pytest.warns(UserWarning, match="rescaled"):
        model.load_adapter(tmp_path / "half_the_alpha.ptd")
    assert_same(model(TEXT, torch.arange(16)), logits)
