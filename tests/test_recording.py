"""A model with unusual code gets a graph that is right at every shape, or is refused by its module's name."""

import itertools
import math

import checkpoints
import pytest
import torch
import transformers as hf
from checkpoints import batch, peft_twin, randomize, step
from support import edit_json

import executorch_go as eg

MLP = hf.models.llama.modeling_llama.LlamaMLP
BOUNDS = {"max_batch": 7, "max_length": 20}
TABLE = torch.linspace(0.5, 1.5, 16)


@pytest.fixture
def export_with(tmp_path, monkeypatch):
    """The function gets the MLP and its result, which is `[rows, length, 16]`."""

    def export(change, **options):
        usual = MLP.forward
        monkeypatch.setattr(MLP, "forward", lambda module, x: change(module, usual(module, x)))
        return eg.export(tmp_path / "base", tmp_path / "run", progress=False, **options)

    checkpoints.write("llama", tmp_path / "base")
    return export


def assert_follows(run, shapes):
    model = randomize(eg.load(run))
    twin = peft_twin(model, run.parent / "adapter")
    for rows, length in shapes:
        inputs = batch([length] * rows)
        torch.testing.assert_close(step(model, inputs), step(twin, inputs), rtol=1e-3, atol=2e-5)


def writes_through_views(_, x):
    x = x * 1
    earlier = x[..., 2:6]
    x.transpose(1, 2)[:, :4].mul_(2)
    x.view(-1, 4, 4).permute(1, 2, 0)[3] += 1
    x[:, 0, 8:10] = 0.5
    return x + earlier.sum(-1, keepdim=True)


def writes_to_a_copy(_, x):
    turned = x.transpose(0, 2).contiguous()
    turned[3] = 0
    return x + turned.transpose(0, 2)


def writes_another_dtype(_, x):
    counts = torch.zeros(x.shape, dtype=torch.int64)
    counts[...] = torch.arange(16) * 0.3
    is_kept = counts > 0
    is_kept &= counts < 4
    return (x * counts).masked_fill_(~is_kept, 0.25)


def writes_by_a_mask(_, x):
    x = x * 1
    x[x > 0.1] = 0.1
    return x


def squares_the_length(_, x):
    pairs = (x @ x.mT).flatten(1)
    return x + pairs.tanh().mean(1)[:, None, None]


def asserts_its_shape(_, x):
    rows, length, _ = x.shape
    if x.shape != (rows, length, 16) or length > 20 or not x.numel():
        raise ValueError
    return x


HANDLED = {
    "writes through views": writes_through_views,
    "writes to a copy": writes_to_a_copy,
    "writes another dtype": writes_another_dtype,
    "squares the length": squares_the_length,
    "asserts its shape": asserts_its_shape,
    "scales by the shape": lambda _, x: x * x.shape[0] / (3 * x.size(1) - 1),
    "makes a tensor of the length": lambda _, x: x * torch.tensor(x.shape[1]).rsqrt(),
    "shifts": lambda _, x: torch.cat([x[:, :1], x[:, :-1]], 1),
    "tests the length to no effect": lambda _, x: x * (2 if x.shape[1] == 13 else 2),  # noqa: RUF034
    "rolls": lambda _, x: x.roll(3, 1),
    "writes by a mask": writes_by_a_mask,
    "indexes by a list": lambda _, x: x[..., [3, 1, 0, 2] * 4],
    "uses a global tensor": lambda _, x: x * TABLE * TABLE.tolist()[3],
    "subtracts from a number": lambda _, x: (1 - x).clamp(max=math.inf) / 2,
}


@pytest.mark.parametrize("name", HANDLED)
@pytest.mark.sampled(3)
def test_unusual_code_is_right_at_all_shapes(name, export_with):
    assert_follows(export_with(HANDLED[name], **BOUNDS), itertools.product([1, 2, 7], [2, 3, 13, 16, 20]))


def changes_a_weight(module, x):
    module.up_proj.base_layer.weight.mul_(2)
    return x


def remembers(module, x):
    before, module.last = getattr(module, "last", x), x.detach()
    return x + before.mean()


def picks_an_operand(_, x):
    doubled, halved = x * 2, x / 2
    return torch.tanh(doubled if x.shape[1] == 11 else halved)


def assigns_data(_, x):
    x.data = x.data.clamp(-0.1, 0.1)
    return x


def writes_a_window(_, x):
    changed = x * 1
    changed[:, :19] = 0.5
    return x + changed.flip(1)


def writes_to_a_copy_unless_of_one_row(copy):
    def change(_, x):
        x = x * 1
        copy(x.transpose(0, 1)).mul_(2)
        return x.tanh()

    return change


