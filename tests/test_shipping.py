"""`ship`, whose files are run on ExecuTorch's runtime and compared with PEFT."""

import contextlib
import dataclasses
import hashlib
import importlib.metadata
import json
import os
import shutil
import types
from pathlib import Path

import checkpoints
import msgspec
import pytest
import torch
import transformers as hf
from checkpoints import WORDS, peft_twin, randomize
from packing import by_torchao
from shipped_tokenizers import llama_tokenizer
from support import FORMATS, assert_same, contents, edit_json, run_isolated

import executorch_go as eg
from executorch_go._cli import main
from executorch_go._engine.delegates import executorch_runtime
from executorch_go._hf.ship import design
from executorch_go._hf.ship.check import Check
from executorch_go._hf.ship.folder import DeviceFolder
from executorch_go._model.provenance import Provenance

pytestmark = [
    pytest.mark.usefixtures("exporter"),
    pytest.mark.filterwarnings("ignore:.*has a tokenizer.json", "ignore:.*base is quantized"),
]
TEXT = torch.arange(16)[None] * 11 % WORDS
# Each needs code of its own in the decoder. Their exports for training are like the others.
SPECIAL = {
    "neo": lambda: hf.GPTNeoConfig(
        hidden_size=16,
        num_heads=2,
        num_layers=1,
        attention_types=[[["local"], 1]],
        window_size=4,
        max_position_embeddings=24,
        **checkpoints.TOKENS,
    ),
    "lfm2": lambda: hf.Lfm2Config(
        layer_types=["conv", "full_attention"],
        block_auto_adjust_ff_dim=False,
        **(checkpoints.SIZES | {"num_hidden_layers": 2}),
    ),
}


def digest():
    package = Path(eg.__file__).parent
    sources = [path.read_text() for part in ("models", "ship") for path in sorted(package.glob(f"_hf/{part}/*.py"))]
    versions = [importlib.metadata.version(name) for name in ("executorch", "torch", "torchao", "transformers", "peft")]
    return hashlib.sha256("".join([*sources, *versions]).encode()).hexdigest()[:12]


@pytest.fixture
def shipped(request, tmp_path, monkeypatch):
    """Trains nothing, but ships a random adapter. The program is kept, since an export takes most of a minute."""

    for name, config in SPECIAL.items():
        monkeypatch.setitem(checkpoints.CONFIGS, name, config)
        monkeypatch.setitem(checkpoints.OPTIONS, name, {"target_modules": ["out_proj"]})

    def ship(name, bits=32, length=16, tokenizer=None):
        monkeypatch.setitem(checkpoints.SIZES, "num_hidden_layers", 2 if name == "phi3" else 1)
        if (name, bits) == ("llama", 4):
            # XNNPACK takes no smaller group.
            monkeypatch.setitem(checkpoints.SIZES, "hidden_size", 32)
            monkeypatch.setitem(checkpoints.SIZES, "intermediate_size", 64)
        run = checkpoints.export(name, tmp_path)
        if tokenizer:
            tokenizer.save_pretrained(tmp_path / "base")
        if bits != 32:
            eg.quantize(run, bits=bits, progress=False)
        model = randomize(eg.load(run)).eval()
        model.save(tmp_path / "adapter.ptd")
        kept = request.config.cache.mkdir("exports") / f"shipped-{name}-{bits}-{length}-{digest()}"
        if kept.exists():
            shutil.copytree(kept, tmp_path / "device")
        result = eg.ship(
            run, tmp_path / "adapter.ptd", tmp_path / "device", max_length=length, force=True, progress=False
        )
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


@pytest.mark.parametrize("name", [*checkpoints.CONFIGS, *SPECIAL])
def test_each_architecture_follows_peft(name, shipped, tmp_path):
    model, result = shipped(name)
    assert_same(on_executorch(result, tmp_path), by_peft(model, tmp_path))
    assert result.relative_difference < 1e-4 and result.agreeing_tokens == result.tokens == 16
    operators = eg.inspect(result.program)["methods"][0]["operators"]
    assert ("llama::custom_sdpa.out" in operators) == (name not in ("gemma", "neo"))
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


