"""A mask as keywords of `attention`.

`key_ranges` holds each query's keys from its first to its last, so that blocks are skipped, and `bias` hides any in
between. Where the host may read values, it leaves out what hides nothing. A trace or a CUDA graph keeps both.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils as masking
from transformers.utils.import_utils import is_tracing

from .._types import AttentionKeywords
from ._patterns import Pattern

SLAB = 1 << 26
"""The most pairs of a query and a key that are evaluated at once, while looking for a mask's ranges."""


def of_pattern(
    pattern: Pattern, batch: int, queries: int, keys: int, end: int | Tensor, kv_offset: int, device: torch.device
) -> AttentionKeywords | None:
    """`end` is one past the last query's position among the keys. A static cache has more keys, and gives a tensor."""
    band, kept, chunk, origins = pattern
    keywords = band.keywords()
    if band.is_unbounded():
        end = keys
    elif isinstance(end, Tensor) or end != keys:
        # The kernels' last query faces their last key, so keys after that one must be hidden from all queries.
        if band.right != 0 or (not isinstance(end, Tensor) and end > keys):
            return None
        keywords["kv_lens"] = torch.zeros(batch, dtype=torch.int32, device=device).add_(end)

    if kept is not None:
        ranges = _ranges(kept[:, None])
        is_unbroken = is_whole = False
        if not is_tracing(kept):
            from_first_to_last = (ranges[..., 0] == 0) & (ranges[..., 1] >= end)
            is_unbroken, is_whole = torch.stack([_fills(kept[:, None], ranges), from_first_to_last.all()]).tolist()
        if not is_unbroken:
            keywords["bias"] = kept[:, None, None]
        if not is_whole:
            keywords["key_ranges"] = ranges

    if chunk is not None and origins is not None:
        if "key_ranges" not in keywords and kv_offset == 0:
            keywords["chunk"] = chunk
        else:
            # `chunk` counts from the first key, and the model from the first token that is no padding.
            positions = torch.arange(-queries, 0, device=device) + end
            starts = (positions - (positions + kv_offset - origins[:, None]) % chunk).int()
            outer = keywords.get("key_ranges")
            first, stop = (0, torch.full_like(starts, keys)) if outer is None else outer.unbind(-1)
            keywords["key_ranges"] = torch.stack([starts.clamp(min=first), stop.expand_as(starts)], -1)
    return keywords


def of_function(arguments: dict[str, Any]) -> AttentionKeywords:
    """Evaluates any mask, given as the arguments of transformers' `sdpa_mask`."""
    queries = arguments["q_length"]

    def rows(first: int, count: int) -> Tensor:
        part = {"q_offset": arguments["q_offset"] + first, "q_length": count, "allow_is_causal_skip": False}
        seen: Tensor = masking.sdpa_mask(**arguments | part)
        return seen

    if not is_tracing(torch.empty(0, device=arguments["device"])):
        step, ranges = max(1, SLAB // max(1, arguments["batch_size"] * arguments["kv_length"])), []
        for first in range(0, queries, step):
            seen = rows(first, min(step, queries - first))[:, 0]
            ranges.append(_ranges(seen))
            if not _fills(seen, ranges[-1]):
                break
        else:
            return {"key_ranges": torch.cat(ranges, 1)}
    return of_tensor(rows(0, queries))


def of_tensor(mask: Tensor) -> AttentionKeywords:
    """`[batch, heads, queries, keys]`: true for a visible key, or added to the scores, where the lowest value hides."""
    best = mask[:, 0] if mask.shape[1] == 1 else mask.amax(1)
    seen = best if mask.dtype == torch.bool else best > torch.finfo(mask.dtype).min
    return {"key_ranges": _ranges(seen), "bias": mask}


def _ranges(seen: Tensor) -> Tensor:
    """From the first to the last true key of each row."""
    seen = seen.to(torch.uint8)
    sees_any, start = seen.max(-1)
    stop = (seen.shape[-1] - seen.flip(-1).argmax(-1)) * sees_any
    return torch.stack([start, stop], -1).int()


def _fills(seen: Tensor, ranges: Tensor) -> Tensor:
    return (seen.sum(-1, dtype=torch.int32) == ranges[..., 1] - ranges[..., 0]).all()
