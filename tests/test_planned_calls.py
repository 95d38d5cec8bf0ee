"""Calls of a model of `from_pretrained`: waiting for a gradient, outputs made late, and falling back on eager."""

import gc
import re
import warnings

import pytest
import torch
import transformers as hf
from checkpoints import batch
from decoders import needs_kernels
from support import steps_in
from transformers.loss.loss_utils import ForCausalLMLoss
from twins import assert_alike, assert_close, lora, outcome, pair, trained, write_llama

import executorch_go as eg
from executorch_go._engine.plans.suspended import SuspendedCall

pytestmark = pytest.mark.filterwarnings("error:executorch_go runs")
LAYERS = 2


@pytest.fixture
def models(tmp_path):
    return pair(write_llama(tmp_path))


def hidden_of(model, inputs):
    return model.get_base_model().model(inputs["input_ids"], inputs["attention_mask"]).last_hidden_state


def waiting_calls():
    return [each for each in gc.get_objects() if type(each) is SuspendedCall and each.is_waiting]


def test_each_pass_runs_once_and_shows_in_the_profiler(models):
    needs_kernels()
    model, inputs, kept = models[0], batch([20, 9]), []
    assert steps_in(lambda: kept.append(model(**inputs).loss))["attention"] == LAYERS
    assert steps_in(kept[0].backward)["attention"] == LAYERS
    with torch.no_grad():
        assert steps_in(lambda: kept.append(model(**inputs).loss))["attention"] == LAYERS
    assert not waiting_calls()


@pytest.mark.parametrize("switch", [None, "EXECUTORCH_GO_KERNELS", "EXECUTORCH_GO_PASSES"])
def test_several_calls_wait_at_once(switch, models, monkeypatch):
    if switch:
        monkeypatch.setenv(switch, "0")
    batches = [batch([9, 4]), batch([30]), batch([3, 3, 2])]

    def compute(model):
        first, second, third = (hidden_of(model, each) for each in batches)
        second.tanh().mean().backward()
        return first[0].mul_(2).sin().mean() * third[:, 0].cos().mean()

    assert_alike(models, compute)


def test_a_dropped_output_frees_its_call(models):
    gc.collect()
    gc.disable()
    try:
        outputs = models[0](**batch([9]))
        assert len(waiting_calls()) == 1
        del outputs
        assert not waiting_calls()
    finally:
        gc.enable()


def test_a_retained_graph_gives_its_gradients_again(tmp_path):
    inputs = batch([9, 5])

    def compute(model):
        hidden = hidden_of(model, inputs)
        hidden[0].sin().sum().backward(retain_graph=True)
        return hidden[1, :5].cos()

    assert_alike(pair(write_llama(tmp_path), lora(lora_dropout=0.3)), compute, atol=1e-4)


def test_autograds_own_errors_hold(models):
    hidden = hidden_of(models[0], batch([5]))
    hidden.sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        hidden.sum().backward()
    hidden = hidden_of(models[0], batch([5]))
    next(iter(trained(models[0]).values())).detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        hidden.sum().backward()


def test_embeddings_get_their_gradient_whose_memory_follows_the_batch(tmp_path):
    models = pair(write_llama(tmp_path, max_position_embeddings=2**16), memory_limit="100MiB")
    embeddings = torch.randn(2, 7, 32, requires_grad=True)
    labels = batch([7, 7])["labels"]
    gradients = [torch.autograd.grad(each(inputs_embeds=embeddings, labels=labels).loss, embeddings) for each in models]
    assert_close(*gradients)


def test_packed_documents_attend_only_to_themselves(models):
    documents = [batch([length])["input_ids"] for length in (5, 9, 3)]
    packed = {
        "input_ids": torch.cat(documents, 1),
        "position_ids": torch.cat([torch.arange(each.shape[1]) for each in documents])[None],
    }
    extras = {"cu_seq_lens_q": torch.tensor([0, 5, 14, 17]), "max_length_q": 9}
    ours = outcome(models[0], lambda model: model(**packed, **extras).logits.tanh())
    assert_close(
        ours,
        outcome(models[1], lambda model: torch.cat([model(each).logits for each in documents], 1).tanh()),
        atol=1e-3,
    )


