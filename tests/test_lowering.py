"""Kinds of program that the stored ones do not cover, exported here and compared with eager."""

import contextlib
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from executorch.exir import ExecutorchBackendConfig, to_edge
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from make_programs import Fn, R, T, each, infer, loose, scan, train
from support import assert_same, calls, check_export, data_of, files, inputs, single_operator
from torch import nn
from torch.export import Dim, export

import executorch_go as eg
from executorch_go._engine.kernels import native
from executorch_go._native import go

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128 uint16 uint32"


def test_every_dtype():
    values = [torch.arange(6).reshape(2, 3).to(getattr(torch, name)) for name in DTYPES.split()]
    model = Fn(
        lambda s, *xs: [torch.cat([x, getattr(s, f"w{i}")]).t().clone() for i, x in enumerate(xs)],
        **{f"w{i}": value.clone() for i, value in enumerate(values)},
    )
    check_export(infer(model, tuple(values)))


@pytest.mark.parametrize("external", [False, True])
def test_channels_last_weights_inputs_and_outputs(external):
    conv = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
    model = Fn(lambda s, x: (s.conv(x), s.conv(x).view(2, 4, 16) * 2, s.conv.weight.view(4, 3, 4) + 1), conv=conv)
    x = R(2, 3, 5, 5).to(memory_format=torch.channels_last)
    module = check_export(
        infer(model, (x,), (x.contiguous(),), external_constants=external, remove_view_copy=not external)
    )
    assert module(x.contiguous())[0].is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("config", [{}, {"external_constants": True, "remove_view_copy": False}])
def test_views_of_constants(config):
    model = Fn(lambda s, x: x @ s.w.view(2, 6) + s.w.view(12)[:6], w=nn.Parameter(R(3, 4)))
    check_export(infer(model, (R(1, 2),), **config))


@pytest.mark.parametrize("config", [{}, {"external_mutable_weights": True, "remove_view_copy": False}])
def test_views_of_trainable_weights_that_start_equal(config):
    model = Fn(
        lambda s, x: ((x @ s.a.view(2, 3)) * s.b[:3]).sum(),
        a=nn.Parameter(torch.ones(6)),
        b=nn.Parameter(torch.ones(6)),
    )
    trainer = eg.TrainingModule(check_export(train(model, (R(4, 2),), **config)))
    trainer.named_parameters()["a"].zero_()
    assert trainer.named_parameters()["b"].tolist() == [1] * 6


