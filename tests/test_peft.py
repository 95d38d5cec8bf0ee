"""An adapter that crosses between PEFT and a program computes the same on both sides, or is refused by name."""

import dataclasses
import json
import warnings

import peft
import pytest
import torch
import transformers as hf
from make_programs import Fn, R, infer, train
from safetensors.torch import load_file, save_file
from support import FORMATS, assert_same, files, inputs
from torch import nn

import executorch_go as eg

TOKENS = torch.arange(2, 8)[None]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Parameter(R(3, 8, 8) / 3), nn.Parameter(R(3, 8, 8) / 3)

    def forward(self, x):
        return ((x @ self.up).tanh() @ self.down).sum(0, keepdim=True)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = nn.Embedding(9, 8)
        self.encoder, self.decoder = (nn.ModuleList([self.block(), self.block()]) for _ in range(2))
        self.experts, self.mix, self.head = Experts(), nn.Conv1d(8, 8, 1), nn.Linear(8, 3)

    @staticmethod
    def block():
        return nn.ModuleDict({"q": nn.Linear(8, 8), "v": nn.Linear(8, 8)})

    def forward(self, tokens):
        x = self.table(tokens)
        for block in [*self.encoder, *self.decoder]:
            x = x + block["v"](block["q"](x).tanh())
        return self.head(self.mix(self.experts(x).mT).mT)


