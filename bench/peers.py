"""Other libraries' attention. Each is imported at its first call, so that one which is missing fails alone."""

import functools
import importlib
import importlib.util
import site
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

from .workload import Call, Inputs

SDPA_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "fa2": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
}
FLASHMLA_FEWEST_HEADS = 64
MLA_VALUES = 512
"""The leading channels of an MLA key, which serve as its value."""


def is_blackwell(x: Inputs) -> bool:
    """Whether the inputs lie on a GPU of the B200's family, where the peers for Hopper do not run."""
    return x["q"].is_cuda and torch.cuda.get_device_capability(x["q"].device)[0] == 10


def is_installed(module: str) -> bool:
    package = module.rpartition(".")[0]
    return (not package or is_installed(package)) and importlib.util.find_spec(module) is not None


def uses_fa4(x: Inputs) -> bool:
    """On Blackwell it is the peer to beat, so its absence is reported. Elsewhere it counts only if it is installed."""
    return is_blackwell(x) or is_installed("flash_attn.cute")


@functools.cache
def fa4() -> ModuleType:
    # Its compiler is found through a .pth file, and Python reads none in a folder of PYTHONPATH.
    compiler = importlib.util.find_spec("nvidia_cutlass_dsl")
    for folder in compiler.submodule_search_locations or () if compiler else ():
        site.addsitedir(str(Path(folder).parent))
    return importlib.import_module("flash_attn.cute")


def fa4_latent(q: Tensor, kv: Tensor) -> dict[str, Tensor | None]:
    """FlashAttention-4 takes apart the channels that serve as values too, and those of RoPE, if there are any."""
    has_rope = q.shape[-1] > MLA_VALUES
    rope = {name: tensor[..., MLA_VALUES:] if has_rope else None for name, tensor in (("q", q), ("k", kv))}
    return rope | {"qv": q[..., :MLA_VALUES], "v": kv[..., :MLA_VALUES]}


def sdpa(backend: str, x: Inputs, causal: bool) -> Call:
    q, k, v = (x[name].transpose(1, 2) for name in "qkv")

    def call() -> Tensor:
        with sdpa_kernel(SDPA_BACKENDS[backend]):
            is_gqa = q.shape[1] != k.shape[1]
            out = scaled_dot_product_attention(q, k, v, x.get("bias"), is_causal=causal, enable_gqa=is_gqa)
        return out.transpose(1, 2)

    return call


def flash_attention_3(x: Inputs, causal: bool) -> Call:
    def call() -> Tensor:
        from fa3_fwd_interface import flash_attn_func

        # 0 lets it choose, which only helps in decode.
        splits = 0 if x["q"].shape[1] == 1 else 1
        return output(flash_attn_func(x["q"], x["k"], x["v"], causal=causal, num_splits=splits))

    return call


def flash_attention_4(x: Inputs, causal: bool, window: int = 0) -> Call:
    # Unless it may choose the splits, it makes none.
    options = {"causal": causal, "num_splits": 0, "window_size": (window - 1, 0) if window else (None, None)}
    return lambda: output(fa4().flash_attn_func(x["q"], x["k"], x["v"], **options))


def flash_attention_4_sparse(x: Inputs, kv: Tensor, indices: Tensor) -> Call:
    """One sequence's lists, over bf16 rows."""
    options = {"gather_kv_indices": indices, "learnable_sink": x.get("sink"), "num_splits": 0}
    return lambda: output(fa4().flash_attn_func(**fa4_latent(x["q"], kv[None]), **options))


def flex_attention(x: Inputs, window: int) -> Call:
    q, k, v = (x[name].transpose(1, 2) for name in "qkv")
    return lambda: _compiled_flex(q.shape[2], window)(q, k, v, enable_gqa=q.shape[1] != k.shape[1]).transpose(1, 2)


@functools.cache
def _compiled_flex(tokens: int, window: int) -> Callable[..., Tensor]:
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    def visible(_batch: Tensor, _head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (key > query - window)

    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    return functools.partial(compiled, block_mask=create_block_mask(visible, None, None, tokens, tokens, device="cuda"))


def flex_attention_with_bias(x: Inputs) -> Call:
    from torch.nn.attention.flex_attention import flex_attention

    q, k, v = (x[name].transpose(1, 2) for name in "qkv")
    bias = x["bias"].expand(*q.shape[:3], -1)

    def add(score: Tensor, *place: Tensor) -> Tensor:
        return torch.where(bias[place], score, -torch.inf) if bias.dtype == torch.bool else score + bias[place]

    compiled: Callable[..., Any] = torch.compile(flex_attention, dynamic=False)
    return lambda: compiled(q, k, v, lambda score, b, h, i, j: add(score, b, h, i, j)).transpose(1, 2)


def flashmla_prefill(x: Inputs, kv: Tensor, indices: Tensor, lens: Tensor | None = None) -> Call:
    q, sink = _padded_heads(x)
    q, indices = q[0], indices[0, :, None].contiguous()
    # Its current kernels are for Blackwell alone. They read neither V4's nor V3.2's caches, so other calls are legacy.
    legacy = not is_blackwell(x)

    def call() -> Tensor:
        from flash_mla import flash_mla_sparse_fwd

        results = flash_mla_sparse_fwd(q, kv, indices, 512**-0.5, attn_sink=sink, topk_length=lens, use_legacy=legacy)
        return output(results)[None, :, : x["q"].shape[2]]

    return call


def flashmla_decode(x: Inputs) -> Call:
    q, sink = _padded_heads(x)

    schedule = _flashmla_schedule()

    def call() -> Tensor:
        from flash_mla import flash_mla_with_kvcache

        results = flash_mla_with_kvcache(
            q, x["k"], None, None, 512, schedule(), is_fp8_kvcache=True, indices=x["indices"], attn_sink=sink,
            extra_k_cache=x["extra_k"], extra_indices_in_kvcache=x["extra_indices"], use_legacy=True, kv_format="V4",
        )  # fmt: skip
        return output(results)[:, :, : x["q"].shape[2]]

    return call


def flashmla_v32(x: Inputs) -> Call:
    q = pad(x["q"], (0, 0, 0, -x["q"].shape[2] % FLASHMLA_FEWEST_HEADS))

    def call() -> Tensor:
        from flash_mla import flash_mla_sparse_fwd, flash_mla_with_kvcache

        if x["k"].dtype == torch.bfloat16:
            rows, indices = x["k"].flatten(0, 1), x["indices"][0, :, None]
            return output(flash_mla_sparse_fwd(q[0], rows, indices, 576**-0.5, use_legacy=True))[None]
        results = flash_mla_with_kvcache(q, x["k"], None, None, 512, schedule(), indices=x["indices"], use_legacy=True)
        return output(results)[:, :, : x["q"].shape[2]]

    schedule = _flashmla_schedule()
    return call


def _flashmla_schedule() -> Callable[[], object]:
    """The first call fills it, outside the timed graph, as a server does once for all its layers."""

    def schedule() -> object:
        from flash_mla import get_mla_metadata

        return get_mla_metadata()[0]

    return functools.cache(schedule)


def _padded_heads(x: Inputs) -> tuple[Tensor, Tensor]:
    """`q` and the sink, padded as servers do for FlashMLA. The padding is not timed."""
    missing = FLASHMLA_FEWEST_HEADS - x["q"].shape[2]
    if missing <= 0:
        return x["q"], x["sink"]
    return pad(x["q"], (0, 0, 0, missing)), pad(x["sink"], (0, missing), value=-torch.inf)


def output(results: Tensor | tuple[Tensor, ...]) -> Tensor:
    return results if isinstance(results, Tensor) else results[0]