def test_scalar_arithmetic_on_dynamic_sizes():
    def f(s, x, at):
        n, k = x.shape[0], at.item()
        torch._check(k >= 0)
        torch._check(k <= 2)
        return x[: n // 2] * (n % 3), torch.arange(n) - (3 - n) // 2, s.table.narrow(0, k, 2), x.new_ones(2 * n + 1)

    runs = [(R(n, 2), T(k)) for n, k in ((8, 1), (5, 2), (6, 0))]
    check_export(infer(Fn(f, table=R(4, 2)), *runs, dynamic=[{0: Dim("n", min=4, max=8)}, None]))


@pytest.mark.parametrize(
    "use", [lambda x, n: x * n, lambda x, n: x[:n].mean(), lambda x, n: torch.ones(2, n) * x.sum()]
)
def test_a_dynamic_int_input_is_refused(use):
    program, _ = infer(Fn(lambda _, x, n: use(x, n)), (R(8), 5), dynamic=[None, Dim.DYNAMIC])
    with pytest.raises(eg.Error, match=r"input 1 was exported as a dynamic int.*as a tensor"):
        eg.load(program.buffer)


def test_a_float_that_was_fixed_at_export_must_be_the_same():
    x = R(2)
    module = check_export(infer(Fn(lambda _, x, factor, name: x * factor), (x, 1e-5, None)))
    assert_same(module([x, np.float32(1e-5), None]), [x * 1e-5])
    with pytest.raises(eg.Error, match=r"input 1 was fixed at 1e-05 .* but is 2e-05"):
        module([x, 2e-5, None])
    with pytest.raises(eg.Error, match="input 2 must be None, but is int: the program does not read it"):
        module([x, 1e-5, 3])


def test_strides_are_not_taken_for_sizes():
    def loss(s, x):
        y = x * s.w
        y[0] += 1
        return y.square().sum()

    model = Fn(loss, w=nn.Parameter(R(80)))
    program, recorded = train(model, (R(2, 70, 80),))
    module = check_export((program, recorded))
    assert "aten::new_empty_strided.out" in module._session.program.method("forward").operators


def test_data_dependent_shapes():
    check_export(infer(Fn(lambda s, x: x.nonzero() * 2), (T([[0.0, 1], [2, 0]]),), (torch.zeros(2, 2),), (R(2, 2),)))


def test_nested_control_flow():
    def f(s, xs, y):
        row = lambda x, y: torch.cond(x.sum() > 0, lambda x, y: x * y, lambda x, y: x - y, (x, y))  # noqa: E731
        return each(lambda rows, y: each(row, rows, y), xs, y)

    check_export(infer(Fn(f), (R(3, 4, 2), R(2)), (R(3, 4, 2), R(2))))


def test_scan_with_swapping_carries():
    def f(s, a, b, xs):
        return scan(lambda c, x: ((c[1].clone(), c[0] + x), c[0] * c[1]), (a, b), xs)

    check_export(infer(Fn(f), (R(2), R(2), R(5, 2))))


def test_map_of_dynamic_length():
    model = Fn(lambda s, xs: each(lambda x: x.sin(), xs) + 1)
    check_export(infer(model, (R(6, 2),), (R(3, 2),), dynamic=[{0: Dim("n", min=2, max=6)}]))


def test_view_taken_before_an_in_place_write():
    def f(s, x, i, v):
        y = x.sin()
        before = y.view(6)
        return y.index_put((i,), v) * 1, before * 2

    check_export(infer(Fn(f), (R(2, 3), T([1]), R(1, 3)), run_reinplace_pass=True))


@pytest.mark.parametrize("more", [[7.0], [7.0, 8.0]])
def test_initialised_buffer_whose_bytes_equal_a_constant(more):
    """The exporter gives it the constant's index. With another buffer of its size, the file cannot be repaired."""
    members = {"w": nn.Parameter(T([3.0, 4.0])), "count": T([3.0, 4.0]), "more": T(more)}
    model = Fn(lambda s, x: s.count.add_(x) * s.w + s.more.mul_(2), **members)
    passes = [InitializedMutableBufferPass(["count", "more"])]
    made = infer(model, (R(2),), (R(2),), passes=passes, emit_mutable_buffer_names=True)
    with pytest.raises(eg.Error, match="does not say what buffer") if len(more) == 2 else contextlib.nullcontext():
        check_export(made)


@pytest.mark.parametrize("reinplace", [False, True])
def test_an_unplanned_input_is_written(reinplace):
    def f(s, x, i, v):
        return x.index_put_((i,), v).sum()

    x, i, v = torch.zeros(2, 2), T([1]), torch.ones(1, 2)
    planning = MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False)
    config = ExecutorchBackendConfig(memory_planning_pass=planning, run_reinplace_pass=reinplace)
    program = to_edge(export(Fn(f), (x.clone(), i, v)), compile_config=loose()).to_executorch(config)
    written, total = eg._load_for_executorch_from_buffer(program.buffer).forward((x.t(), i, v))
    assert x._version
    assert x.t().tolist() == written.tolist() == [[0, 0], [1, 1]] and total == 2
    assert written.data_ptr() != x.data_ptr()


@pytest.fixture(scope="module")
def adds_one_in_place():
    def export_for(dtype):
        planning = MemoryPlanningPass(alloc_graph_input=False)
        edge = to_edge(
            export(Fn(lambda s, x: x.add_(1).sum()), (torch.zeros(2, 2, dtype=dtype),)), compile_config=loose()
        )
        return edge.to_executorch(ExecutorchBackendConfig(memory_planning_pass=planning)).buffer

    return functools.cache(export_for)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.numpy()[::-1],
        lambda x: x.numpy().astype(">f4"),
        lambda x: np.frombuffer(bytearray(b"." + x.numpy().tobytes()), "f4", offset=1).reshape(2, 2),
        lambda x: x.numpy().T,
        lambda x: x.to(torch.complex64).conj(),
        lambda x: x.to(torch.complex64).conj().imag,
    ],
)
def test_a_write_reaches_an_input_that_had_to_be_copied(make, adds_one_in_place):
    given = make(R(2, 2))
    program = adds_one_in_place(torch.complex64 if given.dtype is torch.complex64 else torch.float32)
    for call in (eg.load(program), eg._load_program_from_buffer(program).load_method("forward")):
        expected = (given + 1).tolist()
        call(given)
        assert given.tolist() == expected