def tiny_llama(kind=hf.LlamaForCausalLM, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = hf.LlamaConfig(vocab_size=9, use_cache=False, attn_implementation="eager", initializer_range=0.5, **sizes)
    config.update(options)
    return kind(config)


def with_lora(base=Net, seed=0, **options):
    model = peft.get_peft_model(
        base(), peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": ["q", "v"], **options})
    )
    torch.manual_seed(seed)
    for name, parameter in model.named_parameters():
        if parameter.requires_grad or "lora_" in name:
            parameter.data += R(parameter.shape) * 0.3
    return model.eval()


def loss_of(model):
    output = model(TOKENS)
    return getattr(output, "logits", output).square().mean()


@pytest.fixture
def exported(kept_export):
    def load(name, make, joint=True, named=True, **config):
        def export():
            wrapper = Fn(lambda s, x: getattr(y := s.net(x), "logits", y).square().mean(), net=make())
            # The exporter fails on a static view of an external weight, which LoRA on parameters makes.
            options = config | {"external_constants": named, "remove_view_copy": "parameter" not in name}
            return (train if joint else infer)(wrapper, (TOKENS,), **options)

        folder = kept_export(f"peft-{name}-{joint}-{named}", export)
        return eg.load(folder / "model.pte", sorted(folder.glob("*.ptd")))

    return load


@pytest.fixture
def plain(exported):
    return exported("plain", with_lora)


def assert_agrees(model, folder, base=Net):
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("error", ".*missing adapter keys")
        assert_same(model(TOKENS), loss_of(peft.PeftModel.from_pretrained(base(), folder).eval()))


def edit_config(folder, **fields):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def classifier():
    return tiny_llama(hf.LlamaForSequenceClassification, pad_token_id=0)


def tied_llama():
    return tiny_llama(tie_word_embeddings=True)


# A base, the options of its LoRA, and those that save_peft is given.
KINDS = {
    "modules_to_save": (Net, {"modules_to_save": ["head"], "bias": "all"}, {}),
    "classifier": (classifier, {"target_modules": ["q_proj"], "task_type": "SEQ_CLS"}, {"task_type": "SEQ_CLS"}),
    "lm_head": (tiny_llama, {"target_modules": ["q_proj", "lm_head"]}, {}),
    "tied_lm_head": (tied_llama, {"target_modules": ["q_proj", "lm_head"]}, {}),
    "layer_types": (Net, {"target_modules": ["table", "mix"]}, {}),
    "biases": (Net, {"bias": "lora_only", "lora_bias": True, "target_modules": ["head"]}, {}),
    "patterns": (Net, {"rank_pattern": {"1.q": 3}, "alpha_pattern": {"v": 1}}, {"alpha_pattern": {"v": 1}}),
    "rslora": (Net, {"use_rslora": True, "layers_to_transform": 1, "layers_pattern": "decoder"}, {"use_rslora": True}),
    "parameters": (
        Net,
        {"target_modules": ["head"], "target_parameters": ["experts.up", "experts.down"]},
        {"target_parameters": ["experts.up", "experts.down"]},
    ),
}


@pytest.mark.parametrize(
    ("kind", "joint", "named"),
    [
        *((kind, True, True) for kind in KINDS),
        *((kind, False, True) for kind in ("modules_to_save", "lm_head", "biases")),
        ("lm_head", True, False),
    ],
)
def test_both_directions(kind, joint, named, exported, tmp_path):
    base, options, saving = KINDS[kind]
    model = exported(kind, lambda: with_lora(base, **options), joint, named)
    with_lora(base, seed=1, **options).save_pretrained(tmp_path / "theirs")
    before = model(TOKENS).item()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        model.load_adapter(tmp_path / "theirs")
        model.save_peft(tmp_path / "ours", 6, **saving)
    assert model(TOKENS).item() != pytest.approx(before, rel=1e-2)
    assert_agrees(model, tmp_path / "theirs", base)
    assert_agrees(model, tmp_path / "ours", base)


@pytest.mark.parametrize("options", [{"lora_alpha": 1}, {"alpha_pattern": {"^encoder.0.v": 20}}, {"use_rslora": True}])
def test_another_scale_is_made_up_for(options, plain, tmp_path):
    with_lora(seed=1, **options).save_pretrained(tmp_path / "theirs")
    with pytest.warns(UserWarning, match="another scale than the program's.*the program has 3"):
        plain.load_adapter(tmp_path / "theirs/adapter_model.safetensors")
    assert_agrees(plain, tmp_path / "theirs")
    with pytest.warns(UserWarning, match="rescaled"):
        plain.save_peft(tmp_path / "ours", **{"lora_alpha": 6, **options})
    assert_agrees(plain, tmp_path / "ours")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        *(({"init_lora_weights": start}, start) for start in ("pissa_niter_4", "OLoRA", "corda", "loftq", "later")),
        ({"peft_type": "ADALORA"}, "ADALORA"),
        ({"use_dora": True}, "DoRA"),
        ({"alora_invocation_tokens": [3, 4]}, "aLoRA"),
        ({"layer_replication": [[0, 1], [0, 1]]}, "layer_replication"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"arrow_config": {}}, "arrow_config"),
        ({"ensure_weight_tying": True, "modules_to_save": ["embed_tokens"]}, "ensure_weight_tying"),
        ({"target_modules": ["q"]}, "'encoder.0.v' is left out by target_modules"),
        ({"target_modules": r"encoder\..*"}, "'decoder.0.q' is left out"),
        ({"target_modules": ["q", "v"], "exclude_modules": ["1.q"]}, "'decoder.1.q' is left out"),
        (
            {"target_modules": ["q", "v"], "layers_to_transform": 0, "layers_pattern": "decoder"},
            "'decoder.1.q' is left",
        ),
        ({"target_modules": [], "target_parameters": ["q.weight", "v.weight"]}, "through target_parameters"),
        ({"target_modules": ["q", "v", "head"], "init_lora_weights": False}, "random LoRA to 'head'"),
        ({"r": 4}, "has rank 2, but r and rank_pattern give it 4"),
        ({"r": "2"}, "r must be made of finite numbers"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern must be made of regular expressions"),
        ({"alpha_pattern": {"q": 0}}, "a scale of 0"),
    ],
)
def test_refused_in_both_directions(fields, message, plain, tmp_path):
    with_lora(seed=1).save_pretrained(tmp_path)
    edit_config(tmp_path, **fields)
    before = plain(TOKENS)
    for path in (tmp_path, tmp_path / "adapter_model.safetensors"):
        with pytest.raises(eg.Error, match=message):
            plain.load_adapter(path)
    assert plain(TOKENS) == before
    with pytest.raises(eg.Error, match=message):
        plain.save_peft(tmp_path / "ours", 6, **fields)
    assert not (tmp_path / "ours").exists()


@pytest.mark.filterwarnings("ignore:.*rescaled")
def test_every_field_of_lora_config_is_known(plain, tmp_path):
    for field in dataclasses.fields(peft.LoraConfig):
        try:
            plain.save_peft(tmp_path, **{"lora_alpha": 6, field.name: ["set"]})
        except eg.Error as failure:
            assert field.name in str(failure)


