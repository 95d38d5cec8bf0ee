"""What a failing `pte_regression` or `assert_matches_eager` says, and ExecuTorch's runtime as the one to check."""

import hashlib
import re
import shutil
from pathlib import Path

import planted
import pytest
import torch
from make_programs import Fn, R, infer
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import FORMATS, ROOT, data_of, eager_phi3, files, inputs, memory_bytes, single_operator
from torch import nn

import executorch_go as eg
from executorch_go._pytest_plugin import PteRegression
from executorch_go.testing import assert_matches_eager

RECORD = "executorch_go_record_1"


@pytest.fixture
def golden(tmp_path):
    return tmp_path / "golden.safetensors"


@pytest.fixture
def check(request, golden):
    """`pte_regression.check` with its golden file out of the source tree. It returns the lines of its failure."""

    def run(program, data, given, *, regenerate=False, **options):
        fixture = PteRegression(request)
        fixture._folder, fixture._regenerate = golden.parent, regenerate
        try:
            fixture.check(program, given, data, basename=golden.stem, **options)
        except pytest.fail.Exception as failure:
            return failure.msg.splitlines()
        return []

    return run


@pytest.fixture
def recorded(check):
    case = *files(planted.CASE), inputs(planted.CASE)
    check(*case, regenerate=True)
    return case


@pytest.mark.parametrize("fault", planted.NAMES)
def test_a_planted_fault_opens_the_failure(fault, check, recorded, tmp_path):
    lines = check(*planted.plant(fault, tmp_path))
    assert re.search(planted.NAMES[fault], lines[0])
    assert re.match(r"\d of 9 results differ", lines[1])


def test_faults_of_every_kind_at_once_are_in_the_first_five_lines(check, recorded, tmp_path):
    program, data, _ = planted.plant("swapped keys", tmp_path)
    planted.replace_number(program, 2.0, 4.0)
    planted.replace_number(program, 1e-5, 1e-3)
    _, (adapter, _), _ = planted.plant("scaled weight", tmp_path / "other")
    *_, given = planted.plant("inputs", tmp_path / "third")
    opening = "\n".join(check(program, [adapter, data[1]], given)[:5])
    assert [fault for fault, name in planted.NAMES.items() if not re.search(name, opening)] == []


def test_the_worst_results_come_first_and_the_rest_are_counted(check, recorded, golden):
    stored = {name: value.clone() for name, value in load_file(golden).items()}
    names = sorted(stored)
    save_file({name: stored[name] * (1.01 + number / 100) for number, name in enumerate(names)}, golden)
    heading, *lines = check(*recorded)
    assert heading.startswith("9 of 9 results differ")
    listed = [line.split("'")[1] for line in lines if "elements differ" in line]
    assert listed == names[::-1][: len(listed)] and f"and {9 - len(listed)} more" in lines[len(listed)]


def test_a_stored_golden_file_tells_the_cause(check, golden, tmp_path):
    shutil.copy(FORMATS / "golden_with_record_1.safetensors", golden)
    assert check(*planted.plant(None, tmp_path / "same")) == []
    for fault, name in planted.NAMES.items():
        assert re.search(name, check(*planted.plant(fault, tmp_path / fault))[0])


def test_a_loaded_model_is_compared_by_its_current_weights(check, recorded):
    program, data, given = recorded
    model = eg.load(program, data)
    assert check(model, None, given) == []
    model.get_parameter(planted.SCALED).data *= 1.05
    assert re.search(planted.NAMES["scaled weight"], check(model, None, given)[0])


def test_the_same_weights_in_another_file_are_no_cause(check, recorded, golden, tmp_path):
    program, data, given = recorded
    merged = tmp_path / "merged.safetensors"
    save_file({key: value.clone() for path in data for key, value in eg.load_ptd(path).items()}, merged)
    with safe_open(golden, "pt") as opened:
        metadata = opened.metadata()
    save_file({name: value + 1 for name, value in load_file(golden).items()}, golden, metadata)
    assert check(program, merged, given)[0].startswith("The inputs, the program and its weights are as they were")