def test_rows_too_short_for_xnnpacks_four_bits_are_expanded(shipped, tmp_path):
    model, result = shipped("qwen", 4)
    with torch.no_grad():
        trained = model.as_peft()(input_ids=TEXT).logits
    # Only the lookup keeps its levels, and does not round their products to the checkpoint's bfloat16.
    assert (on_executorch(result, tmp_path) - trained).norm() / trained.norm() < 0.004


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

    edit_json(tmp_path / "peft/adapter_config.json", lora_alpha=4)
    for each in (model, device):
        with pytest.warns(UserWarning, match="rescaled"):
            each.load_adapter(tmp_path / "peft")
    assert_same(device(TEXT, torch.arange(16)), by_peft(model, tmp_path))

    eg.quantize(tmp_path / "run", progress=False)
    packed = eg.load(tmp_path / "run")
    packed.save(tmp_path / "packed.ptd")
    for mix in (
        lambda: device.load_adapter(tmp_path / "packed.ptd"),
        lambda: packed.save(tmp_path / "wrong.ptd", target=result.program),
    ):
        with pytest.raises(eg.Error, match="trained on a base that is quantized"):
            mix()
    with pytest.raises(eg.Error, match=r"trained on a base that is not quantized.*--other-base"):
        eg.ship(tmp_path / "run", tmp_path / "adapter.ptd", tmp_path / "other", progress=False)

    model._provenance = Provenance(model._provenance.base, 3.0)
    with pytest.raises(eg.Error, match="lora_alpha of 16, and this model one of 3"):
        model.save(tmp_path / "wrong.ptd", target=result.program)


def test_executorchs_runner_takes_the_folder(shipped, tmp_path):
    """Only the tokenizer knows its end token, and the cache is longer than what a call returns logits for."""
    # The random model says this one often.
    tokenizer = llama_tokenizer(eos_token=",")
    model, result = shipped("llama", length=160, tokenizer=tokenizer)
    assert main(["ship", *(str(tmp_path / name) for name in ("run", "adapter.ptd", "device")), "--single-file"]) == 0
    twin = peft_twin(model, tmp_path / "peft")

    def answer(prompt):
        ids = torch.tensor([tokenizer.encode(prompt)])
        told = twin.generate(input_ids=ids, max_length=160, eos_token_id=[2, tokenizer.eos_token_id], do_sample=False)
        return told[0, ids.shape[1] :].tolist()

    long = "a cab,be " * 25
    assert 128 < len(tokenizer.encode(long)) == 160 - len(answer(long))
    numbers = [f"{number:03}" for number in range(1000)]
    starts = twin.generate(input_ids=torch.tensor(tokenizer(numbers).input_ids), max_new_tokens=6, do_sample=False)
    first, later = starts[:, -6], starts[:, -5:]
    # The runner does not stop at the first token of an answer, whatever that is.
    ends_early = (later == tokenizer.eos_token_id).any(1) & (first != tokenizer.eos_token_id)
    short = numbers[ends_early.nonzero()[0]]
    assert main(["convert", str(result.base), str(result.adapter), str(tmp_path / "merged.ptd")]) == 0
    run_isolated(
        """
        import json, pathlib
        from executorch.extension.llm.custom_ops import custom_ops
        from executorch.extension.llm.runner import GenerationConfig, TextLLMRunner
        folder, *prompts = sys.argv[1:]
        tokenizer, said = f"{folder}/device/tokenizer.json", []
        for runner in (
            TextLLMRunner(f"{folder}/device/model.pte", tokenizer, f"{folder}/merged.ptd"),
            TextLLMRunner(f"{folder}/device/adapter.single.pte", tokenizer),
        ):
            for prompt in prompts:
                said.append([])
                runner.reset()
                runner.generate(prompt, GenerationConfig(temperature=0, echo=False, num_bos=1), said[-1].append)
        pathlib.Path(folder, "said.json").write_text(json.dumps(said))
        """,
        *(tmp_path, long, short),
    )
    pieces = [
        [word.replace("▁", " ") for word in tokenizer.convert_ids_to_tokens(answer(each))] for each in (long, short)
    ]
    assert json.loads((tmp_path / "said.json").read_text()) == pieces * 2


def test_a_single_file_follows_its_adapter(shipped, tmp_path):
    model, _ = shipped("llama", 4)
    paths = [tmp_path / name for name in ("run", "adapter.ptd", "device")]
    eg.ship(*paths, single_file=True, progress=False)
    randomize(model).save(tmp_path / "adapter.ptd")
    result = eg.ship(*paths, force=True, progress=False)
    alone, apart = eg.load(result.single_file), eg.load(result.program, [result.base, result.adapter])
    assert_same(alone(TEXT, torch.arange(16)), apart(TEXT, torch.arange(16)))