OTHERWISE, IRREGULAR = "computes otherwise for a batch of", "no sum of products"
PLAIN_NUMBER, VALUES = "makes a plain number of a size", "branches on the values of tensors"
REFUSED = {
    "a long row": (lambda _, x: x * 2 if x.shape[1] > 8 else x, OTHERWISE),
    "one length": (lambda _, x: x * 2 if x.shape[1] == 13 else x, f"{OTHERWISE} 1 x 13"),
    "a range of lengths": (lambda _, x: x if 9 < x.size(1) < 12 else x * 2, "tests the shape"),
    "one row": (lambda _, x: x * 2 if x.shape[0] == 1 else x, OTHERWISE),
    "five rows": (lambda _, x: x * 2 if x.shape[0] == 5 else x, f"{OTHERWISE} 5 x 2"),
    "one count of tokens": (lambda _, x: x * 2 if x.numel() == 16 * 35 else x, f"{OTHERWISE} 7 x 5"),
    "one shape": (lambda _, x: x * 2 if x.shape[:2] == (3, 17) else x, "tests the shape|" + OTHERWISE),
    "a multiple": (lambda _, x: x * 2 if x.shape[1] % 9 == 0 else x, "tests the shape"),
    "a set of lengths": (lambda _, x: x * 2 if x.shape[1] in {9, 14} else x, PLAIN_NUMBER),
    "len": (lambda _, x: x * 2 if len(x) == 5 else x, PLAIN_NUMBER),
    "int": (lambda _, x: x * 2 if int(x.shape[1]) == 13 else x, PLAIN_NUMBER),
    "a factor for one length": (lambda _, x: x * (3 if x.shape[1] == 13 else 2), IRREGULAR),
    "an operand for one length": (picks_an_operand, OTHERWISE),
    "a root of the length": (lambda _, x: x / math.sqrt(x.shape[1]), OTHERWISE),
    "a loop": (lambda _, x: torch.stack([x[:, at] for at in range(x.shape[1])], 1), OTHERWISE),
    "a window": (lambda _, x: x + x[:, :9].sum(1, keepdim=True), f"{IRREGULAR}|{OTHERWISE}"),
    "every other token": (lambda _, x: x + x[:, ::2].sum(1, keepdim=True), IRREGULAR),
    "chunks": (lambda _, x: torch.cat([part.cumsum(1) for part in x.split(10, 1)], 1), OTHERWISE),
    "a squeeze": (lambda _, x: x + x.squeeze().sum(0).sum(0), OTHERWISE),
    "a branch on a value": (lambda _, x: x if x.sum() > 0 else -x, VALUES),
    "a list of values": (lambda _, x: x * x[0, 0].tolist()[0], VALUES),
    "a mask as an index": (lambda _, x: x + x[x > 0].sum(), VALUES),
    "a weight's value": (lambda module, x: x * module.up_proj.lora_A["default"].weight.tolist()[0][0], VALUES),
    "a changed weight": (changes_a_weight, "changes 'model.layers.0.mlp.up_proj.weight' in a call"),
    "a kept tensor": (remembers, "keeps a tensor from one call to the next"),
    "new data": (assigns_data, "assigns to a tensor's `.data`"),
    "a written window": (writes_a_window, IRREGULAR),
    "contiguous": (writes_to_a_copy_unless_of_one_row(lambda x: x.contiguous()), OTHERWISE),
    "reshape": (writes_to_a_copy_unless_of_one_row(lambda x: x.reshape(-1)), OTHERWISE),
    "a branch on a stride": (lambda _, x: x * 2 if x.stride(0) == 16 * 13 else x, OTHERWISE),
    "a fraction in the backward pass": (lambda _, x: x + x.var(1, keepdim=True), OTHERWISE),
    "a table that is too short": (lambda _, x: x * TABLE[: x.shape[1], None], "fails on a batch of 7 x 19 tokens"),
    "strides": (lambda _, x: x.as_strided(x.shape, x.stride()), "as_strided"),
}


@pytest.mark.parametrize("name", REFUSED)
@pytest.mark.sampled(3)
def test_code_that_one_graph_cannot_follow_is_refused(name, export_with, tmp_path, capfd):
    change, cause = REFUSED[name]
    capfd.readouterr()
    with pytest.raises(eg.Error, match=rf"its module .[\w.]+\.layers\.0\.mlp. .*({cause})") as caught:
        export_with(change, **BOUNDS)
    assert len(str(caught.value)) < 500 and capfd.readouterr() == ("", "")
    assert not (tmp_path / "run").exists() and not torch.compiler.is_compiling()


@pytest.mark.parametrize(
    ("name", "bounds"), [("one row", {"max_batch": 1}), ("a long row", {"max_batch": 4, "max_length": 8})]
)
def test_a_branch_beyond_the_bounds_does_not_matter(name, bounds, export_with):
    assert_follows(export_with(REFUSED[name][0], **bounds), [(1, 2), (bounds["max_batch"], 8)])


def test_a_threshold_of_the_config_is_checked_on_both_sides(export_with, tmp_path):
    edit_json(tmp_path / "base/config.json", attention_chunk_size=12)

    def out_of_sight(module, x):
        """A list is indexed without asking the size."""
        return x * [2 if length == 13 else 1 for length in range(21)][x.shape[1]]

    with pytest.raises(eg.Error, match=f"2 x 13 tokens, that is {IRREGULAR}"):
        export_with(out_of_sight, **BOUNDS)


def test_default_bounds_that_no_graph_serves_are_lowered(export_with, tmp_path):
    edit_json(tmp_path / "base/config.json", max_position_embeddings=8192)
    with pytest.warns(UserWarning, match=r"only 256 rows of 2048 tokens.*mlp. computes otherwise"):
        run = export_with(lambda _, x: x * 2 if x.shape[1] > 4096 else x)
    assert_follows(run, [(8, 9)])
    with pytest.raises(eg.Error, match="--max-length 2048"):
        eg.load(run)(**batch([2049]))


def test_anomaly_detection_is_no_part_of_the_graph(export_with):
    with torch.autograd.set_detect_anomaly(True):
        run = export_with(lambda _, x: x, **BOUNDS)
        assert torch.is_anomaly_enabled()
    assert_follows(run, [(2, 5)])


def test_bounds_past_what_a_file_can_declare(export_with):
    with pytest.raises(eg.Error, match=r"too large .* lower --max-batch or --max-length"):
        export_with(lambda _, x: x, max_batch=2**16, max_length=2**16)


def test_a_target_that_the_loss_does_not_reach(export_with):
    with pytest.raises(eg.Error, match=r"does not depend on .*mlp\.\w+_proj"):
        export_with(lambda _, x: x.detach(), target_modules=["q_proj", "up_proj"], **BOUNDS)