def test_an_unknown_field_is_refused_if_it_is_set(plain, tmp_path):
    with_lora(seed=1).save_pretrained(tmp_path)
    edit_config(tmp_path, use_later=True, later_config=None, use_other=False)
    with pytest.raises(eg.Error, match="sets 'use_later', which"):
        plain.load_adapter(tmp_path)


def test_a_whole_lora_config_can_be_passed_on(plain, tmp_path):
    plain.save_peft(tmp_path, **with_lora().peft_config["default"].to_dict())
    assert_agrees(plain, tmp_path)


@pytest.mark.parametrize("theirs", [r"encoder\.1\.[qv]", r"decoder\.0\.[qv]"])
@pytest.mark.parametrize("named", [True, False])
def test_an_adapter_stays_on_its_modules(theirs, named, exported, tmp_path):
    model = exported("one-block", lambda: with_lora(target_modules=r"decoder\.1\.[qv]"), named=named)
    with_lora(target_modules=theirs).save_pretrained(tmp_path)
    eg.save_ptd(load_file(tmp_path / "adapter_model.safetensors"), tmp_path / "bare.ptd")
    for path in (tmp_path, tmp_path / "bare.ptd"):
        with pytest.raises(eg.Error, match="no replaceable weight"):
            model.load_adapter(path)


def test_a_changed_base_weight_is_refused(exported, tmp_path):
    base, options, _ = KINDS["lm_head"]
    model, theirs = exported("lm_head", lambda: with_lora(base, **options)), with_lora(base, **options)
    theirs.base_model.model.lm_head.base_layer.weight.data[0, 0] += 1
    theirs.save_pretrained(tmp_path)
    with pytest.raises(eg.Error, match=r"no replaceable weight for '.*lm_head\.base_layer\.weight'"):
        model.load_adapter(tmp_path)


def partly_frozen():
    model = with_lora()
    model.base_model.model.encoder.requires_grad_(False)
    model.base_model.model.decoder[0].q.lora_A.requires_grad_(False)
    return model


def test_frozen_lora_weights_are_part_of_the_adapter(exported, tmp_path):
    model = exported("partly-frozen", partly_frozen)
    model.save(tmp_path / "trained.ptd")
    model.load_adapter(tmp_path / "trained.ptd")
    model.save_peft(tmp_path / "ours", 6)
    assert_agrees(model, tmp_path / "ours")
    with_lora(seed=1).save_pretrained(tmp_path / "theirs")
    model.load_adapter(tmp_path / "theirs")
    assert_agrees(model, tmp_path / "theirs")
    with_lora(target_modules=r"decoder.*[qv]").save_pretrained(tmp_path / "part")
    with pytest.raises(eg.Error, match=r"it lacks .*encoder\.0\.q"):
        model.load_adapter(tmp_path / "part")
    with pytest.raises(eg.Error, match="frozen LoRA weights with no names"):
        exported("partly-frozen", partly_frozen, named=False).save_peft(tmp_path / "ours", 6)


def test_lora_on_parameters_needs_their_names(exported, tmp_path):
    model = exported("one-parameter", lambda: with_lora(target_modules=[], target_parameters=["experts.up"]))
    with pytest.raises(eg.Error, match="target_parameters names none"):
        model.save_peft(tmp_path, 6)
    with_lora(target_modules=[], target_parameters=["experts.down"]).save_pretrained(tmp_path)
    with pytest.raises(eg.Error, match="target_parameters names 'down'"):
        model.load_adapter(tmp_path)


def test_plain_lora_does_not_fit_a_variant(exported, tmp_path):
    model = exported("dora", lambda: with_lora(use_dora=True, target_modules=["head"]), joint=False)
    with_lora(target_modules=["head"]).save_pretrained(tmp_path)
    with pytest.raises(eg.Error, match=r"it lacks .*lora_magnitude_vector"):
        model.load_adapter(tmp_path)
    with pytest.raises(eg.Error, match=r"lora_magnitude_vector.* is not a plain LoRA weight"):
        model.save_peft(tmp_path, 6)


