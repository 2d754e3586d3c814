"""Recognises transformers' stock masks without their values, which take time for every pair of a query and a key."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils as masking
from transformers.utils.import_utils import is_tracing

from .._attention import UNBOUNDED
from .._types import AttentionKeywords


class Band(NamedTuple):
    """The query at position `p` sees the keys from `p - left` to `p + right`."""

    left: int = UNBOUNDED
    right: int = UNBOUNDED

    @staticmethod
    def causal(window: int | None) -> "Band":
        return Band(UNBOUNDED if window is None else window - 1, 0)

    def is_unbounded(self) -> bool:
        return self.left == UNBOUNDED and self.right == UNBOUNDED

    def keywords(self) -> AttentionKeywords:
        if self.right == 0:
            return {"causal": True} if self.left == UNBOUNDED else {"window": self.left + 1}
        return {} if self.is_unbounded() else {"band": (self.left, self.right)}


class Pattern(NamedTuple):
    """A query sees a key if every part of this lets it."""

    band: Band
    kept: Tensor | None
    """`[batch, keys]`: false for padding."""
    chunk: int | None = None
    origins: Tensor | None = None
    """`[batch]`: the position at which each sequence's first chunk starts, after its left padding."""


def recognise(
    batch: int,
    keys: int,
    kv_offset: int,
    function: Callable[..., Tensor],
    padding: Tensor | None,
    device: torch.device,
    hints: dict[str, Any],
) -> Pattern | None:
    """`hints` are the other arguments of transformers' `sdpa_mask`."""
    kept = None
    if padding is not None:
        kept = padding[:, kv_offset : kv_offset + keys].bool()
        kept = pad(kept, (0, keys - kept.shape[1])).expand(batch, -1)
    if function is masking.causal_mask_function:
        return Pattern(Band.causal(None), kept)
    if function is masking.bidirectional_mask_function:
        return Pattern(Band(), kept)
    if (size := hints.get("local_size")) is None:
        return None

    def is_made_by(make: Callable[..., object], skip: str, setting: str, *others: Tensor) -> bool:
        if not torch.compiler.is_dynamo_compiling():
            return _same(function, make(size, *others))
        # Dynamo cannot look into a closure. transformers lets SDPA skip only a mask that nothing is laid over.
        settings = [it for it in ("sliding_window", "attention_chunk_size") if getattr(config, it, None) == size]
        return bool(hints.get(skip)) and settings == [setting]

    config = hints.get("config")
    if is_made_by(masking.sliding_window_causal_mask_function, "allow_is_causal_skip", "sliding_window"):
        return Pattern(Band.causal(size), kept)
    if is_made_by(masking.sliding_window_bidirectional_mask_function, "allow_is_bidirectional_skip", "sliding_window"):
        return Pattern(Band(size, size), kept)
    origins = (
        torch.zeros(batch, dtype=torch.long, device=device) if padding is None else (padding.cumsum(1) == 0).sum(1)
    )
    if is_made_by(masking.chunked_causal_mask_function, "allow_is_causal_skip", "attention_chunk_size", origins):
        return Pattern(Band.causal(None), kept, size, origins)
    return None


def visible_keys(
    batch: int,
    queries: int,
    keys: int,
    q_offset: int | Tensor,
    kv_offset: int,
    function: Callable[..., Tensor],
    padding: Tensor | None,
    device: torch.device,
    hints: dict[str, Any],
) -> Pattern:
    """For a layer that takes no score modifiers: a band and padding, or a refusal."""
    pattern = recognise(batch, keys, kv_offset, function, padding, device, hints)
    if pattern is None or pattern.chunk is not None:
        raise NotImplementedError("fmha does not support chunks, packed sequences or bidirectional spans in this layer")
    return pattern


def _same(first: Any, second: Any) -> bool:
    """Whether two mask functions are the same code over the same values. transformers composes them from closures."""
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_same, first, second))
    if hasattr(first, "__code__") and hasattr(second, "__code__"):
        cells = [tuple(cell.cell_contents for cell in function.__closure__ or ()) for function in (first, second)]
        return first.__code__ is second.__code__ and _same(*cells)
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return not is_tracing(first) and torch.equal(first, second)
    return isinstance(first, int) and isinstance(second, int) and first == second
