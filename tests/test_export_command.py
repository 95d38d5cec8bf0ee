"""How `export` behaves: its messages, its folder, and finding the base again."""

import functools
import json
import logging
import os
import shutil
import subprocess
import sys
from pathlib import Path

import checkpoints
import huggingface_hub
import pytest
import tiny_models
import torch
import transformers as hf
from checkpoints import BOUNDS, SIZES, TOKENS, batch
from safetensors.torch import load_file, save_file
from support import FORMATS, contents, edit_json, linux_only, run_isolated

import executorch_go as eg
from executorch_go._cli import main
from executorch_go._hf import screen
from executorch_go._hf.export import pipeline
from executorch_go._hf.models.adapted import adapt
from executorch_go._hf.models.checkpoint import Checkpoint
from executorch_go._hf.options import Options


@pytest.fixture
def base(tmp_path):
    return checkpoints.write("llama", tmp_path / "base")


@pytest.fixture
def traces(monkeypatch):
    """Stops an export where it would trace."""

    def stop(*_, **__):
        raise RuntimeError("it traces")

    return lambda: monkeypatch.setattr(pipeline, "joint_program", stop)


def loss_of(model):
    torch.manual_seed(0)
    return model(**batch([6, 4])).loss.item()


@pytest.mark.slow
def test_the_command_shows_only_its_progress(base, tmp_path):
    options = "--rank 2 --alpha 3 --target-modules q_proj,v_proj up_proj --dtype bfloat16 --max-length 9 --max-batch 2"
    command = [sys.executable, "-m", "executorch_go", "export", base, tmp_path / "a/b", *options.split()]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    said = {line.split(":", 1)[1][3:].strip() for line in done.stderr.splitlines() if line.strip()}
    assert said - {""} == {*screen.EXPORT_STAGES, "done"}
    assert len(done.stderr.splitlines()) < 4 * len(screen.EXPORT_STAGES)
    assert done.stdout.startswith("ok: ") and done.stdout.count("\n") == 1

    report = eg.inspect(tmp_path / "a/b")
    assert report["export"]["target_modules"] == ["q_proj", "up_proj", "v_proj"]
    assert (report["export"]["r"], report["export"]["lora_alpha"]) == (2, 3)
    assert report["methods"][0]["inputs"][0]["sizes"] == [2, 9]
    narrowed = hf.AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16")
    torch.manual_seed(0)
    assert loss_of(eg.load(tmp_path / "a/b")) == pytest.approx(loss_of(narrowed), rel=0.01)


def test_the_process_is_left_as_it_was(base, tmp_path, capfd):
    def state():
        root = logging.getLogger()
        flags = torch.compiler.is_compiling(), torch.compiler.is_exporting(), torch._C._is_view_replay_enabled()
        return torch.get_rng_state().tolist(), list(root.handlers), root.manager.disable, flags

    before = state()
    capfd.readouterr()
    with torch.inference_mode(), torch.autocast("cpu"):
        run = eg.export(base, tmp_path / "run", target_modules=".*q_proj", max_length=2, max_batch=1, progress=False)
    assert state() == before and capfd.readouterr() == ("", "")
    assert eg.load(run)(**batch([2])).loss.requires_grad


def test_only_the_adapter_depends_on_the_seed_and_nothing_on_chance(run, tmp_path):
    before = contents(run)
    assert contents(eg.export(tmp_path / "base", run, **BOUNDS)) == before
    other = contents(eg.export(checkpoints.write("llama", tmp_path / "other", seed=1), run, seed=1, **BOUNDS))
    assert sorted(name for name in before if other[name] != before[name]) == ["adapter.ptd", "export.json"]


@pytest.mark.parametrize("failure", [KeyboardInterrupt, OSError(28, "No space left on device")])
def test_a_failure_while_writing_leaves_nothing(failure, run, tmp_path, monkeypatch):
    def fail(*_):
        raise failure

    monkeypatch.setattr("executorch_go._files.store.save_ptd", fail)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises((KeyboardInterrupt, eg.Error)):
        eg.export(tmp_path / "base", tmp_path / "deep/new", **BOUNDS)
    assert sorted(tmp_path.rglob("*")) == before


