"""The attention layer: the model's own projections, and fmha's calls between them."""

from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling
from transformers.utils.versions import require_version

from ... import append, compress, index_topk, norm_rope, sparse_attention
from ..._types import SparseKeywords
from ...compat._conventions import refuse
from .._layer import HARMLESS
from ._cache import Pools
from ._step import Step

# Earlier releases lay out the layer, its cache and its RoPE tables otherwise.
require_version("transformers>=5.27", "fmha's DeepSeek-V4 replaces the inside of its layer.")


class FusedAttention(modeling.DeepseekV4Attention):  # type: ignore[misc]
    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: dict[str, tuple[Tensor, Tensor]],
        position_ids: Tensor,
        attention_mask: dict[str, object],
        cache: Cache | None = None,
        output_attentions: bool | None = None,
        **others: Any,
    ) -> tuple[Tensor, None]:
        refuse(dropout=self.training and self.attention_dropout != 0, output_attentions=bool(output_attentions))
        refuse(**{name: given is not None for name, given in others.items() if name not in HARMLESS})
        step = attention_mask["sliding_attention"]
        if not isinstance(step, Step):
            raise NotImplementedError("a DeepSeek-V4 that fmha has patched takes only a 2D attention_mask")
        if hidden_states.dtype != torch.bfloat16:
            raise NotImplementedError(f"fmha's DeepSeek-V4 runs in bfloat16, not in {hidden_states.dtype}")
        pools = Pools.of(cache, self.layer_idx)
        pools.advance(step)

        # The model has made a row of the table for each token.
        if self.rope_layer_type not in step.rope_tables:
            step.rope_tables[self.rope_layer_type] = step.packed(_table(*position_embeddings[self.rope_layer_type]))
        rope_table = step.rope_tables[self.rope_layer_type]
        positions = torch.arange(len(rope_table), dtype=torch.int32, device=rope_table.device)

        x = step.packed(hidden_states)
        latent = self.q_a_norm(self.q_a_proj(x))
        q = self.q_b_proj(latent).unflatten(1, (self.num_heads, self.head_dim))
        q = norm_rope(q, positions, rope_table, eps=self.q_b_norm.variance_epsilon)

        no_rows = q.new_empty(step.batch, 0, 1, self.head_dim)
        window = pools.ring("window", self.sliding_window + max(step.length, pools.recorded), step.past_lens, no_rows)
        slots = step.rows // step.length * window.shape[1] + step.positions % window.shape[1]
        append(
            window, self.kv_proj(x)[:, None], slots.int(), positions=positions, rope_table=rope_table,
            eps=self.kv_norm.variance_epsilon, weight=_aligned(self.kv_norm.weight),
        )  # fmt: skip

        options: SparseKeywords = {
            "window": self.sliding_window, "kv_lens": step.kv_lens, "cu_seqlens_q": step.cu_seqlens_q,
            "max_seqlen_q": step.length, "scale": self.scaling, "sink": self.sinks.float(), "positions": positions,
            "rope_table": rope_table,
            # A table that names one page throughout makes it a ring.
            "page_table": _own_pages(step, -(-pools.capacity() // window.shape[1])),
        }  # fmt: skip
        if (compressor := self.compressor) is not None:
            options["extra_k"] = _compress(compressor, "entries", x, step, pools)
            options["extra_page_table"] = _own_pages(step, 1)
            if (indexer := compressor.indexer) is None:
                options["compress_ratio"] = compressor.compress_rate
            else:
                index_q = indexer.q_b_proj(latent).unflatten(1, (indexer.num_heads, indexer.head_dim))
                options["extra_indices"] = index_topk(
                    norm_rope(index_q, positions, rope_table, eps=None), _compress(indexer, "keys", x, step, pools),
                    indexer.scorer.weights_proj(x), indexer.index_topk, kv_lens=step.kv_lens,
                    cu_seqlens_q=step.cu_seqlens_q, max_seqlen_q=step.length,
                )  # fmt: skip

        out = sparse_attention(q, window, **options)
        # After a prompt, most of the ring is no longer needed.
        pools.ring("window", self.sliding_window + pools.recorded, step.kv_lens, no_rows)
        groups = out.flatten(1).unflatten(1, (self.config.o_groups, -1))
        return step.padded(self.o_b_proj(self.o_a_proj(groups).flatten(1))), None


def _compress(
    module: modeling.DeepseekV4Compressor | modeling.DeepseekV4Indexer, name: str, x: Tensor, step: Step, pools: Pools
) -> Tensor:
    """Writes the entries that `x` completes, and returns their pool."""
    ratio, kv, gate = module.compress_rate, module.kv_proj(x), module.gate_proj(x)
    pool = pools.pool(name, ratio, x.new_empty(step.batch, 0, 1, module.head_dim))
    terms = ratio * kv.shape[1] // module.head_dim
    no_rows = x.new_empty(step.batch, 0, 2 * kv.shape[1]).float()
    state = pools.ring(f"state of {name}", terms + pools.recorded, step.past_lens, no_rows)

    # An entry is rotated as the first of its tokens is, which may be of an earlier call. So the table has them all.
    size = pools.capacity()
    if pools.rope_table is None or len(pools.rope_table) != size:
        if size not in step.rope_tables:
            positions = torch.arange(size, device=x.device)[None]
            step.rope_tables[size] = _table(*module.rotary_emb(state, positions, "compress"))[0]
        pools.rope_table = step.rope_tables[size]
    compress(
        pool, kv, gate, _aligned(module.position_bias), state, compress_ratio=ratio, kv_lens=step.kv_lens,
        page_table=_own_pages(step, 1), rope_table=pools.rope_table, cu_seqlens_q=step.cu_seqlens_q,
        max_seqlen_q=step.length, eps=module.kv_norm.variance_epsilon, weight=_aligned(module.kv_norm.weight),
    )  # fmt: skip
    return pool


def _aligned(parameter: Tensor) -> Tensor:
    """In f32. One that is mapped from a checkpoint may start anywhere."""
    return parameter.to(torch.float32, copy=parameter.data_ptr() % 16 != 0)


def _table(cos: Tensor, sin: Tensor) -> Tensor:
    """transformers repeats each value for both channels of a pair."""
    return torch.cat([cos[..., ::2], sin[..., ::2]], -1).float()


def _own_pages(step: Step, width: int) -> Tensor:
    return torch.arange(step.batch, dtype=torch.int32, device=step.rows.device)[:, None].repeat(1, width)
