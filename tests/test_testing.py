"""The pytest plugin and executorch_go.testing."""

import os
import shutil
import subprocess
import sys
import zlib

import numpy as np
import pytest
import torch
from make_programs import Fn, R, exir, infer
from safetensors.torch import load_file, save_file
from support import FORMATS, eager_phi3, files, inputs

import executorch_go as eg
from executorch_go._compare import difference
from executorch_go._regression import golden_names
from executorch_go.testing import assert_matches_eager

SUITE = """
import pytest, torch

def check(pte_regression, scale=1.0, **options):
    given = torch.full((5, 4), scale), torch.zeros(5, dtype=torch.long)
    pte_regression.check("model.pte", given, data=["_default_external_constant.ptd"], **options)

def test_model(pte_regression):
    check(pte_regression)

@pytest.mark.parametrize("name", ["a/b", "a:b"])
def test_twice(pte_regression, name):
    check(pte_regression, float(ord(name[1])))
    check(pte_regression, 3.0)

class TestGroup:
    def test_model(self, pte_regression):
        check(pte_regression, 2.0, atol=1.0)
"""


def test_regression_suite(pytester):
    program, data = files("train_external_mutable")
    folder = pytester.mkdir("suite")
    for path in (program, *data):
        shutil.copy(path, folder)
    (folder / "test_it.py").write_text(SUITE)
    missing = pytester.runpytest()
    missing.assert_outcomes(failed=4)
    missing.stdout.fnmatch_lines(["*no golden file*--pte-regen*"])
    pytester.runpytest_subprocess("--pte-regen", "-n", "2").assert_outcomes(passed=4)
    assert len(list((folder / "test_it").iterdir())) == 6
    pytester.runpytest().assert_outcomes(passed=4)

    for name in ("test_model", "TestGroup.test_model"):
        path = folder / f"test_it/{name}.safetensors"
        golden = {key: value.clone() for key, value in load_file(path).items()}
        golden["grad.net.2.bias"][1] = 0.875
        save_file(golden, path)
    moved = pytester.runpytest()
    moved.assert_outcomes(passed=3, failed=1)
    moved.stdout.re_match_lines(
        [r".*'grad.net.2.bias': 1 of 3 elements differ.*worst is at \[1\]: got 0\.\d+, expected 0.875"]
    )


IDS = """
import pytest, torch

def check(pte_regression, text):
    pte_regression.check("model.pte", torch.full((1, 3), float(sum(text.encode()))))

class TestLongNames:
    @pytest.mark.parametrize("op", ["aten::add", "aten::mul"])
    def test_op(self, op, pte_regression):
        check(pte_regression, op)

@pytest.mark.parametrize("text", ["a::b", "a.b", "X", "x", "plain"])
def test_text(text, pte_regression):
    check(pte_regression, text)
"""


def test_two_ids_never_share_a_golden_file(pytester):
    shutil.copy(FORMATS / "embedded_1.4.pte", pytester.path / "model.pte")
    pytester.makepyfile(test_ids=IDS)
    # A name does not depend on which tests are selected.
    for selected in ("test_text[X]", "test_text[a::b]", "TestLongNames"):
        assert pytester.runpytest("--pte-regen", f"test_ids.py::{selected}").ret == 0
    pytester.runpytest().assert_outcomes(passed=4, failed=3)
    pytester.runpytest("--pte-regen")
    pytester.runpytest().assert_outcomes(passed=7)
    names = {path.name.lower() for path in (pytester.path / "test_ids").iterdir()}
    assert len(names) == 7 and {"test_text[plain].safetensors", "test_text[a.b].safetensors"} < names


@pytest.mark.parametrize(
    ("test", "stem"),
    [
        (("", "test_op[aten::add]"), "test_op[aten.add]"),
        (("TestOps", "test_op[aten::add]"), "TestOps.test_op[a"),
        (("", "test_op[X]"), "test_op[X]"),
        (("A.B", "test_op[a/b]"), f"A.B.test_op[a_b]-{zlib.crc32(b'A.B.test_op[a/b]'):08x}"),
    ],
)
def test_golden_files_of_the_first_release_keep_their_names(test, stem, tmp_path):
    (tmp_path / f"{stem}.safetensors").touch()
    neighbours = [golden_names.TestId(*test), golden_names.TestId("", "test_op[x]")]
    assert golden_names.stem_for(neighbours[0], neighbours, tmp_path) == stem