class Twice(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x * 2

    @staticmethod
    def backward(_, gradient):
        return gradient * 2


@pytest.mark.parametrize("config", [lora(), lora(modules_to_save=["lm_head"])])
@pytest.mark.parametrize(
    "use",
    [
        lambda outputs: outputs.loss + outputs.logits[:, :-1].softmax(-1)[..., 3].mean(),
        lambda outputs: outputs["logits"].float().clone().mul_(2).tanh().mean(),
        lambda outputs: Twice.apply(outputs[1]).sin().mean(),
    ],
)
@pytest.mark.sampled(3)
def test_logits_beside_labels_are_differentiable(use, config, tmp_path):
    inputs = batch([8, 5])
    assert_alike(pair(write_llama(tmp_path), config), lambda model: use(model(**inputs)))


def test_logits_are_made_only_if_they_are_read(models, monkeypatch):
    from accelerate.utils import convert_to_fp32

    inputs, products = batch([8, 5]), []
    with torch.no_grad(), torch.autocast("cpu"):
        models[0](**inputs)
        monkeypatch.setattr(
            torch.nn.functional, "linear", lambda *given: products.append(1) or torch._C._nn.linear(*given)
        )
        logits = convert_to_fp32(models[0](**inputs)).logits
    assert (logits.shape, logits.dtype, products) == ((2, 8, 96), torch.float32, [])
    assert logits.numpy().shape == (2, 8, 96) and logits.argmax(-1).shape == (2, 8) and products == [1]


@pytest.mark.parametrize("is_fused", [False, True])
def test_logits_and_caches_are_never_those_of_later_weights(is_fused, tmp_path):
    model = eg.from_pretrained(write_llama(tmp_path), lora(modules_to_save=["lm_head"]))
    outputs = model(**batch([8]))
    outputs.loss.backward()
    torch.optim.AdamW(trained(model).values(), fused=is_fused).step()
    for read in (lambda: outputs.logits.argmax(-1), lambda: outputs.past_key_values.layers):
        with pytest.raises(eg.Error, match="Read them before the optimizer's step"):
            read()


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_logits_have_the_dropout_that_the_loss_had(tmp_path):
    model = eg.from_pretrained(
        write_llama(tmp_path), lora(target_modules=["lm_head", "v_proj"], lora_dropout=0.5)
    ).train()
    inputs = batch([8])
    outputs = model(**inputs)
    assert_close(torch.nn.functional.cross_entropy(outputs.logits[0, :-1], inputs["labels"][0, 1:]), outputs.loss)
    with pytest.raises(eg.Error, match="without labels"):
        outputs.logits.retain_grad()


def test_a_merged_adapter_needs_no_gradient(models):
    inputs = batch([8, 5])
    for model in models:
        model.merge_adapter()
    assert_close(*(model(**inputs).loss for model in models))


def test_a_first_call_inside_torchs_checkpoint(models):
    ids = batch([8])["input_ids"]
    assert_alike(
        models, lambda model: torch.utils.checkpoint.checkpoint(lambda: model(ids).logits, use_reentrant=False)
    )


def test_what_a_users_loss_function_reads_is_followed(models):
    schedule, weight, inputs = {"factor": 1.0}, torch.tensor(1.0), batch([8])
    for model in models:
        model.get_base_model().loss_function = lambda *given, **named: (
            schedule["factor"] * weight * ForCausalLMLoss(*given, **named)
        )
    for change in (lambda: None, lambda: schedule.update(factor=0.5), lambda: weight.mul_(3)):
        change()
        assert_alike(models, lambda model: model(**inputs).loss)


def test_packed_documents_stay_apart_in_eager_too(models):
    inputs = {"input_ids": batch([9])["input_ids"], "position_ids": torch.tensor([[0, 1, 2, 3, 0, 1, 2, 3, 4]])}
    with pytest.warns(UserWarning, match="in eager PyTorch"):
        assert_close(models[0](**inputs, output_hidden_states=True).logits, models[0](**inputs).logits)


def test_a_fallback_that_is_made_an_error_stays_one(models):
    for _ in range(2):
        with pytest.raises(UserWarning, match="in eager PyTorch"):
            models[0](**batch([4]), output_attentions=True)


@pytest.mark.parametrize(
    "extra", [{"return_dict": False}, {"num_items_in_batch": 5}, {"num_items_in_batch": torch.tensor(40)}]
)
def test_keywords_are_followed(extra, models):
    inputs = batch([8, 5]) | extra
    assert_alike(models, lambda model: model(**inputs)[0])


def test_the_cache_that_a_call_returns_by_default_works(models):
    ids = batch([9])["input_ids"]

    @torch.no_grad()
    def decoded(model):
        return model(ids[:, -1:], past_key_values=model(ids[:, :-1]).past_key_values).logits

    assert_close(*map(decoded, models))


def scale_lora(model):
    model.get_base_model().model.layers[0].mlp.up_proj.scaling["default"] = 7.0


def replace_a_weight(model):
    model.get_base_model().model.layers[1].self_attn.v_proj.base_layer.weight = torch.nn.Parameter(
        torch.eye(16, 32), False
    )


CHANGES = {
    "a scale": scale_lora,
    "a weight": replace_a_weight,
    "a norm in place": lambda model: model.get_base_model().model.norm.weight.data.mul_(2),
    "an epsilon": lambda model: setattr(model.get_base_model().model.norm, "variance_epsilon", 0.5),
    "a frozen factor": lambda model: next(iter(trained(model).values())).requires_grad_(False),
    "a thawed weight": lambda model: model.get_base_model().model.layers[0].mlp.up_proj.base_layer.requires_grad_(),
    "a layer less": lambda model: model.get_base_model().model.layers.pop(1),
    "the config": lambda model: setattr(model.config, "num_hidden_layers", 1),
    "checkpointing": lambda model: model.train().gradient_checkpointing_enable(),
    "the dtype": lambda model: model.double(),
}


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.sampled(4)
def test_a_change_after_the_first_call_is_followed(name, models):
    inputs = batch([8, 5])
    models[0](**inputs)
    for model in models:
        CHANGES[name](model)
    assert_alike(models, lambda model: model(**inputs, use_cache=False).loss)


def test_a_patch_after_the_first_call_is_followed(models, monkeypatch):
    inputs = batch([8])
    models[0](**inputs)
    monkeypatch.setattr(hf.models.llama.modeling_llama, "rotate_half", lambda x: x)
    assert_alike(models, lambda model: model(**inputs).loss)


def with_a_hook(model, inputs):
    with model.get_base_model().model.layers[0].mlp.register_forward_hook(lambda _, __, y: y * 3):
        return model(**inputs).loss


def with_a_hook_on_the_head(model, inputs):
    with model.get_output_embeddings().register_forward_hook(lambda _, __, y: y * 3):
        return model(**inputs).loss


def with_a_branch(model, inputs):
    usual = hf.models.llama.modeling_llama.LlamaMLP.forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            hf.models.llama.modeling_llama.LlamaMLP, "forward", lambda *x: usual(*x) * (1 + (x[1].sum().item() > 0))
        )
        return model(**inputs).loss


