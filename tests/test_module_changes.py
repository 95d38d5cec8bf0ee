"""A model works after what torch does to modules, or says why it cannot."""

import copy
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, files, in_a_forked_child, inputs, run_isolated
from torch import nn
from torch.func import functional_call
from torch.nn.utils import parametrize, prune

import executorch_go as eg

NAME = "train_with_mutated_buffer"
X, Y = inputs(NAME)


def assert_trains(model):
    """The model computes with the tensors that it now holds."""
    model.zero_grad()
    weight, bias, calls = model.net.weight, model.net.bias, next(model.buffers()).item()
    (loss := model(X, Y)).backward()
    expected = F.mse_loss(F.linear(X, weight, bias), Y)
    assert_same([loss, weight.grad], [expected, torch.autograd.grad(expected, weight)[0]])
    with torch.no_grad():
        assert_same(model(X, Y), expected.detach())
    assert next(model.buffers()).item() == calls + 2


def assigned(model):
    strided = {name: (value + 1).t().contiguous().t() for name, value in model.state_dict().items()}
    model.load_state_dict(strided, assign=True)
    return model


def called_with_others(model):
    leaves = {name: torch.randn_like(value).requires_grad_() for name, value in model.named_parameters()}
    loss = functional_call(model, {name: leaf * 2 for name, leaf in leaves.items()}, (X, Y))
    expected = F.mse_loss(F.linear(X, *(leaf * 2 for leaf in leaves.values())), Y)
    assert_same(*(torch.autograd.grad(value, list(leaves.values())) for value in (loss, expected)))
    return model


def with_new_submodule(model):
    model.net = nn.Linear(*reversed(model.net.weight.shape))
    return model


def with_new_data(model):
    model.net.weight.data = model.net.weight.data + 1
    return model


def swapped(model):
    model.zero_grad()
    torch.utils.swap_tensors(model.net.bias, nn.Parameter(torch.ones(2)))
    return model


def pruned_for_good(model):
    prune.remove(prune.l1_unstructured(model.net, "weight", 0.5), "weight")
    return model


CHANGES = {
    "deepcopy": copy.deepcopy,
    "copy": copy.copy,
    "assign": assigned,
    "new submodule": with_new_submodule,
    "functional_call": called_with_others,
    "deepcopy after functional_call": lambda model: copy.deepcopy(called_with_others(model)),
    "data": with_new_data,
    "swap_tensors": swapped,
    "prune.remove": pruned_for_good,
    "share_memory": nn.Module.share_memory,
    "to_empty": lambda model: assigned_zeros(model.to_empty(device="cpu")),
}


def assigned_zeros(model):
    model.load_state_dict({name: torch.zeros_like(value) for name, value in model.state_dict().items()})
    return model


@pytest.mark.parametrize("change", CHANGES)
def test_it_works_after(change):
    model = eg.load(*files(NAME))
    assert_trains(model)
    assert_trains(CHANGES[change](model))
    assert_trains(model)


def check_forked_children():
    for change in CHANGES.values():
        model = eg.load(*files(NAME))
        in_a_forked_child(lambda: assert_trains(change(model)))  # noqa: B023 (called at once)
        changed = change(model)
        in_a_forked_child(lambda: assert_trains(changed))  # noqa: B023
    restored = pickle.loads(pickle.dumps(model))
    in_a_forked_child(lambda: assert_trains(restored))


def test_it_works_in_a_forked_child():
    run_isolated("import test_module_changes; test_module_changes.check_forked_children()")


def test_it_comes_back_from_the_meta_device():
    model = eg.load(*files(NAME))
    saved = copy.deepcopy(model.state_dict())
    model.to("meta").load_state_dict(saved, assign=True)
    with pytest.raises(eg.Error, match=r"'net.weight' is on cpu, but the model is on meta; .*model\.to"):
        model(X, Y)
    assert_trains(model.to("cpu"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda net: prune.l1_unstructured(net, "weight", 0.5), "which pruning"),
        (lambda net: parametrize.register_parametrization(net, "weight", nn.Tanh()), "which a parametrization"),
        (nn.utils.weight_norm, "which weight_norm"),
        (lambda net: setattr(net, "weight", None), "which was removed"),
        (nn.Module.double, r"replaced by float64\[2, 3\], but its dtype and shape were fixed at float32\[2, 3\]"),
        (lambda net: setattr(net, "weight", nn.Parameter(torch.ones(3, 2))), r"replaced by float32\[3, 2\]"),
    ],
)
def test_a_refusal_names_the_cause(change, message, tmp_path):
    model = eg.load(*files(NAME))
    change(model.net)
    for use in (lambda: model(X, Y), lambda: model.save(tmp_path / "a.ptd")):
        with pytest.raises(eg.Error, match=rf"'net\.weight'.*{message}"):
            use()


def test_copies_of_a_method_keep_their_state():
    method = eg._load_program(files("counter_state")[0]).load_method("forward")
    method(torch.ones(2))
    shallow, deep = copy.copy(method), copy.deepcopy(method)
    del method
    assert [twin(torch.ones(2))[0].tolist() for twin in (shallow, deep)] == [[14, 14]] * 2


def test_a_pickle_takes_its_first_values_from_the_file_that_it_finds(tmp_path):
    program, (data,) = files("train_external_mutable", tmp_path)
    pickled, stored = pickle.dumps(eg.load(program, data)), eg.load_ptd(data)
    expected = {name: stored[name] + 1 for name in reversed(stored)}
    eg.save_ptd(expected, data, alignment=4096)
    model = pickle.loads(pickled)
    model.reset_state(parameters=True)
    torch.testing.assert_close(dict(model.state_dict()), expected)


def test_work_on_some_members_ignores_the_others(tmp_path):
    model = eg.load(*files(NAME))
    (calls,) = model.buffers()
    model(X, Y)
    prune.l1_unstructured(model.net, "weight", 0.5)
    model.reset_state()
    assert calls.item() == 0

    model = eg.load(*files(NAME))
    next(model.buffers()).data = torch.zeros(7)
    model.save(tmp_path / "trained.ptd", complete=True)
    model.load_adapter(tmp_path / "trained.ptd")
    assert set(eg.load_ptd(tmp_path / "trained.ptd")) == {"net.weight", "net.bias"}


def test_close_drops_the_tensors_of_a_functional_call():
    model = eg.load(*files(NAME))
    weight = torch.zeros_like(model.net.weight)
    functional_call(model, {"net.weight": weight}, (X, Y))
    reference = weakref.ref(weight)
    del weight
    model.close()
    assert reference() is None


def test_operators_can_be_listed_in_a_forked_child():
    eg.load(*files(NAME))

    def work():
        assert "aten::mm.out" in eg._get_operator_names()

    in_a_forked_child(work)