@pytest.mark.parametrize(("metadata", "reason"), [(None, "has no record"), ({RECORD: "H4sI"}, "record is damaged")])
def test_a_golden_file_without_a_good_record_still_judges(metadata, reason, check, recorded, golden, tmp_path):
    save_file({name: value.clone() for name, value in load_file(golden).items()}, golden, metadata)
    assert check(*recorded) == []
    lines = check(*planted.plant("alpha", tmp_path))
    assert "results differ" in lines[0] and reason in lines[-2]


def test_released_golden_files_pass_and_stay_as_they_are(pytester):
    def digests():
        return {path: hashlib.sha256(path.read_bytes()).digest() for path in suite.rglob("*.safetensors")}

    suite = ROOT / "examples/regression"
    before = digests()
    pytester.runpytest(suite, "-p", "no:cacheprovider", "--rootdir", suite, "-c", "/dev/null").assert_outcomes(passed=2)
    assert len(before) == 2 and digests() == before


def test_a_passing_check_reads_only_what_the_call_does(check, tmp_path):
    def touched():
        read = int(re.search(r"rchar: (\d+)", Path("/proc/self/io").read_text())[1])
        return read + memory_bytes("RssFile")

    table, rows = torch.zeros(2**16, 2**9), torch.tensor([3])
    arguments = [table, rows, -1, False, False]
    program = single_operator("aten::embedding.out", arguments, [table[rows]], external={"table": table})
    eg.save_ptd({"table": table}, tmp_path / "base.ptd")
    model, costs = eg.load(program, tmp_path / "base.ptd"), []
    for regenerate in (True, False):
        before = touched()
        assert check(model, None, rows, regenerate=regenerate) == []
        costs.append(touched() - before)
    assert costs[0] >= table.nbytes and costs[1] < table.nbytes / 4


def test_weights_that_cannot_be_compared_do_not_hide_the_results():
    program, _ = infer(Fn(lambda s, x: s.a(x), a=nn.Linear(2, 2)), (R(2),), external_constants=True)
    twice = Fn(lambda s, x: s.u.a(x), u=Fn(None, a=nn.Linear(2, 2)), v=Fn(None, a=nn.Linear(2, 2)))
    with pytest.raises(AssertionError, match=r"(?s)^1 of 1 results differ.*could not be compared: .*ambiguous"):
        assert_matches_eager(program.buffer, twice, R(2), data=data_of(program))


@pytest.mark.parametrize("fault", ["scaled weight", "swapped keys"])
def test_against_eager_the_weights_that_differ_come_first(fault, tmp_path):
    program, data, given = planted.plant(fault, tmp_path)
    with pytest.raises(AssertionError) as failure:
        assert_matches_eager(program, eager_phi3(), given, data=data)
    cause, heading, *lines = str(failure.value).splitlines()
    assert re.search(planted.NAMES[fault], cause) and "the most changed first" in heading
    shares = [float(share) for line in lines for share in re.findall(r"([\d.]+)% in all", line)]
    assert len(shares) > 2 and shares == sorted(shares, reverse=True) and re.search(r"and \d more", lines[-1])


@pytest.mark.usefixtures("exporter")
def test_executorch_runs_the_same_case_with_a_models_current_weights(check, recorded):
    program, data, given = recorded
    model = eg.load(program, data)
    model.get_parameter(planted.SCALED).data *= 1.05
    check(model, None, given, regenerate=True)
    assert check(model, None, given, runtime="executorch") == []


@pytest.mark.usefixtures("exporter")
def test_executorch_names_the_operators_that_it_lacks(check):
    case = "phi3_lora_stock_silu"
    with pytest.raises(eg.Error, match="lacks: 'aten::empty_permuted"):
        check(*files(case), inputs(case), runtime="executorch")


def test_a_crash_of_executorch_fails_only_its_test(pytester):
    (pytester.path / "model.pte").write_bytes(single_operator("aten::mm.out", [R(2, 2), 3], [R(2, 2)]))
    pytester.makepyfile(
        """
        import torch

        def test_crash(pte_regression):
            pte_regression.check("model.pte", torch.ones(2, 2), runtime="executorch")

        def test_after():
            pass
        """
    )
    result = pytester.runpytest()
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["*ExecuTorch's runtime crashed in*'forward'*"])


def test_an_unknown_runtime_is_refused(check):
    with pytest.raises(ValueError, match="'executorch_go', 'executorch'"):
        check(*files(planted.CASE), inputs(planted.CASE), runtime="et")
