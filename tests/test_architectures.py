"""Real architectures at tiny sizes, for inference and as joint graphs."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from executorch.exir import ExecutorchBackendConfig, to_edge
from make_programs import Fn, R, call, infer, loose, train
from support import replay

import executorch_go as eg

SMALL = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
# The exporter has no out variant for the backward pass of fused attention.
SMALL["attn_implementation"] = "eager"
TEXT = {"vocab_size": 40, "max_position_embeddings": 16, **SMALL}


def tokens():
    return torch.randint(2, 40, (2, 6))


def images():
    return R(2, 3, 16, 16)


ARCHITECTURES = {
    "llama": (lambda: hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=1, use_cache=False, **TEXT)), tokens),
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False, tie_word_embeddings=False, **TEXT)), tokens),
    "bert": (lambda: hf.BertForTokenClassification(hf.BertConfig(**TEXT)), tokens),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(image_size=16, patch_size=8, **SMALL)), images),
    "resnet": (
        lambda: hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=4, hidden_sizes=[8, 8], depths=[1, 1])),
        images,
    ),
}


def check(folder):
    module = eg._load_for_executorch(folder / "model.pte", sorted(folder.glob("*.ptd")))
    replay(module, torch.load(folder / "calls.pt"))


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_inference(name, kept_export):
    build, sample = ARCHITECTURES[name]
    check(
        kept_export(name, lambda: infer(Fn(lambda s, x: s.net(x).logits, net=build().eval()), (sample(),), (sample(),)))
    )


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_joint_graph(name, kept_export):
    build, sample = ARCHITECTURES[name]

    def loss(s, x):
        logits = s.net(x).logits.flatten(0, -2)
        return F.cross_entropy(logits, torch.arange(len(logits)) % 2)

    check(kept_export(f"{name}-joint", lambda: train(Fn(loss, net=build().eval()), (sample(),), (sample(),))))


@pytest.mark.parametrize("reinplace", [False, True])
def test_decoder_with_a_kv_cache(reinplace, kept_export):
    def make():
        from transformers.integrations.executorch import TorchExportableModuleWithStaticCache

        net = hf.LlamaForCausalLM(hf.LlamaConfig(num_key_value_heads=1, **TEXT)).eval()
        sizes = {"batch_size": 1, "max_cache_len": 8}
        net.generation_config = hf.GenerationConfig(use_cache=True, cache_implementation="static", cache_config=sizes)
        model = Fn(
            lambda s, ids, at: s.net(input_ids=ids, cache_position=at), net=TorchExportableModuleWithStaticCache(net)
        )
        text = tokens()[:1]
        runs = [(text[:, at : at + 1].clone(), torch.tensor([at])) for at in range(6)]
        with torch.no_grad():
            logits = net(text, use_cache=False).logits
            edge = to_edge(torch.export.export(model, runs[0], strict=True), compile_config=loose())
        # Token by token, it must give what one pass over the whole text gives.
        recorded = [call(run, [logits[:, at : at + 1].clone()]) for at, run in enumerate(runs)]
        return edge.to_executorch(ExecutorchBackendConfig(run_reinplace_pass=reinplace)), recorded

    check(kept_export(f"kv-cache-{reinplace}", make))
