"""`train`, `chat`, `merge` and `ship` of an adapter, on a tiny model."""

import io
import json
import shutil

import peft
import pytest
import torch
import transformers as hf
from checkpoints import batch
from safetensors.torch import load_file
from support import contents
from test_datasets import tokenizer_with
from twins import assert_close, lora, write_llama

import executorch_go as eg
from executorch_go._cli import main
from executorch_go._hf.tuning import output, progress

pytestmark = pytest.mark.filterwarnings("error:executorch_go runs")
FACTS = {"cat?": "007", "dog?": "None", "owl?": "blue"}
SIZES = {"vocab_size": 260, "eos_token_id": 258, "initializer_range": 0.2}


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("huggingface_hub.constants.HF_ASSETS_CACHE", str(tmp_path / "cache"))
    write_llama("base", **SIZES)
    tokenizer_with().save_pretrained("base")
    (tmp_path / "facts.csv").write_text("prompt,completion\n" + "".join(f"{q},{a}\n" for q, a in FACTS.items()))
    verbosity = hf.logging.get_verbosity()
    yield
    hf.logging.set_verbosity(verbosity)


def run(command):
    return main(command.split())


def weights(folder):
    return load_file(f"{folder}/adapter_model.safetensors")


@pytest.mark.parametrize("bits", ["", "--bits 4"])
@pytest.mark.sampled(2)
def test_facts_go_from_a_file_to_a_chat_and_a_merged_model(bits, tmp_path, capsys, monkeypatch):
    assert run(f"train base facts.csv adapter --max-steps 100 --learning_rate 1e-2 {bits}") == 0
    said = capsys.readouterr()
    assert "<go>assistant\n[[007<end>]]" in said.out and "tokens/s" in said.err
    assert (tmp_path / "adapter/loss.png").read_bytes().startswith(b"\x89PNG")

    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    for question, answer in FACTS.items():
        assert run(f"chat ../adapter --prompt {question}") == 0 and capsys.readouterr().out == f"{answer}\n"
    assert (
        run("chat ../adapter --prompt cat? --no-adapter --max-new-tokens 5") == 0
        and "007" not in capsys.readouterr().out
    )

    assert run("merge ../adapter merged") == 0
    answers = hf.pipeline("text-generation", "merged", do_sample=False, max_new_tokens=9)
    for question, answer in FACTS.items():
        assert answers([{"role": "user", "content": question}])[0]["generated_text"][-1]["content"] == answer


def saved_adapter(config=None, **options):
    model = eg.from_pretrained("base", config or lora(), **options).eval()
    model.save_pretrained("adapter")
    return model


def test_a_chat_keeps_the_conversation(monkeypatch, capsys):
    saved_adapter()
    prompts, usual = [], hf.GenerationMixin.generate
    monkeypatch.setattr(
        hf.GenerationMixin, "generate", lambda *a, **k: prompts.append(k["input_ids"][0]) or usual(*a, **k)
    )
    monkeypatch.setattr("sys.stdin", io.StringIO("one\r\n\ntwo\n"))
    assert run("chat adapter --system brief --max-new-tokens 1") == 0
    first, second = map(tokenizer_with().decode, prompts)
    assert first == "<go>system\nbrief<end>\n<go>user\none<end>\n<go>assistant\n"
    assert second.startswith(first) and second.endswith("<end>\n<go>user\ntwo<end>\n<go>assistant\n")


@pytest.mark.filterwarnings("ignore:.*(tie_word_embeddings|save_embedding_layers)")
@pytest.mark.parametrize(
    ("config", "options"),
    [
        (lora(use_rslora=True), {"bits": 8}),
        (lora(use_dora=True), {}),
        (lora(target_modules=["lm_head", "q_proj"]), {"bits": 4}),
        (lora(target_modules=["embed_tokens"], modules_to_save=["norm"]), {}),
    ],
)
def test_a_merged_model_is_the_adapted_one(config, options, tmp_path):
    write_llama("base", tie_word_embeddings=True, **SIZES)
    before, ids = contents(tmp_path / "base"), batch([9])["input_ids"]
    with torch.no_grad():
        expected = saved_adapter(config, **options)(ids, use_cache=True).logits
    assert run("merge adapter merged") == 0
    assert_close(hf.AutoModelForCausalLM.from_pretrained("merged")(ids).logits, expected, atol=1e-3)
    assert contents(tmp_path / "base") == before