def test_a_head_that_was_not_trained_cannot_be_promised(plain, tmp_path):
    with pytest.raises(eg.Error, match=r"modules_to_save or task_type asks for .*head\.weight"):
        plain.save_peft(tmp_path, 6, modules_to_save=["head"])


@pytest.mark.parametrize("options", [{"modules_to_save": ["head"]}, {"task_type": "SEQ_CLS"}])
def test_nor_can_it_where_the_base_has_no_names(options, exported, tmp_path):
    model = exported("one-block", lambda: with_lora(target_modules=r"decoder\.1\.[qv]"), named=False)
    with pytest.raises(eg.Error, match=r"modules_to_save or task_type asks for '(head|classifier)"):
        model.save_peft(tmp_path, 6, **options)


def test_biases_are_saved_from_an_inference_program(exported, tmp_path):
    model = exported("biases", lambda: with_lora(**KINDS["biases"][1]), joint=False)
    model.save_peft(tmp_path, 6, bias="lora_only")
    assert_agrees(model, tmp_path)


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.q = nn.Linear(6, 6)
        self.register_buffer("mean", torch.zeros(1, 6))

    def forward(self, tokens):
        y = self.q(tokens.float())
        return y - self.mean.add_(y.detach() / 4)


def test_buffers_that_training_changes_are_saved(exported, tmp_path):
    model = exported("buffer", lambda: with_lora(Centred, target_modules=["q"]), emit_mutable_buffer_names=True)
    model(TOKENS)
    model.save_peft(tmp_path, 6)
    assert_agrees(model, tmp_path, Centred)
    model.load_adapter(tmp_path)
    assert_agrees(model, tmp_path, Centred)
    with pytest.raises(eg.Error, match=r"buffers '_state\.forward\.0', and PEFT would load another model"):
        exported("unnamed-buffer", lambda: with_lora(Centred, target_modules=["q"])).save_peft(tmp_path, 6)


class TuneLinear(nn.Module):
    """Named as torchtune's LoRALinear is."""

    def __init__(self, base):
        super().__init__()
        self.weight, self.bias = base.weight, base.bias
        self.lora_a, self.lora_b = nn.Linear(8, 2, bias=False), nn.Linear(2, 8, bias=False)

    def forward(self, x):
        return nn.functional.linear(x, self.weight, self.bias) + 3.0 * self.lora_b(self.lora_a(x))


def tuned():
    model = Net().requires_grad_(False)
    for block in model.decoder:
        block["q"] = TuneLinear(block["q"])
    return model


def test_torchtune_names(exported, tmp_path):
    model = exported("torchtune", tuned, named=False)
    model.save_peft(tmp_path / "inner", 6, submodule="net")
    assert_agrees(model, tmp_path / "inner")
    model.save_peft(tmp_path / "whole", 6)
    assert_agrees(model, tmp_path / "whole", lambda: Fn(lambda s, x: s.net(x), net=Net()))
    with_lora(target_modules=r"decoder.*q").save_pretrained(tmp_path / "theirs")
    for name in ("theirs", "whole"):
        model.load_adapter(tmp_path / name)
        assert_same(
            model(TOKENS).detach(),
            loss_of(with_lora(target_modules=r"decoder.*q") if name == "theirs" else tuned()).detach(),
        )


def test_two_keys_for_one_weight(plain, tmp_path):
    plain.save_peft(tmp_path, 6)
    weights = load_file(tmp_path / "adapter_model.safetensors")
    key = min(weights)
    save_file(weights | {key.replace(".weight", ".other.weight"): weights[key] + 1}, tmp_path / "two.safetensors")
    with pytest.raises(eg.Error, match="no replaceable weight"):
        plain.load_adapter(tmp_path / "two.safetensors")


def test_what_the_first_release_stored_still_opens():
    model = eg.load(*files("phi3_lora_split"))
    doubled = {name: 2 * value for name, value in model.state_dict().items()}
    model.load_adapter(FORMATS / "ours_1_peft")
    torch.testing.assert_close(model.state_dict(), doubled, rtol=0, atol=0)

    model = eg.load(*files("train_with_mutated_buffer"))
    model.load_state_dict(torch.load(FORMATS / "ours_1_state.pt"))
    model(*inputs("train_with_mutated_buffer"))
    assert [value.unique().item() for value in model.state_dict().values()] == [1, 2, 4]