def test_exporting_again_loses_nothing(run, tmp_path):
    (run / "notes.txt").write_text("mine")
    checkpoints.randomize(eg.load(run)).save(run / "adapter.ptd")
    before = contents(run)
    with pytest.raises(eg.Error, match=r"would replace 'adapter\.ptd'.*--force"):
        eg.export(tmp_path / "base", run, **BOUNDS)
    assert contents(run) == before
    after = contents(eg.export(tmp_path / "base", run, force=True, **BOUNDS))
    assert [name for name in before if after[name] != before[name]] == ["adapter.ptd"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rank": 0}, "rank must be at least 1"),
        ({"alpha": "16"}, "alpha must be a number"),
        ({"dropout": 1}, "under 1"),
        ({"dtype": torch.int8}, "dtype must be one of"),
        ({"max_length": 1}, "max_length must be at least 2"),
        ({"target_modules": []}, "list of names"),
        ({"target_modules": ["q_proj", "vproj"]}, "no target modules 'vproj'; its linear layers are 'down_proj'"),
        ({"target_modules": "q_proj"}, "cannot adapt 'q_proj'"),
    ],
    ids=str,
)
def test_bad_options(options, message, base, tmp_path, traces):
    traces()
    with pytest.raises(eg.Error, match=message):
        eg.export(base, tmp_path / "run", **options)
    assert [path.name for path in tmp_path.iterdir()] == ["base"]


def save(config):
    return lambda folder: hf.AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def llama_with(edit):
    return lambda folder: edit(checkpoints.write("llama", folder))


def with_config(**fields):
    return llama_with(lambda folder: edit_json(folder / "config.json", **fields))


UP = "model.layers.0.mlp.up_proj.weight"


def with_weights(changes):
    def edit(folder):
        path = folder / "model.safetensors"
        save_file({key: value.clone() for key, value in load_file(path).items()} | changes, path)

    return llama_with(edit)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda folder: None, "neither a checkpoint's folder nor a name"),
        (lambda folder: folder.mkdir(), r"no config\.json"),
        (lambda folder: hf.T5Config().save_pretrained(folder), "type 't5', and only causal"),
        (lambda folder: hf.BertConfig().save_pretrained(folder), "type 'bert', and only causal"),
        (with_config(model_type="unheard_of"), r"cannot read its config\.json.*unheard_of"),
        (with_config(quantization_config={"quant_method": "gptq", "bits": 4}), "quantized"),
        (with_config(quantization={"group_size": 64, "bits": 4}), "quantized"),
        (with_weights({UP: torch.ones(24, 16).to(torch.float8_e4m3fn)}), "quantized, as .*up_proj.* is float8"),
        (with_weights({UP: torch.ones(24, 16, dtype=torch.int8)}), "quantized, as .*up_proj.* is int8"),
        (with_weights({f"{UP}_scale": torch.ones(24)}), "quantized, as its key"),
        (with_config(architectures=["LlamaForTokenClassification"]), "it is a 'LlamaForTokenClassification'"),
        (with_weights({"score.weight": torch.ones(2, 16)}), r"with 'score\.weight' it is a classifier"),
        (with_config(num_hidden_layers=2), r"lacks 'model\.layers\.1\.self_attn\.q_proj\.weight'"),
        (with_config(intermediate_size=32), r"'model\.layers\.0\.mlp\.up_proj\.weight' should be float32\[32, 16\]"),
        (llama_with(lambda base: (base / "model.safetensors").rename(base / "pytorch_model.bin")), "pickled"),
        (lambda folder: checkpoints.write("gpt2", folder), "positions for 24 tokens"),
        (save(hf.GPTJConfig(n_embd=8, n_head=1, n_layer=1, rotary_dim=4, n_positions=8, **TOKENS)), "for 8 tokens"),
        (lambda folder: checkpoints.write("phi3", folder), "change beyond 16 tokens"),
        (functools.partial(tiny_models.write, "hrm_text"), "splits or reorders .* in place"),
    ],
)
def test_what_cannot_be_exported_is_refused_before_tracing(make, message, tmp_path, traces):
    traces()
    make(tmp_path / "base")
    with pytest.raises(eg.Error, match=message):
        eg.export(tmp_path / "base", tmp_path / "run", max_length=32)
    assert not (tmp_path / "run").exists()


def test_an_unwritable_folder_is_refused_at_once(base, tmp_path):
    with pytest.raises(eg.Error, match=r"cannot write to the folder .*not a directory"):
        eg.export(tmp_path / "absent", base / "config.json/run")


def test_without_the_extra(base, tmp_path, monkeypatch):
    monkeypatch.delattr("executorch_go._hf.export.pipeline", raising=False)
    monkeypatch.setitem(sys.modules, "executorch_go._hf.export.pipeline", None)
    with pytest.raises(eg.Error, match=r"pip install 'executorch_go\[export\]'"):
        eg.export(base, tmp_path / "run")


def saved_base(model, folder):
    model.save_peft(folder)
    config = json.loads((folder / "adapter_config.json").read_text())
    return config["base_model_name_or_path"], config["revision"]


