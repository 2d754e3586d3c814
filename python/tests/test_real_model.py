"""A trained model, whose scores are far less tame than random ones.

`FMHA_ACTIVATIONS` names a file for its q, k and v. The first run writes it, and later ones need no model, so a machine
with no network can replay them.
"""

import os
from pathlib import Path

import pytest
import torch

import fmha
from support import DEVICE, band, check, expected

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LAYERS = (0, 3, 15, 29)
TEXT = " ".join(f"On day {day} the lighthouse keeper counted {day * 7 % 23} ships." for day in range(1, 15))


@pytest.fixture(scope="module")
def model_and_tokenizer():
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("fmha.transformers")
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
        return model.to(DEVICE), transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    except OSError as error:
        pytest.skip(f"cannot load {MODEL}: {str(error).splitlines()[0]}")


def record(model, tokenizer):
    from transformers import AttentionInterface

    layers = {}

    def recording(module, *tensors, **options):
        if module.layer_idx in LAYERS:
            layers[module.layer_idx] = [tensor.transpose(1, 2).cpu() for tensor in tensors[:3]]
        return AttentionInterface()["sdpa"](module, *tensors, **options)

    AttentionInterface.register("recording", recording)
    model.set_attn_implementation("recording")
    with torch.no_grad():
        model.model(**tokenizer(TEXT, return_tensors="pt").to(DEVICE))
    return layers


@pytest.fixture(scope="module")
def activations(request):
    file = os.environ.get("FMHA_ACTIVATIONS")
    if file and Path(file).exists():
        return torch.load(file)
    layers = record(*request.getfixturevalue("model_and_tokenizer"))
    if file:
        torch.save(layers, file)
    return layers


@pytest.mark.parametrize("layer", LAYERS)
def test_real_activations(activations, layer):
    q, k, v = (tensor.to(DEVICE) for tensor in activations[layer])
    out, lse = expected(q, k, v, band(q.shape[1], k.shape[1], None, 0))
    check(fmha.attention(q, k, v, causal=True, return_lse=True), (out, lse))
    check(fmha.attention(q[:, -1:], k, v, return_lse=True), (out[:, -1:], lse[:, -1:]))


def test_greedy_generation_gives_the_stock_tokens(model_and_tokenizer):
    model, tokenizer = model_and_tokenizer
    prompts = ["The days of the week are Monday, Tuesday, Wednesday,", "1, 2, 3,"]
    batch = tokenizer(prompts, return_tensors="pt", padding=True).to(DEVICE)
    assert not batch["attention_mask"].all()
    texts = {}
    for implementation in ("sdpa", "fmha"):
        model.set_attn_implementation(implementation)
        texts[implementation] = tokenizer.batch_decode(model.generate(**batch, max_new_tokens=5, do_sample=False))
    assert texts["fmha"] == texts["sdpa"]
    assert "Thursday, Friday" in texts["fmha"][0]
