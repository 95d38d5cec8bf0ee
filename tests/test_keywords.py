"""Calls of any program: by keyword, in eval mode, and under torch.compile."""

import pytest
import torch
from make_programs import R, exir, loose
from support import assert_same, files, inputs
from torch.utils._pytree import tree_map

import executorch_go as eg


class Named(torch.nn.Module):
    def forward(self, x, *, pair, scale, extras, total):
        total.add_(x)
        return {"sum": x * scale + pair[0] - pair[1], "more": [extras["b"] - extras["a"], {3: -x}]}


class Transformers(torch.nn.Module):
    def forward(self, b, a):
        from transformers.modeling_outputs import CausalLMOutput

        return CausalLMOutput(loss=(a - b).sum(), logits=a * 2)


def keywords():
    return {"pair": (R(2), R(2)), "scale": 3, "extras": {"a": R(2), "b": R(2)}, "total": R(2)}


def exported(module, *positional, **named):
    return eg.load(
        exir().to_edge(torch.export.export(module, positional, named), compile_config=loose()).to_executorch().buffer
    )


@pytest.fixture(scope="module")
def model():
    return exported(Named(), R(2), **keywords())


def test_nested_inputs_and_outputs(model):
    x, named = R(2), keywords()
    total = named["total"].clone()
    expected = Named()(x, **(named | {"total": total}))
    shuffled = dict(reversed(named.items())) | {"extras": dict(reversed(named["extras"].items()))}
    del shuffled["scale"]
    mutated, outputs = model(x, **shuffled)
    torch.testing.assert_close(outputs, expected)
    assert outputs.sum is outputs[0] and torch.equal(mutated, total)
    with pytest.raises(AttributeError, match="its outputs are 'sum', 'more'"):
        _ = outputs.logits

    flat = model(x, *named["pair"], 3, *named["extras"].values(), named["total"])
    assert_same(flat[1:], [expected["sum"], expected["more"][0], -x])


def test_a_class_of_outputs_and_a_mixed_call():
    model = exported(Transformers(), b=R(2), a=R(2))
    a, b = R(2), R(2)
    for outputs in (model(a=a, b=b), model(b, a=a), model.run_method("forward", {"a": a, "b": b})):
        torch.testing.assert_close(outputs, dict(Transformers()(b, a)))
    assert isinstance(model(b, a), tuple)
    outputs.loss = 1
    assert outputs["loss"] == 1 and outputs[:1] == (1,) and tree_map(lambda _: 0, outputs).logits == 0


def test_positional_inputs_are_nested_too():
    class Nested(torch.nn.Module):
        def forward(self, pair, *, y):
            return pair["a"] - pair["b"] * y

    pair, y = {"a": R(2), "b": R(2)}, R(2)
    assert_same(exported(Nested(), pair, y=y)(pair, y=y), Nested()(pair, y=y))


@pytest.mark.parametrize(
    ("positional", "change", "message"),
    [
        (1, {"totl": 1}, "no input 'totl'; its named inputs are 'pair', 'scale', 'extras', 'total'"),
        (1, {"pair": None}, "'pair' must be a tuple of 2"),
        (1, {"extras": {"a": 1}}, "'extras' must be a dict with the keys 'a', 'b'"),
        (1, {"scale": 4}, "fixed at 3"),
        (0, {}, "takes 1 positional inputs"),
        (2, {}, "'pair' both by position and by name"),
    ],
)
def test_bad_keyword_calls(positional, change, message, model):
    with pytest.raises(eg.Error, match=message):
        model(*[R(2)] * positional, **(keywords() | change))


def test_missing_and_unnamed_inputs(model):
    with pytest.raises(TypeError, match="also needs 'pair', 'extras'"):
        model(R(2), total=R(2))
    with pytest.raises(TypeError, match="no names for its inputs"):
        eg.load(*files("phi3_lora"))(tokens=R(2))


def test_torch_compile_traces_around_a_call():
    graphs = []

    def backend(graph, _):
        graphs.append([node.name for node in graph.graph.nodes if node.op.startswith("call")])
        return graph

    model, module = eg.load(*files("phi3_lora")), eg._load_for_executorch(*files("phi3_lora"))
    given = inputs("phi3_lora")
    expected = model(*given)
    loss = torch.compile(model, backend=backend)(*given)
    loss.backward()
    assert loss == expected and all(parameter.grad.any() for parameter in model.parameters()) and not graphs
    assert torch.compile(lambda: model(*given).sin(), backend=backend)() == expected.sin()
    assert torch.compile(lambda: module(given)[0].cos(), backend=backend)() == expected.cos()
    assert graphs == [["sin"], ["cos"]]