def test_an_input_that_cannot_be_written_is_refused(adds_one_in_place):
    model = eg.load(adds_one_in_place(torch.float32))
    for given, reason in [
        (np.frombuffer(bytes(16), "f4").reshape(2, 2), "is read-only"),
        (torch.zeros(2).expand(2, 2), "share memory"),
        (torch.zeros(2, 2, requires_grad=True) * 1, "autograd cannot follow"),
    ]:
        with pytest.raises(eg.Error, match=f"input 0 is written to.*{reason}"):
            model(given)
        assert not given.any()


@pytest.mark.parametrize("config", [{}, {"external_constants": True}, {"remove_view_copy": False}])
def test_a_joint_graph_whose_inputs_are_not_planned(config):
    members = {"net": nn.Linear(3, 2), "a": nn.Parameter(torch.ones(2)), "b": nn.Parameter(torch.ones(2))}

    def f(s, x):
        # The exporter fails on a view of an external weight.
        bias = s.net.bias if "external_constants" in config else s.net.bias.view(1, 2)
        return ((s.net(x) * s.a + s.b * s.frozen) * bias).sum()

    eager, x = Fn(f, frozen=torch.ones(2), **members), R(4, 3)
    program, _ = train(eager, (x,), memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False), **config)
    model = eg.load(program.buffer, data_of(program))
    for module in (model, eager) * 2:
        module(x).backward()
        torch.optim.SGD(module.parameters(), 0.01).step()
    assert_same([model(x).detach(), model.a, model.b], [eager(x).detach(), eager.a, eager.b])


def test_a_view_of_unplanned_parameters_that_start_equal_is_refused():
    model = Fn(lambda s, x: (x * s.a.view(1, 2) + s.b).sum(), a=nn.Parameter(T([1.0, 2])), b=nn.Parameter(T([1.0, 2])))
    program, _ = train(model, (R(3, 2),), memory_planning_pass=MemoryPlanningPass(alloc_graph_input=False))
    with pytest.raises(eg.Error, match=r"several weights that start equal.*remove_view_copy=False"):
        eg.load(program.buffer)


class SecondArena(MemoryPlanningPass):
    def __init__(self, chosen):
        super().__init__()
        self.chosen = chosen

    def run(self, module, signature=None):
        for node in module.graph.nodes:
            if self.chosen(node):
                node.meta["spec"].mem_id = 2
        return super().run(module, signature)


def counter(name="n", start=0.0, size=2):
    model = Fn(lambda s, x: getattr(s, name).add_(x).sum(), **{name: torch.full((size,), start)})
    return export(model, (torch.ones(1),))


def is_buffer(node):
    return node.name.startswith("b_")


@pytest.mark.parametrize(
    ("chosen", "other", "named", "totals"),
    [
        (lambda node: node.op == "placeholder", {}, False, [2, 2, 4]),
        (lambda node: is_buffer(node) or "sum" in node.name, {}, True, [2, 2, 4]),
        (is_buffer, {"start": 5.0}, True, [2, 12, 4]),
        (is_buffer, {"name": "m"}, True, [2, 2, 4]),
        (is_buffer, {"size": 3}, False, [2, 3, 4]),
        (None, {}, False, [2, 4, 6]),
        (None, {}, True, [2, 4, 6]),
        (None, {"name": "m", "size": 9}, True, [2, 9, 4]),
    ],
)
def test_arena_2_is_shared_only_under_share_mutable_buffers(chosen, other, named, totals):
    config = ExecutorchBackendConfig(
        memory_planning_pass=SecondArena(chosen) if chosen else MemoryPlanningPass(share_mutable_buffers=True),
        passes=[InitializedMutableBufferPass(["b_n", "b_m"])],
        emit_mutable_buffer_names=named,
    )
    edge = to_edge({"a": counter(), "b": counter(**other)}, constant_methods={"limit": 3})
    model = eg.load(edge.to_executorch(config).buffer)
    assert [model.run_method(name, [torch.ones(1)]).item() for name in "aba"] == totals


def test_a_method_that_only_reads_shows_that_buffers_are_shared():
    reader = export(Fn(lambda s, x: s.n.sum() * x, n=torch.zeros(2)), (torch.ones(1),))
    config = ExecutorchBackendConfig(
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True),
        passes=[InitializedMutableBufferPass(["b_n"])],
        emit_mutable_buffer_names=True,
    )
    model = eg.load(to_edge({"a": counter(), "b": counter(start=5.0), "c": reader}).to_executorch(config).buffer)
    assert [model.run_method(name, [torch.ones(1)]).item() for name in "abc"] == [2, 4, 4]


