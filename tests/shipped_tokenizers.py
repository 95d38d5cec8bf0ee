"""Tiny tokenizers for the tests of `ship`."""

import string

import transformers as hf
from checkpoints import WORDS

MERGES = [("▁", "a"), ("▁", "b"), ("▁", "c"), ("▁", "W"), ("a", "b"), ("▁", "▁")]
_TOKENS = ["<unk>", "<s>", "</s>", "<end>", "▁", "\n", *map("".join, MERGES), *string.ascii_letters, *string.digits]
VOCABULARY = {token: number for number, token in enumerate([*_TOKENS, *string.punctuation][:WORDS])}


def llama_tokenizer(**options):
    """Its Metaspace puts a space before a text, and none after a special token."""
    return hf.LlamaTokenizer(vocab=dict(VOCABULARY), merges=MERGES, add_bos_token=True, **options)