def test_the_base_is_found_after_moves(run, tmp_path):
    expected = loss_of(eg.load(run))
    alone = shutil.copytree(run, tmp_path / "deep/alone")
    assert loss_of(eg.load(alone)) == expected

    moved = tmp_path / "moved"
    moved.mkdir()
    for name in ("base", "run"):
        (tmp_path / name).rename(moved / name)
    with pytest.raises(eg.Error, match=r"no longer at .*base.*executorch_go\.load\(.*'path/to/checkpoint'\)"):
        eg.load(alone)
    for model in (
        eg.load(moved / "run"),
        *(eg.load(alone, moved / base) for base in ("base", "base/model.safetensors")),
    ):
        assert loss_of(model) == expected
        assert saved_base(model, tmp_path / "adapter") == (str(moved / "base"), None)
    assert main(["convert", str(alone), str(moved / "base"), str(tmp_path / "all.ptd")]) == 0
    assert loss_of(eg.load(alone / "train.pte", tmp_path / "all.ptd")) == expected


def test_a_copy_prefers_its_own_base_to_a_changed_one(tmp_path):
    run = checkpoints.export("llama", tmp_path / "project")
    expected = loss_of(eg.load(run))
    shutil.copytree(tmp_path / "project", tmp_path / "backup")
    checkpoints.write("llama", tmp_path / "project/base", seed=1)
    assert loss_of(eg.load(tmp_path / "backup/run")) == expected


@linux_only
def test_a_copied_base_is_read_once(run, tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    def read_by(*data):
        before = bytes_read()
        eg.DataMap(data)
        return bytes_read() - before

    copy = shutil.copytree(tmp_path / "base", tmp_path / "copy/base")
    once = pytest.approx(sum(weight.nbytes for weight in eg.load_ptd(copy).values()), rel=0.25)
    untouched = read_by(run)
    assert read_by(run, copy) - untouched == once
    # Both of the places that the record gives then hold a copy.
    shutil.copytree(copy, tmp_path / "base", dirs_exist_ok=True)
    assert read_by(shutil.copytree(run, tmp_path / "copy/run")) - untouched == once


def test_a_wrong_base(run, tmp_path):
    with pytest.raises(eg.Error, match=r"(?s)was exported from .*q_proj\.weight.*model\.norm\.weight"):
        eg.load(run, checkpoints.write("gpt2", tmp_path / "gpt2"))
    with pytest.raises(eg.Error, match="go to load_adapter"):
        eg.load(run, run / "adapter.ptd")
    with pytest.raises(eg.Error, match=r"has no export\.json; `executorch-go export`"):
        eg.load(tmp_path / "base")
    with_config(rms_norm_eps=0.5, use_cache=False)(tmp_path / "edited")
    (tmp_path / "edited/export.json").write_text("{}")
    with pytest.warns(UserWarning, match=r"in 'rms_norm_eps' in config\.json"):
        eg.load(run, tmp_path / "edited")


def change_one_element(base):
    """In place, with the size and the time of modification that the file had."""
    path = base / "model.safetensors"
    status, data = path.stat(), bytearray(path.read_bytes())
    data[8 + int.from_bytes(data[:8], "little") + 2] ^= 0x10
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda base: checkpoints.write("llama", base, seed=1), r"11 weights, such as 'model\.embed_tokens\.weight'"),
        (change_one_element, r"1 weights, such as 'model\.embed_tokens\.weight'"),
        (lambda base: edit_json(base / "config.json", rms_norm_eps=0.5), "'rms_norm_eps' in config"),
        (lambda base: edit_json(base / "config.json", rope_scaling={"type": "yarn"}), "'rope_scaling' in config"),
    ],
)
def test_a_changed_base_is_used_only_if_it_is_named(change, message, run, tmp_path):
    change(tmp_path / "base")
    for opening in (eg.load, eg._load_for_executorch, eg.DataMap, eg.quantize):
        with pytest.raises(eg.Error, match=rf"{message}.*Export it again.*executorch_go\.load\("):
            opening(run)
    with pytest.warns(UserWarning, match=message) as caught:
        eg.load(run, tmp_path / "base")
    assert caught[0].filename == __file__


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_base_that_was_only_saved_again_is_the_same(base, tmp_path):
    config = json.loads((base / "config.json").read_text())
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    del config["mlp_bias"]
    (base / "config.json").write_text(json.dumps(config))
    run = eg.export(base, tmp_path / "run", **BOUNDS)
    expected = loss_of(eg.load(run))
    hf.AutoModelForCausalLM.from_pretrained(base).save_pretrained(tmp_path / "again", max_shard_size="5KB")
    shutil.rmtree(base)
    (tmp_path / "again").rename(base)
    assert loss_of(eg.load(run)) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lora_alpha": 32}, "lora_alpha of 32, and the graph one of 16"),
        ({"r": 4}, "has rank 8, but r"),
        ({"lora_dropout": 0.1}, r"lora_dropout of 0\.1, and the graph one of 0"),
        ({"target_modules": ["q_proj"]}, "is left out by target_modules"),
        ({"dtype": "bfloat16"}, "dtype 'bfloat16', and the graph float32"),
    ],
    ids=str,
)
def test_an_edited_record_is_refused(change, message, run):
    lora = json.loads((run / "export.json").read_text())["lora"]
    edit_json(run / "export.json", **(change if "dtype" in change else {"lora": lora | change}))
    with pytest.raises(eg.Error, match=rf"export\.json beside .* does not describe it: .*{message}.*export again"):
        eg.load(run)