def test_a_gradient_through_a_written_input_is_an_error():
    planning = MemoryPlanningPass(alloc_graph_input=False)
    model = eg.load(infer(Fn(lambda s, x, y: x.add_(y) * 2), (R(2), R(2)), memory_planning_pass=planning)[0].buffer)
    rows, y = torch.zeros(3, 2), R(2, requires_grad=True)
    model(rows[1], y)
    with pytest.raises(eg.Error, match="no gradients for its inputs"):
        (rows.sum() + y.sum()).backward()


def test_unplanned_buffers_start_at_zero():
    model = Fn(lambda s, x: s.total.add_(x) * 1, total=torch.zeros(2))
    planning = MemoryPlanningPass(alloc_mutable_buffers=False)
    check_export(infer(model, (R(2),), (R(2),), memory_planning_pass=planning, emit_mutable_buffer_names=True))


def test_outputs_share_no_memory():
    model = Fn(lambda s, x: (x, y := x.sin(), y, y.t(), s.w, s.w[0], torch.ones(2)), w=R(2, 2))
    check_export(infer(model, *[(R(2, 2),)] * 2))


def test_random_operators_are_not_folded():
    program, _ = infer(Fn(lambda s, x: x + torch.rand(64) + F.dropout(torch.ones(64), 0.5, True)), (R(64),))
    module, x = eg._load_for_executorch_from_buffer(program.buffer), torch.zeros(64)
    assert not torch.equal(module(x)[0], module(x)[0])


@pytest.mark.parametrize("context", [torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")])
def test_the_callers_modes_do_not_leak_in(context):
    name = "train_with_mutated_buffer"
    given = inputs(name)
    with context():
        module = eg._load_for_executorch(*files(name))
        first = module.forward(given)
    assert_same(first, calls(name)[0]["outputs"])
    assert_same(module.forward(given), first)


@pytest.fixture
def used(monkeypatch):
    """Has an entry for each product that Go computed."""
    taken, run = [], native.Kernel.run

    def watched(kernel, tensors):
        is_done = run(kernel, tensors)
        taken.extend([kernel] if is_done and kernel._name == "product" else [])
        return is_done

    monkeypatch.setattr(native.Kernel, "run", watched)
    return taken


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_large_products(dtype, used, monkeypatch):
    frozen = nn.Linear(1030, 1100).requires_grad_(False)
    model = Fn(lambda s, x: s.frozen(s.lora(x)).float().square().mean(), lora=nn.Linear(3, 1030), frozen=frozen).to(
        dtype
    )
    made = train(model, *[(R(n, 3).to(dtype),) for n in (70, 5)], dynamic=(({0: Dim("n", min=2, max=70)},),))
    check_export(made)
    assert bool(used) == bool(go.instruction_set())
    used.clear()
    monkeypatch.setenv("EXECUTORCH_GO_KERNELS", "0")
    check_export(made)
    assert not used


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("shape", [(2, 3, 1030), (1030,), (2, 40, 1030), (0, 1030)])
def test_a_large_linear_that_the_export_preserved(shape, bias, used):
    arguments = [R(shape), R(1100, 1030), R(1100) if bias else None]
    expected = F.linear(*arguments)
    module = eg._load_for_executorch_from_buffer(single_operator("aten::linear.out", arguments, [expected]))
    assert_same(module(arguments[: 2 + bias]), [expected])
    # Who takes more rows depends on the processor.
    if (rows := expected.numel() // 1100) <= 64:
        assert bool(used) == bool(rows and go.instruction_set())


def test_writing_into_a_copy_of_overlapping_elements():
    def f(s, x):
        sliced, selected, replaced, diagonal = (x.clone(memory_format=torch.contiguous_format) for _ in range(4))
        sliced[:, :1], selected[1] = 0, 0
        return sliced, selected, replaced.copy_(s.w), torch.diagonal_scatter(diagonal, s.w[0])

    check_export(infer(Fn(f, w=R(3, 3)), (R(3, 3),), (R(5).unfold(0, 3, 1),)))


def test_the_default_dtype_does_not_leak_in():
    made = infer(Fn(lambda s, i: (i.sqrt(), i / (i - 3), torch.atan2(i, i + 1))), (torch.arange(1000, 1003),))
    torch.set_default_dtype(torch.bfloat16)
    try:
        check_export(made)
    finally:
        torch.set_default_dtype(torch.float32)


def test_dilation_and_stride_larger_than_the_input():
    model = Fn(lambda s, x: (F.conv1d(x, s.w, dilation=8192, padding=8192), F.max_pool1d(x, 4, 5000)), w=R(1, 1, 3))
    check_export(infer(model, (R(1, 1, 100),)))
