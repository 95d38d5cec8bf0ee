"""The shortcut for views matters with ExecuTorch 1.6, so `make test-newest` runs these too."""

import cProfile

import pytest
import torch
from executorch.exir import ExecutorchBackendConfig, to_edge
from executorch.exir.passes.replace_view_copy_with_view_pass import ReplaceViewCopyWithViewPass
from make_programs import Fn, R

from executorch_go._hf.export import graph, shortcuts


def reshaped_often(x, times):
    for _ in range(times):
        x = x.view(-1).sin().view(x.shape).cos()
    return x


def only_reads(_, x):
    doubled = x * 2
    return reshaped_often(doubled, 2), doubled.view(-1), x.view(-1, 2, 2).view(-1, 2).exp()


def writes_a_buffer(module, x):
    before = module.kept.view(-1)
    module.kept.add_(x.sum())
    return before.exp()


def writes_under_a_view(_, x):
    base = x * 2
    earlier = base.view(-1)
    return base.index_put((torch.tensor([0]),), torch.ones(4)), earlier.exp()


def emitted(forward):
    rows = {0: torch.export.Dim("rows", max=8)}
    module = Fn(forward, kept=torch.zeros(2, 2))
    traced = torch.export.export(module, (R(3, 4),), dynamic_shapes={"inputs": (rows,)})
    return to_edge(traced).to_executorch(ExecutorchBackendConfig(run_reinplace_pass=True)).buffer


@pytest.mark.parametrize("forward", [only_reads, writes_a_buffer, writes_under_a_view])
def test_making_views_at_once_changes_no_byte(forward):
    expected = emitted(forward)
    with shortcuts.making_views_at_once():
        assert emitted(forward) == expected


class Reshapes(torch.nn.Module):
    def __init__(self, times):
        super().__init__()
        self.times, self.gain = times, torch.nn.Parameter(torch.ones(1))

    def forward(self, ids):
        return reshaped_often(ids * self.gain, self.times).sum()


def test_an_exports_work_on_views_grows_no_faster_than_its_graph(monkeypatch):
    run_pass = ReplaceViewCopyWithViewPass.__call__

    def function_calls(times):
        profile = cProfile.Profile()
        monkeypatch.setattr(ReplaceViewCopyWithViewPass, "__call__", lambda *given: profile.runcall(run_pass, *given))
        graph.joint_program(Reshapes(times), ["ids"], {"gain": "gain"}, rows=range(1, 2), max_length=4, begin=str)
        return sum(entry.callcount for entry in profile.getstats())

    assert 0 < function_calls(12) < 5 * function_calls(3)
