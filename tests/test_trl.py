"""TRL's trainers and transformers' own follow plain PEFT's losses, and never fall back on eager."""

import datasets
import pytest
import torch
import transformers as hf
import trl
from checkpoints import batch
from shipped_tokenizers import llama_tokenizer
from support import ROOT, steps_in
from trl.trainer.utils import add_fused_lm_head
from twins import assert_alike, assert_close, lora, pair, trained, write_llama

pytestmark = pytest.mark.filterwarnings("error:executorch_go runs")
WORDS = "a cab is by the bay and we can abide a while".split()
TEXTS = [" ".join(WORDS[start:] + WORDS[: 2 * start % 5]) for start in range(8)]
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}</s>{% endgeneration %}{% else %}{{ m.content }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
COMMON = {
    "use_cpu": True,
    "max_steps": 4,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "learning_rate": 3e-3,
    "logging_steps": 1,
    "save_steps": 4,
    "disable_tqdm": True,
}


@pytest.fixture
def base(tmp_path):
    tokenizer = llama_tokenizer(pad_token="<unk>")
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(tmp_path / "base")
    return write_llama(tmp_path / "base")


def assert_train_alike(models, make_trainer, fields, tolerance=2e-3):
    logs = []
    for model in models:
        trainer = make_trainer(model)
        trainer.train()
        logs.append([entry[field] for entry in trainer.state.log_history for field in fields if field in entry])
    assert len(logs[0]) >= len(fields) and logs[0] == pytest.approx(logs[1], abs=tolerance, rel=tolerance)


def chat(text):
    return [{"role": "user", "content": text[::-1]}, {"role": "assistant", "content": text}]


SFT = {
    "defaults": ({}, {"text": TEXTS}),
    "float32": ({"bf16": False, "eval_strategy": "steps", "eval_steps": 2}, {"text": TEXTS}),
    "packing": ({"bf16": False, "packing": True, "max_length": 80}, {"text": TEXTS}),
    "padding_free": ({"bf16": False, "padding_free": True, "max_length": None}, {"text": TEXTS}),
    "assistant_only": ({"bf16": False, "assistant_only_loss": True}, {"messages": list(map(chat, TEXTS))}),
}


@pytest.mark.parametrize("name", SFT)
@pytest.mark.sampled(5)
def test_sft(name, base, tmp_path):
    (options, columns), models = SFT[name], pair(base)
    data = datasets.Dataset.from_dict(columns)

    def make_trainer(model):
        return trl.SFTTrainer(
            model, trl.SFTConfig(tmp_path / "out", **COMMON, **options), train_dataset=data, eval_dataset=data
        )

    fields = ["loss", "entropy", "grad_norm", "mean_token_accuracy", "eval_loss"]
    assert_train_alike(models, make_trainer, fields, tolerance=0.03 if name == "defaults" else 2e-3)


@pytest.mark.parametrize("is_new", [True, False])
@pytest.mark.slow
def test_dpo(is_new, base, tmp_path):
    """The reference of a new adapter is the base, and that of a trained one a frozen copy."""
    data = datasets.Dataset.from_dict(
        {"prompt": TEXTS, "chosen": [" a cab"] * 8, "rejected": [" by the bay we can"] * 8}
    )

    def make_trainer(model):
        return trl.DPOTrainer(model, args=trl.DPOConfig(tmp_path / "out", bf16=False, **COMMON), train_dataset=data)

    assert_train_alike(
        pair(base, lora(init_lora_weights=is_new)), make_trainer, ["loss", "rewards/margins", "grad_norm"]
    )


@pytest.mark.parametrize("has_own_loss", [False, True])
@pytest.mark.sampled(2)
def test_trainer_with_metrics(has_own_loss, base, tmp_path):
    data = [{name: each[0] for name, each in batch([9]).items()} for _ in range(8)]

    def own_loss(outputs, labels, num_items_in_batch):
        return torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:], label_smoothing=0.2)

    def make_trainer(model):
        return hf.Trainer(
            model,
            hf.TrainingArguments(tmp_path / "out", eval_strategy="steps", eval_steps=2, **COMMON),
            train_dataset=data,
            eval_dataset=data,
            compute_loss_func=own_loss if has_own_loss else None,
            compute_metrics=lambda seen: {"spread": seen.predictions.std().item()},
        )

    assert_train_alike(pair(base, lora(task_type="CAUSAL_LM")), make_trainer, ["loss", "eval_loss", "eval_spread"])


FIELDS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def test_trls_head_runs_on_a_plan_and_gives_what_it_would(tmp_path):
    config = hf.Gemma2Config(
        vocab_size=96,
        hidden_size=32,
        intermediate_size=48,
        head_dim=8,
        num_hidden_layers=1,
        final_logit_softcapping=0.3,
    )
    hf.Gemma2ForCausalLM(config).save_pretrained(tmp_path)
    models, inputs = pair(tmp_path), batch([9, 4]) | {"fused_lm_head": True}
    inputs["labels"][0, 1:] = models[1](inputs["input_ids"]).logits[0, :-1].argmax(-1)
    for model in models:
        add_fused_lm_head(model.get_base_model(), temperature=0.7, outputs=FIELDS)
    with torch.no_grad():
        ours, theirs = ({name: model(**inputs)[name] for name in FIELDS} for model in models)
    assert_close(ours, theirs)
    assert ours["is_top1"].any()
    assert steps_in(lambda: models[0](**inputs))["tiles"] and not steps_in(lambda: models[1](**inputs))

    weights = torch.randn(2, 8)
    assert_alike(models, lambda model: model(**inputs).log_probs * weights)
    assert_alike(models, lambda model: (outputs := model(**inputs)).log_probs + outputs.entropy * weights)


def test_a_trained_head_under_trl(base):
    models, inputs = pair(base, lora(modules_to_save=["lm_head"])), batch([9, 4]) | {"fused_lm_head": True}
    for model in models:
        add_fused_lm_head(model.get_base_model())
    assert_alike(models, lambda model: model(**inputs).loss)
    assert all(each.grad.any() for each in trained(models[0]).values())


@pytest.mark.slow
def test_the_example_follows_itself_with_pefts_line(base, tmp_path, monkeypatch):
    ours = (ROOT / "examples/sft.py").read_text().replace("max_steps=30", "max_steps=3")
    theirs = ours.replace("# model = peft.", "model = peft.").replace("model = executorch_go.", "# ")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["sft.py", str(base)])
    scopes = [{}, {}]
    for source, scope in zip((ours, theirs), scopes, strict=True):
        exec(source, scope)
    assert scopes[0]["result"].training_loss == pytest.approx(scopes[1]["result"].training_loss, rel=0.01)
    assert [bool(steps_in(lambda m=each["model"]: m(**batch([4])))) for each in scopes] == [True, False]
