"""MHA and GQA layers: a step's prefills and decodes are one call."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm import _custom_ops
from vllm.config import VllmConfig
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionImpl,
    AttentionLayer,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.attention.backends.flash_attn import FlashAttentionBackend

from .._attention import attention
from .._devices import load_kernels
from .._types import AttentionKeywords
from ..compat._conventions import refuse
from ._common import FP8_CACHES, Capabilities, Schedules


@dataclass
class FmhaMetadata:
    """The tensors are vLLM's own buffers, which it refills before it replays a graph."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    causal: bool
    schedules: Schedules = field(default_factory=Schedules)


class FmhaBuilder(AttentionMetadataBuilder[FmhaMetadata]):
    # Lengths are read on the device, and a `max_query_len` that a replay exceeds costs only time.
    _cudagraph_support = AttentionCGSupport.ALWAYS

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        refuse(rswa_window=vllm_config.model_config.rswa_window is not None)
        load_kernels(device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> FmhaMetadata:
        step = common_attn_metadata
        refuse(dynamic_causal=isinstance(step.causal, Tensor))
        return FmhaMetadata(
            step.num_actual_tokens, int(step.max_query_len), step.query_start_loc, step.seq_lens,
            step.block_table_tensor, step.slot_mapping, step.causal,
        )  # fmt: skip


class FmhaImpl(AttentionImpl[FmhaMetadata]):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        self.num_heads, self.head_size, self.num_kv_heads = num_heads, head_size, num_kv_heads
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self._has_cache = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self._options: AttentionKeywords = {
            "scale": self.scale,
            "softcap": logits_soft_cap or None,
            # `causal` cuts off its right side.
            "band": None if sliding_window is None else (sliding_window - 1, sliding_window - 1),
        }
        lacks = (sinks is None, alibi_slopes is None)
        self._kind = (num_heads, head_size, num_kv_heads, kv_cache_dtype, *lacks, *self._options.values())

    def do_kv_cache_update(
        self, layer: AttentionLayer, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if self._has_cache:
            _custom_ops.reshape_and_cache_flash(
                key, value, *self._pages(kv_cache), slot_mapping, self.kv_cache_dtype, layer._k_scale, layer._v_scale
            )

    def forward(
        self,
        layer: AttentionLayer,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: FmhaMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        refuse(output_scale=output_scale is not None, output_block_scale=output_block_scale is not None)
        if (step := attn_metadata) is None:
            # vLLM is measuring the model's memory, and has no cache yet.
            return output.zero_()
        options = self._options | {
            "alibi_slopes": self.alibi_slopes,
            "cu_seqlens_q": step.query_start_loc,
            "max_seqlen_q": step.max_query_len,
            "schedule": step.schedules.of(self, self._kind),
            "out": output,
        }
        if self.sinks is not None:
            options["sink"] = self.sinks.float()
        if not self._has_cache:
            options |= {"cu_seqlens_k": step.query_start_loc, "max_seqlen_k": step.max_query_len}
        else:
            options |= {"causal": step.causal, "page_table": step.block_table, "kv_lens": step.seq_lens}
            if self.kv_cache_dtype in FP8_CACHES:
                kv_cache = kv_cache.view(torch.float8_e4m3fn)
                # vLLM may have one scale for all heads, and may change it between the replays of a graph.
                scales = torch.stack([scale.expand(self.num_kv_heads) for scale in (layer._k_scale, layer._v_scale)])
                options["k_scale"], options["v_scale"] = scales.unbind()
            key, value = self._pages(kv_cache)
        return attention(query, key, value, **options)

    def _pages(self, kv_cache: Tensor) -> tuple[Tensor, ...]:
        """Views of K and V in `[pages, kv_heads, page_size, 2 * dim]`."""
        return kv_cache.transpose(1, 2).chunk(2, -1)


class FmhaBackend(Capabilities):
    forward_includes_kv_cache_update = False
    # KV connectors know this layout.
    get_kv_cache_shape = staticmethod(FlashAttentionBackend.get_kv_cache_shape)
    get_kv_cache_stride_order = staticmethod(FlashAttentionBackend.get_kv_cache_stride_order)

    @staticmethod
    def get_builder_cls() -> type[FmhaBuilder]:
        return FmhaBuilder

    @staticmethod
    def get_impl_cls() -> type[FmhaImpl]:
        return FmhaImpl

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size % 8 == 0 and head_size <= 512

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *_: Any
    ) -> str | None:
        return "an FP8 head must be a multiple of 16" if kv_cache_dtype in FP8_CACHES and head_size % 16 else None

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in list(AttentionType)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True
