"""Each kind of DeepSeek-V4 layer, against a small, randomly initialised model from transformers."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import fmha
from support import DEVICE, check, ints

modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")

KINDS = ["sliding_attention", "heavily_compressed_attention", "compressed_sparse_attention"]
TOKENS, WINDOW, HCA_RATIO, TOPK, HEADS = 40, 12, 8, 4, 8


@pytest.fixture(scope="module")
def layers():
    """What each layer's attention was given, what it gave, and that result after the inverse RoPE."""
    config = modeling.DeepseekV4Config(
        vocab_size=32, hidden_size=64, moe_intermediate_size=16, n_routed_experts=2, num_experts_per_tok=1,
        num_hidden_layers=3, layer_types=KINDS, mlp_layer_types=["moe"] * 3, num_attention_heads=HEADS, q_lora_rank=32,
        o_groups=2, o_lora_rank=16, index_n_heads=2, index_topk=TOPK, sliding_window=WINDOW, initializer_range=0.1,
        compress_rates={KINDS[1]: HCA_RATIO, KINDS[2]: 4}, attn_implementation="eager",
    )  # fmt: skip
    torch.manual_seed(0)
    model, seen, stock = modeling.DeepseekV4Model(config).to(DEVICE).eval(), [], modeling.eager_attention_forward

    def recording(module, q, kv, _, mask, **options):
        q, kv = q.bfloat16(), kv.bfloat16()
        out, weights = stock(module, q.float(), kv.float(), kv.float(), mask, **options)
        theta = config.rope_theta if not seen else config.compress_rope_theta
        seen.append(SimpleNamespace(q=q.transpose(1, 2).contiguous(), rows=kv[0, 0, :, None], out=out, theta=theta))
        seen[-1].visible, seen[-1].sink = mask[0, 0] == 0, module.sinks.data
        return out, weights

    for layer in model.layers:
        layer.self_attn.sinks.data.normal_(2, 1)
        layer.self_attn.o_a_proj.register_forward_pre_hook(lambda _, x: setattr(seen[-1], "rotated", x[0]))
    with torch.no_grad(), mock.patch.object(modeling, "eager_attention_forward", recording):
        model(torch.randint(32, (1, TOKENS), device=DEVICE), use_cache=False)
    return dict(zip(KINDS, seen, strict=True))


def keys_of(kind, layer):
    """Only the indexer's choice is taken from the model's mask. The rest follows from positions."""
    k, entries = layer.rows[:TOKENS].unflatten(0, (-1, 4)), layer.rows[TOKENS:, None]
    if kind == "compressed_sparse_attention":
        window = ints(range(TOKENS))[:, None] - ints(range(WINDOW))
        chosen, indices = layer.visible[:, TOKENS:].float().topk(TOPK)
        assert chosen[-1].all()
        picked = indices.int().where(chosen > 0, -1)
        return {"k": k, "indices": window[None], "extra_k": entries, "extra_indices": picked[None]}
    keys = {"k": k, "window": WINDOW, "page_table": ints([range(len(k))]), "kv_lens": ints([TOKENS])}
    if kind == "heavily_compressed_attention":
        keys |= {"extra_k": entries, "compress_ratio": HCA_RATIO, "extra_page_table": ints([range(len(entries))])}
    return keys


@pytest.mark.parametrize("kind", KINDS)
def test_prefill(layers, kind):
    layer = layers[kind]
    check(fmha.sparse_attention(layer.q, sink=layer.sink, **keys_of(kind, layer)), [layer.out])


@pytest.mark.parametrize("kind", KINDS)
def test_decode_with_inverse_rope(layers, kind):
    layer = layers[kind]
    keys = {name: x[:, -1:] if "indices" in name else x for name, x in keys_of(kind, layer).items()}
    angles = torch.arange(TOKENS, device=DEVICE)[:, None] * layer.theta ** (-torch.arange(32, device=DEVICE) / 32)
    rope = {"positions": ints([[TOKENS - 1]]), "rope_table": torch.cat([angles.cos(), angles.sin()], 1)}
    out = fmha.sparse_attention(layer.q[:, -1:], sink=layer.sink, **keys, **rope)
    check(out, [layer.rotated.reshape(layer.q.shape)[:, -1:]])