def test_a_folder_has_one_tokenizer(shipped, tmp_path):
    model, _ = shipped("llama")
    run, device = tmp_path / "run", tmp_path / "device"
    llama_tokenizer().save_pretrained(tmp_path / "base")
    model.save_peft(tmp_path / "second")
    llama_tokenizer().save_pretrained(tmp_path / "second")
    again = eg.ship(run, tmp_path / "adapter.ptd", device, prompt="a cab", progress=False)
    assert again.tokens == len(llama_tokenizer().encode("a cab")) and not again.exported
    eg.ship(run, tmp_path / "second", device, progress=False)

    before = contents(device)
    model.save_peft(tmp_path / "chatty")
    (tmp_path / "chatty/chat_template.jinja").write_text("{{ messages[0].content }}")
    llama_tokenizer(pad_token="<pad>").save_pretrained(tmp_path / "larger")
    for folder, options, message in [
        (device, {}, "differs .* in its chat template"),
        (device, {"force": True}, "'adapter.ptd', 'second.ptd' for the tokenizer that would be replaced"),
        (tmp_path / "new", {"tokenizer": tmp_path / "larger"}, "'<pad>' with id 96, but .* has 96"),
        (tmp_path / "new", {"tokenizer": run}, "no folder with a tokenizer.json"),
        (tmp_path / "second", {}, "tokenizer for training"),
    ]:
        with pytest.raises(eg.Error, match=message):
            eg.ship(run, tmp_path / "chatty", folder, **options, progress=False)
    assert contents(device) == before and not (tmp_path / "new").exists()

    for name in ("adapter.ptd", "second.ptd"):
        (device / name).unlink()
    eg.ship(run, tmp_path / "chatty", device, force=True, progress=False)
    eg.ship(run, tmp_path / "adapter.ptd", device, progress=False)
    assert (device / "chat_template.jinja").read_text() == "{{ messages[0].content }}"

    before = contents(device)
    assert main(["ship", str(run), str(tmp_path / "second"), str(device), "--no-tokenizer", "--quiet"]) == 0
    assert contents(device).items() > before.items()


def test_a_tokenizer_that_ship_did_not_write_is_kept(tmp_path):
    run, folder = checkpoints.export("llama", tmp_path), tmp_path / "out"
    llama_tokenizer().save_pretrained(folder)
    eg.load(run).save(tmp_path / "adapter.ptd")
    before = contents(folder)
    with pytest.raises(eg.Error, match=r"would rewrite or remove 'tokenizer\.json'.*--force"):
        eg.ship(run, tmp_path / "adapter.ptd", folder, progress=False)
    assert contents(folder) == before


def test_a_convolution_forgets_what_a_call_goes_back_over(shipped, tmp_path):
    model, result = shipped("lfm2")
    device, expected = eg.load(result.program, [result.base, result.adapter]), by_peft(model, tmp_path)
    for start in (0, 1, 9):
        device(torch.cat([TEXT[:, :start], TEXT[:, start:].flip(1)], dim=1), torch.arange(16))
        assert_same(device(TEXT[:, start:], torch.arange(start, 16)), expected[:, start:])


def test_the_check_goes_past_the_window(shipped):
    model, result = shipped("gemma")
    base = model._settings.base
    wider = json.dumps(json.loads(base.config) | {"sliding_window": 15})
    model._settings = msgspec.structs.replace(model._settings, base=msgspec.structs.replace(base, config=wider))
    wanted, files = design.Design("", bits=32, length=16), (result.program, [result.base, result.adapter])
    assert Check(model, wanted, [5, 6, 7], fills_cache=False).run(*files).relative_difference < 1e-4
    with pytest.raises(eg.Error, match="differ from the trained model's"):
        Check(model, wanted, [5, 6, 7], fills_cache=True).run(*files)


@pytest.mark.parametrize(
    ("bits", "factor", "message"),
    [(32, 1.02, "0.001 is the limit"), (4, 0, "0.25 is the limit"), (8, None, "not finite")],
)
def test_files_that_compute_something_else_are_not_published(bits, factor, message, shipped, tmp_path):
    model, result = shipped("llama", bits)
    base = eg.load_ptd(result.base)
    norm = next(
        key for key, value in base.items() if isinstance(value, torch.Tensor) and value.dim() == 1 and "norm" in key
    )
    eg.save_ptd(base | {norm: base[norm] * (torch.nan if factor is None else factor)}, result.base)
    before = contents(tmp_path / "device")
    model.save(tmp_path / "second.ptd")
    with pytest.raises(eg.Error, match=message):
        eg.ship(tmp_path / "run", tmp_path / "second.ptd", tmp_path / "device", progress=False)
    assert contents(tmp_path / "device") == before


