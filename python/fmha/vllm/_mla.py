"""MLA layers. vLLM does the projections, and sends short queries to the latent cache and long ones to a prefill."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, AttentionLayer
from vllm.v1.attention.backends.mla.prefill.base import MLADimensions, MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

from .._attention import attention
from .._devices import load_kernels
from .._types import AttentionKeywords
from ..compat._conventions import refuse
from ._common import FP8_CACHES, Capabilities, Schedules


@dataclass
class FmhaMLADecode(MLACommonDecodeMetadata):
    query_start_loc: Tensor
    max_query_len: int
    schedules: Schedules = field(default_factory=Schedules)


class FmhaMLABuilder(MLACommonMetadataBuilder[MLACommonMetadata]):
    # vLLM reads the lengths of a prefill on the host.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN
    # Up to about this many queries, their wider products cost less than to project each cached key up.
    reorder_batch_threshold = 128

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        load_kernels(device)

    def _build_decode(
        self,
        block_table_tensor: Tensor,
        seq_lens_device: Tensor,
        query_start_loc_cpu: Tensor,
        query_start_loc_device: Tensor,
        **_: Any,
    ) -> FmhaMLADecode:
        longest = max(int(query_start_loc_cpu.diff().max()), 1)
        return FmhaMLADecode(block_table_tensor, seq_lens_device, None, query_start_loc_device, longest)


class FmhaMLAImpl(MLACommonImpl[MLACommonMetadata]):
    supports_pcp = False

    def __init__(self, **layer: Any) -> None:
        super().__init__(**layer)
        self.supports_quant_query_input = False
        # The layer chooses its prefill next, by a setting of its own. This way one flag selects both.
        settings = get_current_vllm_config().attention_config
        settings.mla_prefill_backend = settings.mla_prefill_backend or MLAPrefillBackendEnum.CUSTOM

    def forward_mqa(
        self, q: tuple[Tensor, Tensor], cache: Tensor, attn_metadata: MLACommonMetadata, layer: AttentionLayer
    ) -> tuple[Tensor, None]:
        step: FmhaMLADecode = attn_metadata.decode
        latent, rotary = q if self.head_size == 576 else (torch.cat(q, -1), None)
        out = attention(
            latent, cache.unsqueeze(2), q_rope=rotary, causal=True, scale=self.scale,
            k_scale=layer._k_scale.view(1) if self.kv_cache_dtype in FP8_CACHES else None,
            page_table=step.block_table, kv_lens=step.seq_lens,
            cu_seqlens_q=step.query_start_loc, max_seqlen_q=step.max_query_len,
            schedule=step.schedules.of(self, (self.num_heads, self.scale, self.kv_cache_dtype)),
        )  # fmt: skip
        # With a head of other than 576 channels, V is all of K.
        return out[..., : self.kv_lora_rank], None


class FmhaMLAPrefill(MLAPrefillBackend):
    get_name = staticmethod(Capabilities.get_name)

    @classmethod
    def supports_mla_dimensions(cls, mla_dimensions: MLADimensions) -> bool:
        k_dim, v_dim = mla_dimensions.qk_nope_head_dim + mla_dimensions.qk_rope_head_dim, mla_dimensions.v_head_dim
        return bool(k_dim == v_dim or (k_dim, v_dim) == (192, 128))

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        refuse(output_scale=output_scale is not None)
        step = self._prefill_metadata
        keys: AttentionKeywords = {"cu_seqlens_k": step.query_start_loc, "max_seqlen_k": step.max_query_len}
        return self._attend(q, k, v, return_softmax_lse, keys | {"causal": True, "out": out})

    def run_prefill_context_chunk(self, chunk_idx: int, q: Tensor, k: Tensor, v: Tensor) -> Any:
        chunks = self._prefill_metadata.chunked_context
        starts, longest = chunks.cu_seq_lens[chunk_idx], chunks.max_seq_lens[chunk_idx]
        return self._attend(q, k, v, True, {"cu_seqlens_k": starts, "max_seqlen_k": longest})

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, with_lse: bool, options: AttentionKeywords
    ) -> Tensor | tuple[Tensor, Tensor]:
        step = self._prefill_metadata
        options |= {"scale": self.scale, "cu_seqlens_q": step.query_start_loc, "max_seqlen_q": step.max_query_len}
        if not with_lse:
            return attention(q, k, v, **options)
        out, lse = attention(q, k, v, return_lse=True, **options)
        return out, lse.T.contiguous()


class FmhaMLABackend(Capabilities, MLACommonBackend):
    @staticmethod
    def get_builder_cls() -> type[FmhaMLABuilder]:
        return FmhaMLABuilder

    @staticmethod
    def get_impl_cls() -> type[FmhaMLAImpl]:
        return FmhaMLAImpl
