"""Arithmetic on lengths, offsets and page tables. It stays on their device, and no value there can make it stray."""

import torch
from torch import Tensor

from .._operation import require_tensor
from .._types import AttentionKeywords


def batch_of(x: Tensor, cu_seqlens: Tensor | None) -> int:
    return x.shape[0] if cu_seqlens is None else cu_seqlens.shape[0] - 1


def checked(name: str, tensor: Tensor, shape: list[int], like: Tensor, dtype: torch.dtype = torch.int32) -> Tensor:
    """For a tensor that the library will not see as it is, and that torch would broadcast or promote."""
    require_tensor(name, tensor)
    if tensor.dtype != dtype:
        raise TypeError(f"`{name}` must be {dtype}, not {tensor.dtype}")
    if list(tensor.shape) != shape or tensor.device != like.device:
        raise ValueError(f"`{name}` must be {shape} on {like.device}, not {list(tensor.shape)} on {tensor.device}")
    return tensor


def indices(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=torch.int32, device=like.device)


def own_pages(batch: int, like: Tensor) -> Tensor:
    """The table of a dense cache, which is a paged one with one page a sequence."""
    return indices(batch, like)[:, None]


def places(x: Tensor, cu_seqlens: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each token's sequence, and its index in that. They broadcast to `x`'s shape without heads and channels."""
    if cu_seqlens is None:
        return indices(x.shape[0], x)[:, None], indices(x.shape[1], x)[None]
    if cu_seqlens.shape[0] < 2 and x.shape[0] > 0:
        raise ValueError("there are tokens, but their `cu_seqlens` has no sequence")
    tokens = indices(x.shape[0], x)
    # On a GPU, Inductor searches a view from the start of its storage. The conversion makes a tensor of its own.
    started = torch.searchsorted(cu_seqlens.long(), tokens.long(), right=True)
    sequences = (started - 1).clamp(0, cu_seqlens.shape[0] - 2)
    return sequences, tokens - cu_seqlens[sequences]


def in_a_sequence(x: Tensor, cu_seqlens: Tensor) -> Tensor:
    tokens = indices(x.shape[0], x)
    return (tokens >= cu_seqlens[0]) & (tokens < cu_seqlens[-1])


def slots(cache: Tensor, table: Tensor, sequences: Tensor, positions: Tensor) -> Tensor:
    """`page * page_size + row` for each position; -1 past the end of its table, or on a bad page."""
    count, page_size = cache.shape[:2]
    columns = positions // page_size
    held = columns.clamp(0, table.shape[1] - 1)
    pages = table[sequences, held]
    is_valid = (columns == held) & (pages >= 0) & (pages < count)
    return (pages * page_size + positions % page_size).where(is_valid, -1).int()


def cut_to_used(
    q: Tensor, k: Tensor, options: AttentionKeywords, seqused_q: Tensor | None, seqused_k: Tensor | None
) -> tuple[Tensor, AttentionKeywords]:
    """A ragged call in which only the first `seqused` queries and keys of each sequence meet.

    Each sequence becomes three: what is used, the other queries with no key, and the other keys with no query.
    """
    cu_seqlens_q, cu_seqlens_k = options.get("cu_seqlens_q"), options.get("cu_seqlens_k")
    batch, options = batch_of(q, cu_seqlens_q), options.copy()
    if cu_seqlens_q is None:
        options["max_seqlen_q"] = q.shape[1]
        cu_seqlens_q, q = indices(batch + 1, q) * q.shape[1], q.flatten(0, 1)
        if (q_rope := options.get("q_rope")) is not None:
            options["q_rope"] = q_rope.flatten(0, 1)
    elif seqused_q is not None:
        # Their bound need not hold for the unused queries.
        options["max_seqlen_q"] = None
    cut = _end_of_used("q", cu_seqlens_q, seqused_q, batch, q)
    options["cu_seqlens_q"] = torch.cat([_interleaved(cu_seqlens_q[:-1], cut, cu_seqlens_q[1:]), cu_seqlens_q[-1:]])
    if cu_seqlens_k is not None:
        cut = _end_of_used("k", cu_seqlens_k, seqused_k, batch, q)
        options["cu_seqlens_k"] = torch.cat([_interleaved(cu_seqlens_k[:-1], cut, cut), cu_seqlens_k[-1:]])
        return q, options
    if k.shape[0] != batch:
        raise ValueError(f"`k` has {k.shape[0]} sequences, and `q` has {batch}")
    none = q.new_zeros([batch], dtype=torch.int32)
    lens = none + k.shape[1] if seqused_k is None else checked("seqused_k", seqused_k, [batch], q)
    options["kv_lens"] = _interleaved(lens, none, none)
    options["page_table"] = own_pages(3 * batch, q) // 3
    return q, options


def _end_of_used(side: str, cu_seqlens: Tensor, used: Tensor | None, batch: int, like: Tensor) -> Tensor:
    checked(f"cu_seqlens_{side}", cu_seqlens, [batch + 1], like)
    if used is None:
        return cu_seqlens[1:]
    return cu_seqlens[:-1] + checked(f"seqused_{side}", used, [batch], like).clamp(min=0).minimum(cu_seqlens.diff())


def _interleaved(*parts: Tensor) -> Tensor:
    return torch.stack(parts, 1).flatten()
