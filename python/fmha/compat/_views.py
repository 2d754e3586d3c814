"""Attention over a cache that is read through other strides than it came with, so that it need not be copied."""

import math
from typing import Any, cast

from torch import Tensor

from .._attention import ATTENTION, _attend
from .._autocast import autocast
from .._operation import TENSOR, Operation, Options, Planned, Tensors
from .._types import AttentionKeywords, Result
from ._sequences import indices, own_pages, slots


class _OverViews(Operation):
    """The views are made inside the op, since a tracer knows neither where a tensor will lie nor what it shares."""

    def planned(self, tensors: Tensors, options: Options) -> Planned:
        lens, leftpad = (cast(Tensor, tensors.get(name)) for name in ("kv_lens", "leftpad"))
        caches = {name: cache for name in ("k", "v", "k_rope") if (cache := tensors.get(name)) is not None}
        views = _after_padding(caches, tensors.get("page_table"), lens, leftpad) | {"leftpad": None}
        planned = ATTENTION.planned(tensors | views, options)
        return planned._replace(launch=lambda tensors: planned.launch(_given(tensors | views)))


_OVER_VIEWS = _OverViews(
    "attention_over_views",
    "q k v out lse",
    "out lse row_max",
    {name: kind for name, kind in AttentionKeywords.__annotations__.items() if name not in ("band", "schedule")}
    | {"band_left": int | None, "band_right": int | None, "leftpad": TENSOR},
)


def attention_over_views(
    q: Tensor, k: Tensor, v: Tensor | None, options: AttentionKeywords, leftpad: Tensor, with_lse: bool
) -> Result:
    """`attention` without each sequence's first `leftpad` keys."""
    q, k, v, q_rope = autocast((q, k, v, options.get("q_rope")), (k,))
    arguments: dict[str, Any] = {"q": q, "k": k, "v": v, "leftpad": leftpad, **options, "q_rope": q_rope}
    if (band := arguments.pop("band", None)) is not None:
        arguments["band_left"], arguments["band_right"] = band
    return _attend(_OVER_VIEWS, arguments, q, v, with_lse, False)


def _after_padding(caches: dict[str, Tensor], table: Tensor | None, lens: Tensor, leftpad: Tensor) -> Tensors:
    """The caches as pages of one token, at which a sequence can start anywhere, with their table and lengths."""
    k = caches["k"]
    table = own_pages(len(lens), k) if table is None else table
    capacity, steps = table.shape[1] * k.shape[1], _steps(k)
    if any(cache.shape[:2] != k.shape[:2] or _steps(cache) != steps for cache in caches.values()):
        raise ValueError("with `cache_leftpad`, the caches of K and V must have their pages and tokens in one order")
    count = (k.shape[0] - 1) * steps[0] + (k.shape[1] - 1) * steps[1] + 1 if k.numel() else 0
    views: Tensors = {
        name: cache.as_strided([count, 1, *cache.shape[2:]], [_unit(cache), _unit(cache), *cache.stride()[2:]])
        for name, cache in caches.items()
    }
    leftpad = leftpad.clamp(0, capacity)
    table = slots(k, table, own_pages(len(lens), k), leftpad[:, None] + indices(capacity, k), steps)
    return views | {"page_table": table, "kv_lens": (lens.clamp(0, capacity) - leftpad).clamp(min=0)}


def _strides(tensor: Tensor) -> list[int]:
    """That of a single element means nothing, and counts as 0."""
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def _unit(cache: Tensor) -> int:
    """The longest stride that reaches every token."""
    return math.gcd(*_strides(cache)[:2]) or 1


def _steps(cache: Tensor) -> tuple[int, int]:
    """The strides of pages and tokens, in units."""
    page, token, *_ = _strides(cache)
    return page // _unit(cache), token // _unit(cache)


def _given(tensors: Tensors) -> Tensors:
    return {name: tensor for name, tensor in tensors.items() if tensor is not None}