@pytest.mark.slow
def test_pytest_6(pytester, request):
    site = request.config.cache.mkdir("pytest-6")
    if not (site / "pytest").exists():
        subprocess.run([sys.executable, "-m", "pip", "install", "-q", "--target", site, "pytest==6.2.5"], check=True)
    shutil.copy(FORMATS / "embedded_1.4.pte", pytester.path / "model.pte")
    pytester.makepyfile(test_ids=IDS + "\nassert pytest.__version__ == '6.2.5'")
    command = [sys.executable, "-m", "pytest", "-p", "executorch_go._pytest_plugin", "--pte-regen"]
    # Other installed plugins need a later pytest.
    environment = os.environ | {"PYTHONPATH": str(site), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run(command, env=environment, check=True)
    pytester.runpytest_inprocess(pytester.makepyfile(test_ids=IDS)).assert_outcomes(passed=7)


def test_a_check_leaves_inputs_and_generators_alone():
    planning = exir().passes.MemoryPlanningPass(alloc_graph_input=False)
    eager = Fn(lambda s, x: x.add_(1) + torch.rand(2))
    program = infer(eager, (R(2),), memory_planning_pass=planning)[0].buffer
    x, state = np.zeros(2, "f4"), torch.get_rng_state()
    assert_matches_eager(program, eager, x)
    assert not x.any() and torch.equal(torch.get_rng_state(), state)


def test_bundled_cases_as_pytest_cases(pytester):
    pytester.makepyfile(
        f"""
        import pytest
        from executorch_go.testing import bundled_cases

        CASES = bundled_cases({str(FORMATS / "bundle_1.4.bpte")!r}, {str(FORMATS / "external_1.4.ptd")!r})

        @pytest.mark.parametrize("case", CASES, ids=str)
        def test_case(case):
            case.check()
        """
    )
    result = pytester.runpytest()
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["*'output.0': 1 of 2 elements differ*got 40, expected 40.5*", "FAILED*forward-2*"])


def test_a_bundled_case_may_expect_only_the_loss_but_not_nothing():
    from executorch.devtools.bundled_program import config, core, serialize
    from make_programs import train

    model = Fn(lambda s, x: s.net(x).sum() + s.seen.add_(1), net=torch.nn.Linear(2, 1), seen=torch.zeros(()))
    program, recorded = train(model, (R(2),), (R(2),))
    cases = [config.MethodTestCase(call["inputs"], call["outputs"][:1]) for call in recorded[:2]]
    cases.append(config.MethodTestCase(recorded[0]["inputs"], None))
    bundle = core.BundledProgram(program, [config.MethodTestSuite("forward", cases)])
    *loaded, empty = eg.testing.bundled_cases(serialize.serialize_from_bundled_program_to_flatbuffer(bundle))
    assert list(map(str, loaded)) == ["forward-0", "forward-1"]
    for case in reversed(loaded):
        case.check()
    with pytest.raises(AssertionError, match="expects no outputs"):
        empty.check()


def test_assert_matches_eager():
    (program, data), given, eager = files("phi3_lora_split"), inputs("phi3_lora_split"), eager_phi3()
    assert_matches_eager(program, eager, given, data=data)
    assert_matches_eager(eg.load(program, data), eager, given)
    assert all(parameter.grad is None for parameter in eager.parameters())
    eager.model.base_model.model.lm_head.weight.data *= 1.01
    with pytest.raises(AssertionError, match=r"(?s)'grad\..*lora_A.*elements differ.*worst is at"):
        assert_matches_eager(program, eager, given, data=data)


def test_assert_matches_eager_with_mutations():
    eager, x = Fn(lambda s, x: {"sum": x.mul_(2) + s.seen.add_(1)}, seen=torch.zeros(2)), torch.ones(2)
    program = infer(eager, (R(2),))[0].buffer
    eager.seen.zero_()
    assert_matches_eager(program, eager, x)
    assert x.tolist() == [1, 1] and not eager.seen.any()
    with pytest.raises(AssertionError, match=r"got float32\[2\], expected float64\[2\]"):
        assert_matches_eager(program, Fn(lambda s, x: x.mul_(2).double()), x)


def test_tolerances_hide_nothing():
    masked = torch.tensor([-1e9, -1e9, -1e9, 1, 2])
    assert "1 of 5" in difference(masked + torch.tensor([0, 0, 0, 0, 0.01]), masked)
    assert difference(torch.zeros(2).bfloat16(), torch.full((2,), 4e-4).bfloat16())
    assert "got 12345678901, expected 12345678902" in difference(torch.tensor(12345678901), torch.tensor(12345678902))
    assert difference(torch.tensor(3), torch.tensor(4), atol=1) is difference(masked * (1 + 1e-6), masked) is None


