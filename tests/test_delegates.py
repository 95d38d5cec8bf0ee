import pytest
import torch
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir import to_edge_transform_and_lower
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.external_constants_pass import delegate_external_constants_pass_unlifted
from make_programs import Fn, R, infer
from support import assert_same, calls, data_of, files
from torch import nn

import executorch_go as eg


def test_our_input_checks_and_conversions_apply():
    module, call = eg._load_for_executorch(*files("delegated_xnnpack")), calls("delegated_xnnpack")[0]
    x = call["inputs"][0]
    with pytest.raises(eg.Error, match=r"input 0 must be float32\[2, 4\]"):
        module(x.double())
    for given in (x.t().contiguous().t(), x.numpy(), nn.Parameter(x)):
        assert_same(module(given), call["outputs"])
    assert_same(eg.load(*files("delegated_xnnpack"))(x), call["outputs"][0])


def test_weights_in_several_data_files():
    model, x = Fn(lambda s, x: s.b(s.a(x)), a=nn.Linear(4, 5), b=nn.Linear(5, 3)), R(2, 4)
    tagged = torch.export.export(model, (x,)).module()
    delegate_external_constants_pass_unlifted(tagged, lambda node: node.name[0])
    edge = to_edge_transform_and_lower(torch.export.export(tagged, (x,)), partitioner=[XnnpackPartitioner()])
    program = edge.to_executorch()
    assert len(data_of(program)) == 2
    assert_same(eg._load_for_executorch_from_buffer(program.buffer, data_of(program))(x), [model(x).detach()])
    assert_same(
        eg._load_program_from_buffer(program.buffer, data_path=data_of(program)).load_method("forward")(x),
        [model(x).detach()],
    )


def test_an_unknown_backend_is_named():
    data = files("delegated_xnnpack")[0].read_bytes().replace(b"XnnpackBackend", b"UnknownBackend")
    with pytest.raises(eg.Error, match="'UnknownBackend'"):
        eg._load_for_executorch_from_buffer(data)(torch.ones(2, 4))


def test_a_write_reaches_a_strided_input():
    model = Fn(lambda s, x: s.net(x.add_(1)), net=nn.Linear(4, 3))
    planning = MemoryPlanningPass(alloc_graph_input=False)
    program, _ = infer(model, (R(2, 4),), lower=[XnnpackPartitioner()], memory_planning_pass=planning)
    for given in (torch.zeros(4, 2).t(), torch.zeros(2, 4).numpy()[::-1]):
        eg.load(program.buffer)(given)
        assert (given == 1).all()