def test_dropout_that_peft_leaves_off_an_embedding_is_no_mismatch(tmp_path):
    assert loss_of(eg.load(checkpoints.export("llama", tmp_path, target_modules=["embed_tokens"], dropout=0.1))) > 0


def test_a_record_opens_as_an_editor_saves_it_but_only_beside_its_graph(run):
    expected, record = loss_of(eg.load(run)), run / "export.json"
    record.write_text(record.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert loss_of(eg.load(run)) == expected
    shutil.copy(FORMATS / "export_1/run/train.pte", run)
    with pytest.raises(eg.Error, match=r"train\.pte' is damaged, or is not the file that export\.json"):
        eg.load(run)


def test_a_killed_export_leaves_no_litter_after_the_next(run, tmp_path):
    code = """
        import os
        from executorch_go._hf.export.destination import Destination
        drafts = [Destination(folder, force=False).draft() for folder in sys.argv[1:]]
        for draft in drafts:
            (draft.path / "train.pte").write_text("half")
        os._exit(0)
    """
    before = contents(run)
    run_isolated(code, run, tmp_path / "new")
    assert len(list(tmp_path.rglob(".executorch_go-*.draft"))) == 2
    for folder in (run, tmp_path / "new"):
        eg.export(tmp_path / "base", folder, **BOUNDS)
    assert not list(tmp_path.rglob(".executorch_go-*")) and contents(run) == before


def test_offline_a_model_comes_from_the_cache_that_transformers_filled(base, tmp_path, monkeypatch):
    repository, revision = tmp_path / "hub/models--maker--tiny", "ab" * 20
    snapshot = shutil.copytree(base, repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(revision)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    huggingface_hub.close_session()
    run = eg.export("maker/tiny", tmp_path / "run", **BOUNDS)
    assert saved_base(eg.load(run), tmp_path / "adapter") == ("maker/tiny", revision)
    (snapshot / "model.safetensors").unlink()
    with pytest.raises(eg.Error, match=r"cannot be fetched.*(?i:offline)"):
        eg.export("maker/tiny", tmp_path / "run", **BOUNDS)


def test_a_vision_tower_gets_no_lora(tmp_path):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    save(hf.Gemma3Config(text_config=SIZES | {"head_dim": 8}, vision_config=vision))(tmp_path / "base")
    asked = Options(2, 2, ["q_proj"], dropout=0, dtype=None, max_length=8, max_batch=1, seed=0)
    targets = adapt(Checkpoint.find(tmp_path / "base"), asked).lora.target_modules
    assert targets == ["model.language_model.layers.0.self_attn.q_proj"]


def test_a_base_from_the_hub_is_fetched_again_on_another_machine(base, tmp_path, monkeypatch):
    asked = []
    cache = tmp_path / "here"

    def download(name, revision, allow_patterns):
        asked.append((name, revision))
        snapshot = cache / "abc123"
        snapshot.mkdir(parents=True, exist_ok=True)
        for pattern in allow_patterns:
            for path in base.glob(pattern):
                shutil.copy(path, snapshot)
        return str(snapshot)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    run = eg.export("maker/tiny", tmp_path / "run", **BOUNDS)
    expected = loss_of(eg.load(run))
    assert asked == [("maker/tiny", None), ("maker/tiny", "abc123")]

    shutil.rmtree(cache)
    cache = tmp_path / "there"
    model = eg.load(run)
    assert asked[2:] == [("maker/tiny", "abc123")] and loss_of(model) == expected
    assert saved_base(model, tmp_path / "adapter") == ("maker/tiny", "abc123")


def test_a_mirror_that_cannot_list_its_newest_revision(base, tmp_path, monkeypatch):
    snapshot = shutil.copytree(base, tmp_path / "abc123")

    def download(name, revision, **_):
        if revision is None:
            raise OSError("404")
        return str(tmp_path / revision)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, filename: str(snapshot / filename))
    model = eg.load(eg.export("maker/tiny", tmp_path / "run", **BOUNDS))
    assert saved_base(model, tmp_path / "adapter") == ("maker/tiny", "abc123")
