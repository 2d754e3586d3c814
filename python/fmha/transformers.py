"""Importing this module gives transformers `attn_implementation="fmha"`.

It serves causal, bidirectional and sliding-window layers, padded batches, softcaps and sinks. Other masks are refused.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils

from ._attention import attention
from ._types import AttentionKeywords
from .compat._conventions import refuse

__all__: list[str] = []


@dataclass
class _Packing:
    """The tokens of a padded batch that are no padding."""

    places: tuple[Tensor, ...]
    offsets: Tensor

    @classmethod
    def of(cls, kept: Tensor) -> "_Packing":
        return cls(kept.nonzero(as_tuple=True), pad(kept.sum(1).cumsum(0), (1, 0)).int())


@dataclass
class _Visible:
    """What a model hands its layers in place of a mask tensor. It is made once for all of them."""

    options: AttentionKeywords
    key_count: int
    """A static cache has room for more."""
    queries: _Packing | None = None
    keys: _Packing | None = None
    # transformers asks, and leaves alone a mask of four dimensions.
    ndim: ClassVar[int] = 4


def _mask(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., object] = masking_utils.causal_mask_function,
    attention_mask: Tensor | _Visible | None = None,
    local_size: int | None = None,
    **_: object,
) -> _Visible:
    if isinstance(attention_mask, _Visible):
        return attention_mask
    options = _pattern(mask_function, local_size)
    # Without a pattern, the queries may be of another sequence than the keys.
    key_count = int(q_offset + q_length - kv_offset) if options else kv_length
    if attention_mask is None:
        return _Visible(options, key_count)
    kept = attention_mask[:, kv_offset : kv_offset + key_count].bool()
    kept = pad(kept, (0, key_count - kept.shape[1]))
    if kept.all():
        return _Visible(options, key_count)
    if local_size is not None and pad(kept, (1, 1)).diff().sum(1).max() > 2:
        raise NotImplementedError("fmha does not support a sliding window over padding in the middle of a sequence")
    return _Visible(options, key_count, _Packing.of(kept[:, -q_length:]) if options else None, _Packing.of(kept))


def _pattern(function: Callable[..., object], size: int | None) -> AttentionKeywords:
    known: list[tuple[object, AttentionKeywords]] = [
        (masking_utils.causal_mask_function, {"causal": True}),
        (masking_utils.bidirectional_mask_function, {}),
    ]
    if size is not None:
        known.append((masking_utils.sliding_window_causal_mask_function(size), {"window": size}))
        known.append((masking_utils.sliding_window_bidirectional_mask_function(size), {"band": (size, size)}))
    for other, options in known:
        if _same(function, other):
            return options
    raise NotImplementedError("fmha does not support this mask: only causal, bidirectional and sliding-window ones")


def _same(first: Any, second: Any) -> bool:
    """Whether two mask functions are the same code over the same values. transformers composes them from closures."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if hasattr(first, "__code__") and hasattr(second, "__code__"):
        cells = [tuple(cell.cell_contents for cell in function.__closure__ or ()) for function in (first, second)]
        return first.__code__ is second.__code__ and _same(*cells)
    return isinstance(first, int) and isinstance(second, int) and first == second


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    refuse(
        dropout=dropout != 0,
        output_attentions=bool(others.get("output_attentions")),
        **{name: others.get(name) is not None for name in ("position_bias", "head_mask", "cu_seq_lens_q")},
    )
    visible = _unmasked(module, key.shape[2], others) if attention_mask is None else attention_mask
    if not isinstance(visible, _Visible):
        raise NotImplementedError("fmha does not support a prepared mask: pass a 2D attention_mask, or none")
    q, k, v = query.transpose(1, 2), *(tensor.transpose(1, 2)[:, : visible.key_count] for tensor in (key, value))
    options = visible.options | {"scale": scaling, "softcap": softcap, "sink": None if s_aux is None else s_aux.float()}
    if keys := visible.keys:
        k, v = k[keys.places], v[keys.places]
        options |= {"cu_seqlens_k": keys.offsets.to(q.device), "max_seqlen_k": visible.key_count}
    if not (queries := visible.queries):
        return attention(q, k, v, **options), None
    options |= {"cu_seqlens_q": queries.offsets.to(q.device), "max_seqlen_q": q.shape[1]}
    out = q.new_zeros([*q.shape[:-1], v.shape[-1]])
    out[queries.places] = attention(q[queries.places], k, v, **options)
    return out, None


def _unmasked(module: torch.nn.Module, key_count: int, arguments: dict[str, Any]) -> _Visible:
    """Models that make no mask, as vision towers do, describe it in arguments and attributes."""
    causal, window = arguments.get("is_causal"), arguments.get("sliding_window")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    refuse(sliding_window=window is not None and not causal)
    return _Visible({"causal": bool(causal), "window": window}, key_count)


AttentionInterface.register("fmha", _attend)
AttentionMaskInterface.register("fmha", _mask)
