"""Attention over dense, ragged, paged and sparse keys."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal, Unpack, overload

import torch
from torch import Tensor

from ._autocast import autocast, autocast_among
from ._operation import Operation, Tensors, default_of, require_tensor
from ._schedule import prepare_shared
from ._types import AttentionKeywords, Result, SparseKeywords, Unnormalised

UNBOUNDED = 1 << 32
"""A side of a band that reaches past any sequence."""

_BLANKS = {"out": 0.0, "lse": -math.inf, "row_max": -math.inf, "row_sum": 0.0}
"""Each result, and what it holds in a row that sees no key."""

_ATTENTION_KEYWORDS = AttentionKeywords.__annotations__
_SPARSE_KEYWORDS = SparseKeywords.__annotations__

ATTENTION = Operation(
    "attention",
    "q k v sink sink_bias kv_lens page_table cu_seqlens_q cu_seqlens_k k_scale v_scale out lse row_max row_sum"
    " causal window band_left band_right n_comp swa_len max_seqlen_k transposed_v"
    " scale softcap max_seqlen_q unnormalised splits batch_invariant arch",
    " ".join(_BLANKS),
    # The op takes a band as its two sides, and no schedule.
    {name: kind for name, kind in _ATTENTION_KEYWORDS.items() if name not in ("band", "schedule")}
    | {"band_left": int | None, "band_right": int | None, "transposed_v": bool, "unnormalised": bool},
)
SPARSE_ATTENTION = Operation(
    "sparse_attention",
    "q k indices sink topk_lens extra_k extra_indices extra_topk_lens"
    " kv_lens page_table extra_page_table cu_seqlens_q positions rope_table out lse row_max row_sum"
    " window compress_ratio scale softcap max_seqlen_q unnormalised splits batch_invariant arch",
    " ".join(_BLANKS),
    {name: kind for name, kind in _SPARSE_KEYWORDS.items() if name != "schedule"} | {"unnormalised": bool},
)


@overload
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[AttentionKeywords],
) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor | None = None, *, return_lse: Literal[True], **options: Unpack[AttentionKeywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor | None = None, *, unnormalised: Literal[True], **options: Unpack[AttentionKeywords]
) -> Unnormalised: ...
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor | None = None,
    *,
    return_lse: bool = False,
    unnormalised: bool = False,
    **options: Unpack[AttentionKeywords],
) -> Result:
    """Softmax attention in bf16 or f16, on torch's current stream. Outside autocast it copies no input.

    It waits for the GPU only to load a kernel, which `load_kernels` does ahead.

    Args:
        q: `[batch, tokens, heads, dim]`, or `[total, heads, dim]` with `cu_seqlens_q`.
        k: `[batch, tokens, kv_heads, dim]`; `[total, kv_heads, dim]` with `cu_seqlens_k`; or
            `[pages, page_size, kv_heads, dim]` with `page_table` and `kv_lens`, or with `page_indices`.
        v: Shaped like `k`; without it, K is V. A dense `v` may be a view whose tokens are contiguous.
        causal: Query `i` of `Tq` stands at `p = i + Tk - Tq`, and sees the keys `j <= p`.
        window: It sees `p - window < j <= p`.
        band: With `(left, right)` it sees `p - left <= j <= p + right`, cut at `p` if `causal`.
        chunk: It sees only the keys with `j // chunk == p // chunk`. This and the next two narrow the masks above.
        key_ranges: i32 `[batch, tokens, 2]`, or `[total, 2]`: it sees only `start <= j < stop`. Any values are safe.
        bias: `[batch, heads, tokens, keys]`, or `[heads, total, keys]`, where all but `keys` may be 1. In f32 or the
            type of `q` it is added to the scores, after any softcap. Minus infinity hides a key, as False does in bool.
        alibi_slopes: f32 `[heads]` or `[batch, heads]`. Adds `-slope * |p - j|` to the scores, after any softcap.
        scale: The factor of the scores; `1 / sqrt(dim)` unless given.
        softcap: Scores become `softcap * tanh(z / softcap)`.
        sink: f32 `[heads]`. `exp(sink)` joins the denominator, and is no part of `lse`.
        kv_lens: i32 `[batch]`: the keys of each dense or paged sequence.
        page_table: i32 `[batch, max_pages]`.
        page_offsets, page_indices, last_page_lens: i32, in place of `page_table` and `kv_lens`: lists in CSR form.
            Sequence `b` has the pages `page_indices[page_offsets[b] : page_offsets[b + 1]]`, and `last_page_lens[b]`
            keys in the last. `kv_lens` may stand in place of `last_page_lens`.
        cu_seqlens_q, cu_seqlens_k: i32 `[batch + 1]`: where each ragged sequence starts, and the last ends.
            Rows of no sequence are 0, with an `lse` of minus infinity; in `out` and `row_max` they stay as they are.
        clear_padding: Clears those rows in `out` and `row_max` too.
        return_lse: Returns `(out, lse)`. `lse` is f32, and shaped like `q` without its last dimension.
        out: Receives the result, which is shaped like `q` with the last dimension of `v`.
        max_seqlen_q, max_seqlen_k: A promise that no ragged sequence, and none in a page list, is longer, which can
            choose a faster kernel.
        k_scale, v_scale: f32 `[kv_heads]`: the factors of a `float8_e4m3fn` cache.
        q_scale: Likewise for a `float8_e4m3fn` `q` over such a cache, which asks for FP8 products and gives bf16.
        q_rope, k_rope: MLA's 64 rotary channels, beside a `q` or a `k` that has only the 512 latent ones. `dim` is then
            576. `k_rope` has the type of `k`, and goes with no `v`.
        n_comp, swa_len, sink_bias: The segmented mask, as in `fmha.dsv4`. `n_comp` selects it.
        unnormalised: Returns an `Unnormalised`.
        row_max: Shaped like `lse`; receives each row's largest score.
        splits: Split-KV: splits the keys into this many parts, instead of as many as fill the GPU.
        batch_invariant: Makes a row's bits independent of its place in the batch and of the other sequences.
        max_sms: Keeps the call to this many SMs, and leaves the others to other streams, such as for communication.
        schedule: A `Schedule` that the layers of one step share, so that only the first of them plans.
        arch: Runs the kernels of `sm80`, `sm90` or `sm100`. Those of `sm80` run on every supported GPU.
    """
    require_tensor("q", q)
    _refuse_unknown("attention", options, _ATTENTION_KEYWORDS)
    inputs = (q, k, v, options.get("q_rope"), options.get("k_rope"))
    cache = options.get("kv_lens") is not None or options.get("page_indices") is not None
    q, k, v, options["q_rope"], options["k_rope"] = autocast(inputs, (k if cache else None, options.get("out")))
    arguments: dict[str, Any] = {"q": q, "k": k, "v": v, "unnormalised": unnormalised, **options}
    if isinstance(bias := options.get("bias"), Tensor) and bias.dtype not in (torch.float32, q.dtype):
        arguments["bias"] = autocast_among((bias,), (q.dtype,))[0]
    if (band := arguments.pop("band", None)) is not None:
        arguments["band_left"], arguments["band_right"] = band
    if isinstance(v, Tensor) and v.dim() == 4 and v.stride(3) != 1 and v.stride(1) == 1:
        arguments["v"], arguments["transposed_v"] = v.permute(0, 2, 3, 1), True
    return _attend(ATTENTION, arguments, q, v, return_lse, unnormalised)


@overload
def sparse_attention(
    q: Tensor,
    k: Tensor,
    indices: Tensor | None = None,
    *,
    return_lse: Literal[False] = False,
    **options: Unpack[SparseKeywords],
) -> Tensor: ...
@overload
def sparse_attention(
    q: Tensor, k: Tensor, indices: Tensor | None = None, *, return_lse: Literal[True], **options: Unpack[SparseKeywords]
) -> tuple[Tensor, Tensor]: ...
@overload
def sparse_attention(
    q: Tensor,
    k: Tensor,
    indices: Tensor | None = None,
    *,
    unnormalised: Literal[True],
    **options: Unpack[SparseKeywords],
) -> Unnormalised: ...
def sparse_attention(
    q: Tensor,
    k: Tensor,
    indices: Tensor | None = None,
    *,
    return_lse: bool = False,
    unnormalised: bool = False,
    **options: Unpack[SparseKeywords],
) -> Result:
    """Attention in which each query has its own rows of one or two pools. A row is both K and V, for every head.

    Arguments that are not described here mean what they do in `attention`.

    Args:
        k, extra_k: `[pages, page_size, 1, dim]`, or bytes with 584 (DeepSeek-V4), 656 (V3.2) or 528 (V4.1) in place of
            `dim`. `extra_k` may also have V4.1's 288.
        interleaved: In the pools of 528 or 288 bytes, each row's scales follow its own codes, not the page's last row.
        indices, extra_indices: i32 `[batch, tokens, topk]` of slots `page * page_size + row`. One outside the pool is
            skipped, and a repeated one counts twice.
        page_table, extra_page_table: i32 `[batch, max_pages]`: each sequence's pages. With its pool's table a list is
            logical: index `j` is row `j % page_size` of page `table[sequence, j // page_size]`, and is skipped if it is
            negative, past the table, or on a page outside the pool.
        topk_lens, extra_topk_lens: i32 `[batch, tokens]`: how many leading indices count.
        window: In place of `indices`: the query at `p` sees the tokens `p - window < t <= p` of `k`, found through
            `page_table`. `kv_lens` counts each sequence's tokens so far, its queries included.
        compress_ratio: With `window`, in place of `extra_indices`: it also sees the entries
            `j < (p + 1) // compress_ratio` of `extra_k`, found through `extra_page_table`.
        positions, rope_table: Rotates the result's last 64 channels back by each query's position (i32
            `[batch, tokens]`). The table is f32, with 32 cosines and then 32 sines for each position.
    """
    require_tensor("q", q)
    _refuse_unknown("sparse_attention", options, _SPARSE_KEYWORDS)
    extra_k = options.get("extra_k")
    q, k, options["extra_k"] = autocast((q, k, extra_k), (k, extra_k, options.get("out")))
    arguments = {"q": q, "k": k, "indices": indices, "unnormalised": unnormalised, **options}
    return _attend(SPARSE_ATTENTION, arguments, q, None, return_lse, unnormalised)


def _attend(
    operation: Operation, arguments: dict[str, Any], q: Tensor, v: Tensor | None, with_lse: bool, unnormalised: bool
) -> Result:
    """Allocates the results that the caller has not, and launches."""
    schedule = arguments.pop("schedule", None)
    tensors, options = operation.separate(arguments)
    is_ragged = "cu_seqlens_q" in tensors
    if is_ragged and "out" not in tensors and "row_max" not in tensors:
        options["clear_padding"] = True
    if schedule is None:
        launch = operation.prepare(tensors, options)
    else:
        launch = prepare_shared(schedule, operation, tensors, options)
    # The kernels clear the padding of every result or of none. Where the caller's must keep theirs, ours start blank.
    blank = is_ragged and not options.get("clear_padding")
    *rows, dim = q.shape
    v_dim = v.shape[-1] if v is not None else 512 if dim == 576 else dim
    dtype = torch.float32 if unnormalised else torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype
    out = _result("out", tensors, q, [*rows, v_dim], blank, dtype)
    results: Result = out
    if unnormalised:
        results = Unnormalised(out, *[_result(name, tensors, q, rows, blank) for name in ("lse", "row_max", "row_sum")])
    elif with_lse:
        results = out, _result("lse", tensors, q, rows, blank)
    launch(tensors)
    return results


def _result(
    name: str, tensors: Tensors, q: Tensor, shape: list[int], blank: bool, dtype: torch.dtype = torch.float32
) -> Tensor:
    tensor = tensors.get(name)
    if tensor is None:
        tensor = q.new_full(shape, _BLANKS[name], dtype=dtype) if blank else q.new_empty(shape, dtype=dtype)
        tensors[name] = tensor
    return tensor


def _refuse_unknown(function: str, given: Mapping[str, object], keywords: Mapping[str, object]) -> None:
    for name in given:
        if name not in keywords:
            raise TypeError(f"{function}() got an unexpected keyword argument '{name}'")


def _spell_out(function: Callable[..., object], keywords: Mapping[str, object]) -> None:
    """Shows each keyword to `help` and `inspect`, in place of `**options`."""
    signature = inspect.signature(function)
    *named, _ = signature.parameters.values()
    for name, kind in keywords.items():
        named.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default_of(kind), annotation=kind))
    vars(function)["__signature__"] = signature.replace(parameters=named)


_spell_out(attention, _ATTENTION_KEYWORDS)
_spell_out(sparse_attention, _SPARSE_KEYWORDS)