def with_a_square_mask(model, inputs):
    return model(**inputs | {"attention_mask": torch.zeros(2, 1, 8, 8)}).loss


UNSERVED = {
    "output_attentions": lambda model, inputs: model(**inputs, output_attentions=True).attentions[1].square(),
    "output_hidden_states": lambda model, inputs: model(**inputs, output_hidden_states=True).hidden_states[1].mean(),
    "'layers.0.mlp' has a hook": with_a_hook,
    "'lm_head' has a hook": with_a_hook_on_the_head,
    "branches on the values": with_a_branch,
    "argument 'attention_mask'": with_a_square_mask,
    "a cache": lambda model, inputs: model(**inputs, use_cache=True).past_key_values.layers[1].keys.mean(),
    "up to 1024 rows of 256 tokens": lambda model, _: model(torch.arange(300)[None] % 90).logits.mean(),
    "positions below 256": lambda model, inputs: model(**inputs, position_ids=torch.arange(300, 308)[None]).loss,
    "fewer than two tokens": lambda model, inputs: model(inputs["input_ids"][:, :1]).logits.mean(),
}


@pytest.mark.parametrize("reason", UNSERVED)
@pytest.mark.sampled(4)
def test_what_no_plan_serves_runs_in_eager_and_says_so_once(reason, models):
    inputs = batch([8, 5])
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_alike(models, lambda model: UNSERVED[reason](model, inputs))
    assert len(said) == 1 and re.search(f"in eager PyTorch.*{reason}", str(said[0].message))
    assert_alike(models, lambda model: model(**inputs).loss)


WIDE = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 6, "max_position_embeddings": 1024}


def least_limit(base, inputs):
    with pytest.raises(eg.Error, match="needs a memory_limit of at least") as refusal:
        eg.from_pretrained(base, lora(), memory_limit=1)(**inputs)
    return int(re.search(r"at least (\d+) bytes", str(refusal.value))[1])


@pytest.mark.slow
def test_under_the_least_limit_waiting_calls_make_room_and_eager_is_refused(tmp_path):
    base, inputs, others = write_llama(tmp_path, **WIDE), batch([512] * 4), batch([512] * 4)
    models = pair(base, memory_limit=least_limit(base, inputs))

    def compute(model):
        losses = [model(**each).loss for each in (inputs, others)]
        assert len(waiting_calls()) <= 1
        return losses[0] * losses[1]

    gc.collect()
    assert_alike(models, compute, atol=1e-3)
    with pytest.warns(UserWarning), pytest.raises(eg.Error, match=r"output_attentions.*more than the memory_limit"):
        models[0](**inputs, output_attentions=True)
    with torch.no_grad(), pytest.raises(eg.Error, match=r"a cache.*more than the memory_limit"):
        models[0](**inputs, use_cache=True, output_attentions=True)
    assert len(models[0](**batch([9]), output_attentions=True).attentions) == 6
