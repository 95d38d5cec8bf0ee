"""What `export` makes: right values, and a program that ExecuTorch trains."""

import json
import multiprocessing
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import checkpoints
import pytest
import torch
import transformers as hf
from checkpoints import CONFIGS, batch, gradients, peft_twin, randomize, step
from decoders import error_of
from published import ARCHITECTURES
from support import ROOT, assert_same, cli

import executorch_go as eg

BATCHES = [([16, 3, 9, 16], "right"), ([7, 12, 2], "left"), ([2], "right"), ([11], "right")]


def assert_follows(model, twin, inputs):
    ours, theirs = step(model, inputs), step(twin, inputs)
    assert_same(ours[0], theirs[0])
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


def three_steps(program, data, inputs):
    from executorch.extension.pybindings.portable_lib import _load_for_executorch
    from executorch.extension.training.pybindings._training_lib import get_sgd_optimizer
    from executorch.extension.training.pybindings._training_module import TrainingModule

    # A forked child has none of OpenMP's threads.
    torch.set_num_threads(1)
    module, losses = TrainingModule(_load_for_executorch(str(program), str(data))), []
    for _ in range(3):
        losses.append(module.forward_backward("forward", list(map(torch.tensor, inputs)))[0].item())
        get_sgd_optimizer(module.named_parameters(), 0.1).step(module.named_gradients())
    return losses


def trained_by_executorch(run, tmp_path, inputs):
    """In a process of its own, since the runtime aborts on what it cannot do."""
    assert cli("convert", run, tmp_path / "all.ptd") == 0
    rows = [each.tolist() for each in inputs.values()]
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(three_steps, run / "train.pte", tmp_path / "all.ptd", rows).result()


@pytest.mark.parametrize("name", CONFIGS)
def test_an_architecture_follows_peft_here_and_in_executorch(name, exporter, tmp_path):
    run = checkpoints.export(name, tmp_path)
    model = eg.load(run).eval()
    inputs = batch([5, 9, 7])
    theirs = trained_by_executorch(run, tmp_path, inputs)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    ours = []
    for _ in theirs:
        ours.append(model(**inputs).loss)
        ours[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    # ExecuTorch has no eval(), so with dropout only the first step, where LoRA adds nothing, is the same.
    same_steps = 1 if "dropout" in checkpoints.OPTIONS[name] else 3
    assert theirs[:same_steps] == pytest.approx([loss.item() for loss in ours[:same_steps]], rel=1e-4)
    assert theirs[2] < theirs[0]

    twin = peft_twin(randomize(model), tmp_path / "adapter")
    for lengths, side in BATCHES:
        assert_follows(model, twin, batch(lengths, side))

    prompt = {"input_ids": torch.tensor([[5, 6, 7]]), "max_new_tokens": 6, "do_sample": False}
    view = model.as_peft()
    view.set_attn_implementation("eager")
    assert_same(view(**inputs).logits, twin(**inputs).logits)
    assert torch.equal(view.generate(**prompt), twin.generate(**prompt))


@pytest.mark.parametrize(("name", "dtype"), [("gpt2", "bfloat16"), ("gpt2", "float16"), ("llama", "bfloat16")])
def test_executorch_trains_in_16_bits(name, dtype, exporter, tmp_path):
    run, inputs = checkpoints.export(name, tmp_path, dtype=dtype, dropout=0), batch([5, 9, 7])
    theirs = trained_by_executorch(run, tmp_path, inputs)
    assert theirs[2] < theirs[0] == pytest.approx(eg.load(run)(**inputs).loss.item(), rel=0.02)


def test_executorch_is_not_said_to_run_what_it_cannot_allocate(exporter, tmp_path, capsys):
    run = checkpoints.export("llama", tmp_path, max_length=100_000, max_batch=None)
    assert cli("verify", run) == 0 and cli("verify", "--runtime", "executorch", run) != 0
    assert "lower --max-length and --max-batch" in "".join(capsys.readouterr())


@pytest.mark.parametrize("name", ARCHITECTURES)
@pytest.mark.sampled(2)
def test_an_architecture_follows_peft_up_to_its_bounds(name, tmp_path):
    config = ARCHITECTURES[name]()
    # The longest row then takes the whole of a table of positions, and is longer than any window.
    config.max_position_embeddings = 24
    hf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "base")
    run = eg.export(tmp_path / "base", tmp_path / "run", dtype="float32", max_batch=5, progress=False)
    model = randomize(eg.load(run), std=0.05)
    twin = peft_twin(model, tmp_path / "adapter")
    for lengths in ([24, 2, 24, 9, 10], [2], [24], [2] * 5, [9, 8], [10, 10, 3]):
        inputs = batch(lengths)
        assert error_of(step(model, inputs), step(twin, inputs)) < 2e-4
    assert not any(result.any() for result in step(model, batch([1])))