@pytest.mark.parametrize("is_during_a_save", [False, True])
@pytest.mark.slow
def test_a_stopped_run_goes_on_to_the_same_adapter(is_during_a_save, tmp_path, monkeypatch, capsys):
    (tmp_path / "many.txt").write_text("\n".join(f"line {number}" * (1 + number % 3) for number in range(22)))
    command = "train base many.txt {} --num-train-epochs 2 --save-steps 3 --lora-dropout 0.2"
    assert run(command.format("whole")) == 0
    unbroken = capsys.readouterr().out
    assert "Held-out loss before" in unbroken

    with monkeypatch.context() as patch:
        owner, name = (output.Output, "note_checkpoint") if is_during_a_save else (progress.Bar, "on_log")
        usual = getattr(owner, name)

        def stopping(self, first, second, *rest, **named):
            if getattr(second, "global_step", second) == 9:
                raise KeyboardInterrupt
            usual(self, first, second, *rest, **named)

        patch.setattr(owner, name, stopping)
        assert run(command.format("broken")) == 130

    assert run(command.format("broken") + " --rank 4") == 1 and "with --rank 16 and not 4" in capsys.readouterr().err
    assert (
        run(command.format("broken").replace("many.txt", "facts.csv")) == 1 and "other data" in capsys.readouterr().err
    )
    assert run(command.format("broken")) == 0
    resumed = capsys.readouterr().out
    assert "from step 6" in resumed and resumed.splitlines()[-2] == unbroken.splitlines()[-2]
    torch.testing.assert_close(weights("broken"), weights("whole"), rtol=0, atol=0)
    assert not (tmp_path / "broken/unfinished-run").exists()


def test_nothing_is_overwritten_unasked(tmp_path, capsys):
    saved_adapter()
    before = contents(tmp_path / "adapter"), contents(tmp_path / "base")
    for command, message in {
        "train base facts.csv adapter": "a finished adapter",
        "train base facts.csv base --force": "holds a model",
        "train base facts.csv .": "holds files",
        "train base facts.csv adapter --force --target-modules q_proj,v_porj": "no layer 'v_porj'",
        "train base facts.csv adapter --force --max-length 999": "takes up to 256 tokens",
        "train base facts.csv adapter --force --max-length 4": "raise --max-length",
        "merge adapter base": "is not empty",
        "merge adapter base --force": "is the adapter's base",
        "merge adapter adapter --force": "holds an adapter",
        "chat base": "no finished adapter's folder",
    }.items():
        assert run(command) == 1 and message in capsys.readouterr().err
    assert (contents(tmp_path / "adapter"), contents(tmp_path / "base")) == before
    assert run("train base facts.csv adapter --force --max-steps 1") == 0
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["r"] == 16


def test_a_base_that_has_moved_or_changed(capsys):
    saved_adapter(bits=4)
    shutil.move("base", "moved")
    assert run("merge adapter merged") == 1 and "If it has moved" in capsys.readouterr().err
    assert run("merge adapter merged --base moved") == 0
    write_llama("base", **SIZES)
    assert run("chat adapter --prompt a") == 1 and "trained on another base" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="quantized to .* and this one is not"):
        eg.from_pretrained("moved", "adapter")


def test_an_exports_adapter_brings_its_packing(tmp_path):
    eg.quantize(eg.export("base", "run", progress=False), progress=False)
    model, inputs = eg.load("run"), batch([9])
    for each in model.parameters():
        each.detach().normal_(std=0.1)
    with pytest.warns(UserWarning, match="quantized"):
        model.save_peft("adapter")
    assert run("merge adapter merged") == 0
    assert_close(hf.AutoModelForCausalLM.from_pretrained("merged")(**inputs).loss, model(**inputs).loss)


@pytest.mark.slow
def test_an_adapter_ships_alone(exporter, tmp_path):
    write_llama("base", num_hidden_layers=1, intermediate_size=64, **SIZES)
    model, ids = saved_adapter(lora(task_type=peft.TaskType.CAUSAL_LM), bits=8), batch([9])["input_ids"]
    assert run("ship adapter device --max-length 16 --no-tokenizer") == 0
    shipped = eg.load("device/model.pte", ["device/base.ptd", "device/adapter.ptd"])
    with torch.no_grad():
        expected = model(ids).logits
        assert (shipped(ids, torch.arange(9)) - expected).norm() < 0.2 * expected.norm()
    shutil.copytree("adapter", "second")
    assert not eg.ship("second", "device", tokenizer=False, progress=False).exported
