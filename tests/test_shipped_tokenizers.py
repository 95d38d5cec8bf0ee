"""The tokenizers that `ship` writes, in the library of ExecuTorch's runner, against those of training."""

import pytest
import transformers as hf
from pytorch_tokenizers import CppHFTokenizer
from shipped_tokenizers import MERGES, VOCABULARY, llama_tokenizer
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

import executorch_go as eg
from executorch_go._hf.ship import tokenizer
from executorch_go._native.messages import ExportBase

BASE = ExportBase(hub_name="", revision="", path="", config='{"model_type": "llama"}', generation_config="")
TEXTS = ["a cab", " a", "   a  b ", "a</s>b", "</s>a</s> b</s>", "<end>\n a<end> <end>b\n", "a\nb"]


def made_of(model=None, *, rstrip=False, **parts):
    core = Tokenizer(model or models.BPE(VOCABULARY, MERGES))
    for name, part in parts.items():
        setattr(core, name, part)
    core.add_special_tokens([AddedToken("<end>", rstrip=rstrip, normalized=False)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>")


def with_metaspace(**options):
    return made_of(pre_tokenizer=pre_tokenizers.Metaspace(**options), decoder=decoders.Metaspace(**options))


def as_phi3s():
    steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    return made_of(
        rstrip=True, normalizer=normalizers.Sequence(steps), decoder=llama_tokenizer().backend_tokenizer.decoder
    )


def as_qwens():
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    return hf.Qwen2Tokenizer(vocab={letter: number for number, letter in enumerate(letters)}, merges=[])


KINDS = {
    "llama": llama_tokenizer,
    "always": lambda: with_metaspace(prepend_scheme="always", split=True),
    "never": lambda: with_metaspace(prepend_scheme="never", split=False),
    "phi3": as_phi3s,
    "qwen": as_qwens,
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_runner_gets_the_tokens_of_training(kind, tmp_path):
    trained = KINDS[kind]()
    trained.save_pretrained(tmp_path / "source")
    found = tokenizer.read(tmp_path / "source", BASE)
    for name, content in found.files_for_runner("a").items():
        (tmp_path / name).write_bytes(content)
    runners, reread = CppHFTokenizer(), hf.AutoTokenizer.from_pretrained(tmp_path)
    runners.load(str(tmp_path / "tokenizer.json"))
    for text in TEXTS + ["a café"] * (kind == "qwen"):
        assert runners.encode(text, bos=1) == reread.encode(text) == trained.encode(text), text
    assert "".join(map(runners.decode, runners.encode("a cab be"))).lstrip() == "a cab be"
    assert found.differences_from(tmp_path, BASE) == []


@pytest.mark.parametrize(
    ("made", "message"),
    [
        (lambda: made_of(models.WordLevel(VOCABULARY, unk_token="<unk>")), "does not load there .*merges"),
        # The runner keeps only what a regular expression matches, whatever the behavior.
        (lambda: made_of(pre_tokenizer=pre_tokenizers.Split(Regex("[a-z]"), "isolated")), "it encodes"),
    ],
)
def test_what_the_runner_gets_wrong_is_refused(made, message, tmp_path):
    made().save_pretrained(tmp_path)
    with pytest.raises(eg.Error, match=message):
        tokenizer.read(tmp_path, BASE).files_for_runner("a")


def test_a_prompt_gets_no_end_token(tmp_path):
    trained = llama_tokenizer(add_eos_token=True)
    trained.save_pretrained(tmp_path / "source")
    files = tokenizer.read(tmp_path / "source", BASE).files_for_runner("a")
    (tmp_path / "tokenizer.json").write_bytes(files["tokenizer.json"])
    runners = CppHFTokenizer()
    runners.load(str(tmp_path / "tokenizer.json"))
    assert [*runners.encode("a cab", bos=1), trained.eos_token_id] == trained.encode("a cab")