def test_executorchs_reader_agrees_on_the_program(exporter, run):
    from executorch.exir._serialize._program import deserialize_pte_binary

    methods = deserialize_pte_binary((run / "train.pte").read_bytes()).program.execution_plan
    forward, described = methods[0], {each.name: [value.val for value in each.values] for each in methods[1:]}
    names = [name for name, _ in eg.load(run).named_parameters()]
    assert [each.string_val for each in described["__et_training_fqn_forward"]] == names
    parameters = forward.outputs[described["__et_training_parameters_index_forward"][0].int_val :]
    assert [forward.values[index].val.extra_tensor_info.fully_qualified_name for index in parameters] == names
    assert [forward.values[index].val.sizes for index in forward.inputs] == [[4, 16]] * 3

    call = torch.utils._pytree.treespec_loads(forward.container_meta_type.encoded_inp_str)
    assert call.unflatten(range(3)) == ((), {"input_ids": 0, "attention_mask": 1, "labels": 2})


@pytest.mark.slow
def test_exporting_and_training_import_nothing_of_executorch(tmp_path):
    checkpoints.write("llama", tmp_path / "base")
    script = """
import sys
sys.modules["executorch"] = None
import torch, executorch_go
model = executorch_go.load(executorch_go.export("base", "run", progress=False))
ids = torch.randint(3, 90, (9, 24))
model(input_ids=ids, labels=ids).loss.backward()
model.save_peft("adapter")
model.as_peft()
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)


def test_dropout_is_pefts_while_training(tmp_path):
    model = randomize(eg.load(checkpoints.export("gpt2", tmp_path)))
    twin = peft_twin(model, tmp_path / "adapter")
    for name, module in twin.named_modules():
        module.training = "lora_dropout" in name
    inputs = batch([8, 5])
    losses = []
    for each in (model, twin):
        torch.manual_seed(1)
        losses.append(each(**inputs).loss)
        losses[-1].backward()
    assert_same(*losses)
    torch.testing.assert_close(gradients(model), gradients(twin), rtol=1e-3, atol=1e-5)

    random_state = torch.get_rng_state()
    with torch.no_grad():
        assert model.eval()(**inputs).loss == model(**inputs).loss != losses[0]
        assert torch.equal(torch.get_rng_state(), random_state)
        assert model.train()(**inputs).loss != model(**inputs).loss


def test_the_folder_holds_only_what_the_checkpoint_lacks(tmp_path):
    run = checkpoints.export("llama", tmp_path)
    assert sorted(path.name for path in run.iterdir()) == ["adapter.ptd", "constants.ptd", "export.json", "train.pte"]
    assert {key.split(".")[3] for key in eg.load_ptd(run / "constants.ptd")} == {"rotary_emb"}
    assert eg.load_ptd(run / "adapter.ptd").keys() == dict(eg.load(run).named_parameters()).keys()
    needed = [key["name"] for key in eg.inspect(run)["methods"][0]["keys_needed"]]
    assert needed.count("model.embed_tokens.weight") == 1 and not any("lm_head" in key for key in needed)


def test_a_stored_export_opens(tmp_path):
    """tests/data/formats/export_1 is never made again. Its record's path is another machine's."""
    stored = shutil.copytree(ROOT / "tests/data/formats/export_1", tmp_path / "copy")
    model = eg.load(stored / "run")
    with pytest.warns(UserWarning, match="rescaled"):
        model.load_adapter(stored / "alpha_32.ptd")
    assert_follows(model, peft_twin(model, tmp_path / "adapter"), batch([6, 4]))
    saved = eg.load_ptd(stored / "alpha_32.ptd")
    for name, parameter in model.named_parameters():
        assert_same(parameter.detach(), saved[name] * (2 if "lora_B" in name else 1))


def test_a_newer_record_is_refused(tmp_path):
    (tmp_path / "export.json").write_text(json.dumps({"executorch_go_export": 3, "base": []}))
    with pytest.raises(eg.Error, match=r"version 3.*upgrade"):
        eg.load(tmp_path)