def test_a_model_is_checked_with_its_current_weights():
    model, eager = eg.load(*files("phi3_lora_split")), eager_phi3()
    weights = {name: value * 2 for name, value in model.state_dict().items()}
    model.load_state_dict(weights, assign=True)
    eager.load_state_dict(weights, strict=False)
    assert_matches_eager(model, eager, inputs("phi3_lora_split"))


def test_a_buffer_that_eager_rebinds_is_restored():
    program = infer(Fn(lambda s, x: s.seen.add_(x) * 1, seen=torch.zeros(2)), (R(2),))[0].buffer
    eager = Fn(lambda s, x: setattr(s, "seen", s.seen + x) or s.seen, seen=torch.zeros(2))
    assert_matches_eager(program, eager, R(2))
    assert not eager.seen.any()


FINE_TUNED = """
import os, pytest, torch
from transformers import BatchEncoding

import executorch_go as eg

IDS, MASK = [[5, 6, 7, 0], [8, 9, 10, 11]], [[1, 1, 1, 0], [1, 1, 1, 1]]
BATCH = BatchEncoding({"input_ids": IDS, "attention_mask": MASK, "token_type_ids": [[0] * 4] * 2})

def test_export(pte_regression):
    pte_regression.check("run", BATCH, adapter="adapter", basename="same")

def test_by_position(pte_regression):
    ids, mask, model = torch.tensor(IDS), torch.tensor(MASK), eg.load("run")
    model.load_adapter("adapter")
    pte_regression.check(model, (ids, mask, ids.where(mask == 1, -100)), basename="same")

def test_loaded(pte_regression):
    model = eg.load("run")
    pte_regression.check(model, BATCH, adapter="adapter", basename="same")
    assert not any(each.any() for name, each in model.named_parameters() if "lora_B" in name)

def test_alone(pte_regression):
    pte_regression.check("adapter", BATCH, basename="same")

@pytest.mark.parametrize(("arguments", "message"), [
    (("run", {"input_ids": [[1, 2], [3]]}), "padding=True"),
    (("run", {"input_ids": IDS, "token_type_ids": MASK}), "has no input 'token_type_ids'"),
    (("adapter", BATCH, "run"), "names its base"),
])
def test_refused(arguments, message, pte_regression):
    with pytest.raises(TypeError, match=message):
        pte_regression.check(*arguments)
"""


def test_a_fine_tuned_model_is_guarded_by_a_batch_and_its_adapter(own_cache, pytester):
    import checkpoints

    model = checkpoints.randomize(eg.load(checkpoints.export("llama", pytester.path)))
    model.save_peft("adapter")
    pytester.makepyfile(test_it=FINE_TUNED)
    pytester.runpytest("--pte-regen", "-k", "by_position").assert_outcomes(passed=1)
    pytester.runpytest().assert_outcomes(passed=7)

    name, parameter = next(each for each in model.named_parameters() if "lora_B" in each[0])
    parameter.detach().mul_(2)
    model.save_peft("adapter")
    failed = pytester.runpytest("-k", "export")
    failed.assert_outcomes(failed=1)
    failed.stdout.fnmatch_lines([f"*The weights changed: '{name}' was scaled by about 2*"])


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bfloat16", "4 bits", "experts"])
def test_an_adapter_alone_is_checked_in_float32_on_the_base_that_it_was_trained_on(kind, own_cache, pytester):
    import transformers as hf
    from twins import LLAMA, lora, write_llama

    base = write_llama(pytester.path / "base", torch.bfloat16)
    if kind == "experts":
        config = hf.OlmoeConfig(num_experts=4, num_experts_per_tok=2, eos_token_id=2, **LLAMA)
        hf.AutoModelForCausalLM.from_config(config).save_pretrained(base)
    model = eg.from_pretrained(base, lora(task_type="CAUSAL_LM"), bits=4 if kind == "4 bits" else None)
    model.save_pretrained("adapter")
    pytester.makepyfile(test_it="def test(pte_regression): pte_regression.check('adapter', {'input_ids': [5, 6, 7]})")
    pytester.runpytest("--pte-regen").assert_outcomes(passed=1)
    ids = torch.tensor([[5, 6, 7]])
    loss = model.float()(ids, labels=ids).loss.detach()
    torch.testing.assert_close(load_file("test_it/test.safetensors")["output.0"], loss, rtol=1e-4, atol=0)
