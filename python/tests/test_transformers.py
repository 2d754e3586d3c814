"""`attn_implementation="fmha"` against the stock attention, on small random models."""

import pytest
import torch

from support import DEVICE

transformers = pytest.importorskip("transformers")
pytest.importorskip("fmha.transformers")

SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 64, "initializer_range": 0.1, "pad_token_id": 0}
MASKS = {
    "none": [[1] * 12] * 2,
    "left": [[1] * 12, [0] * 5 + [1] * 7],
    "right": [[1] * 9 + [0] * 3, [1] * 12],
}
CONFIGS = {
    "llama": DECODER,
    "gemma2": DECODER | {"sliding_window": 4, "attn_logit_softcapping": 0.5},
    "gpt_oss": DECODER | {"sliding_window": 4, "num_local_experts": 1, "num_experts_per_tok": 1},
    "bert": SIZES | {"initializer_range": 0.1},
}


def make(kind, auto=transformers.AutoModel):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind])
    return auto.from_config(config, attn_implementation="fmha", dtype=torch.float16).to(DEVICE).eval()


def with_both(model, call):
    ours = call()
    model.set_attn_implementation("eager")
    return ours, call()


def inputs(padding):
    mask = torch.tensor(MASKS[padding], device=DEVICE)
    return {"input_ids": torch.randint(3, 64, mask.shape, device=DEVICE), "attention_mask": mask}


@pytest.mark.parametrize("padding", MASKS)
@pytest.mark.parametrize("kind", CONFIGS)
def test_hidden_states(kind, padding):
    model, batch = make(kind), inputs(padding)
    ours, stock = with_both(model, lambda: model(**batch).last_hidden_state[batch["attention_mask"].bool()])
    torch.testing.assert_close(ours, stock, atol=0.02, rtol=0.01)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_decoding_past_the_window(cache):
    model, batch = make("gemma2", transformers.AutoModelForCausalLM), inputs("left")
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    ours, stock = with_both(model, lambda: model.generate(**batch, **options).logits)
    torch.testing.assert_close(ours, stock, atol=0.02, rtol=0.01)


def test_other_masks_are_refused():
    model, tokens = make("llama"), inputs("none")["input_ids"]
    with pytest.raises(NotImplementedError, match="prepared mask"):
        model(tokens, attention_mask=torch.zeros(2, 1, 12, 12, device=DEVICE))
    two_sequences_a_row = torch.arange(6, device=DEVICE).repeat(2, 2)
    with pytest.raises(NotImplementedError, match="this mask"):
        model(tokens, position_ids=two_sequences_a_row, use_cache=False)