def test_an_outdated_program_is_made_again_and_stays_if_that_fails(shipped, tmp_path, monkeypatch):
    shipped("llama")
    before = contents(tmp_path / "device")
    monkeypatch.setattr(design, "_REVISION", design._REVISION + 1)
    no_base = types.SimpleNamespace(write_to_file=lambda file: file.write(b"no base"))
    monkeypatch.setattr("executorch_go._hf.ship.lowering.lowered", lambda *_: (b"no program", no_base))
    with pytest.raises(eg.Error, match=r"device.model\.pte"):
        eg.ship(tmp_path / "run", tmp_path / "adapter.ptd", tmp_path / "device", progress=False)
    assert contents(tmp_path / "device") == before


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
    before = contents(device)
    next(model.parameters()).detach().fill_(torch.nan)
    model.save(tmp_path / "diverged.ptd")
    eg.save_ptd({"stray": torch.ones(1)}, tmp_path / "stray.ptd")
    for arguments, options, message in [
        ((run, adapter, device), {"bits": 8}, "has 4 bits, so one of 8 would be another model"),
        ((run, adapter, device), {"bits": 5}, "bits must be 4, 8 or 32"),
        ((run, adapter, device), {"max_length": 12}, "pass --force"),
        ((run, tmp_path / "stray.ptd", device), {}, "does not fit"),
        ((run, shutil.copy(adapter, tmp_path / "base.ptd"), device), {}, "which is the base's"),
        ((run, tmp_path / "other/adapter.ptd", device), {}, "holds other weights"),
        ((run, adapter, tmp_path / "new"), {"max_length": 1}, "at least 2"),
        ((run, tmp_path / "diverged.ptd", tmp_path / "new"), {}, "not finite; if training diverged"),
        ((run, adapter, run), {}, "is the folder of an export"),
        ((result.program, adapter, device), {}, "is not the folder of an export"),
    ]:
        with pytest.raises(eg.Error, match=message):
            eg.ship(*arguments, **options, progress=False)
    eg.load(run, tmp_path / "base").save(tmp_path / "plain.ptd")
    assert eg.ship(
        run, tmp_path / "plain.ptd", shutil.copytree(device, tmp_path / "copy"), other_base=True
    ).adapter.exists()
    eg.quantize(run, algorithm="hqq_scale_only", force=True, progress=False)
    eg.load(run).save(tmp_path / "retrained.ptd")
    with pytest.raises(eg.Error, match="pass --force"):
        eg.ship(run, tmp_path / "retrained.ptd", device, progress=False)
    with pytest.raises(eg.Error, match=r"'adapter\.ptd' for the model that would be replaced"):
        eg.ship(run, tmp_path / "retrained.ptd", device, force=True, progress=False)
    assert contents(device) == before and not (tmp_path / "new").exists()


def test_lora_on_an_embedding_is_refused(tmp_path):
    run = checkpoints.export("gpt2", tmp_path, target_modules=["wpe"], dropout=0)
    with pytest.raises(eg.Error, match=r"only LoRA on linear layers.*lora_embedding_A"):
        eg.ship(run, run / "adapter.ptd", tmp_path / "device", progress=False)


def test_bits_that_were_not_trained_on_must_be_close_enough(tmp_path):
    """This one always exports."""
    run = checkpoints.export("gemma", tmp_path)
    paths = run, run / "adapter.ptd", tmp_path / "device"
    (tmp_path / "device").mkdir()
    for stale in ("model.pte", "tokenizer.json"):
        (tmp_path / "device" / stale).write_text("of another model")
    with pytest.raises(eg.Error, match="not quantized, and with 4 bits the logits differ"):
        eg.ship(*paths, bits=4, force=True, progress=False)
    with pytest.warns(UserWarning, match="does not start without one"):
        result = eg.ship(*paths, bits=8, max_length=8, force=True, progress=False)
    assert result.exported and result.tokens == 8 and 0 < result.relative_difference < 0.05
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


@pytest.mark.parametrize(("max_length", "expected"), [(None, 2048), (4096, 4096)])
def test_the_cache_is_as_long_as_the_export_only_if_that_was_chosen(max_length, expected, tmp_path):
    edit_json(checkpoints.write("llama", tmp_path / "base") / "config.json", max_position_embeddings=131_072)
    model = eg.load(eg.export(tmp_path / "base", tmp_path / "run", max_length=max_length, progress=False))
    assert design.choose(model, None, bits=None, max_length=None).length == expected
