"""The forward pass that the three FlashAttention layers share."""

import torch
from torch import Tensor

from .._attention import UNBOUNDED, attention
from .._devices import device_for, selected_simulator
from .._operation import require_tensor
from .._types import AttentionKeywords
from ._conventions import number, refuse
from ._sequences import batch_of, checked, cut_to_used, in_a_sequence, places

Descales = tuple[Tensor | None, Tensor | None, Tensor | None]
"""Those of q, K and V: f32 `[batch, kv_heads]`."""
NO_DESCALES = (None, None, None)
MLA_WIDTHS = (64, 512)
"""Those of K and V in MLA, where they are the library's `k_rope` and `k`."""


def keywords(
    q: Tensor,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int] | list[int],
    softcap: float,
    *,
    dropout_p: float = 0.0,
    alibi_slopes: Tensor | None = None,
    attention_chunk: int = 0,
    num_splits: int = 0,
    sm_margin: int = 0,
) -> AttentionKeywords:
    """Their options as fmha's. Every call starts here, so what the library lacks is refused before any write."""
    require_tensor("q", q)
    refuse(dropout_p=dropout_p != 0)
    left, right = (UNBOUNDED if side < 0 else side for side in map(number, window_size))
    chunk, splits, margin = map(number, (attention_chunk, num_splits, sm_margin))
    return {
        "scale": number(softmax_scale),
        "causal": bool(causal),
        "band": None if left == right == UNBOUNDED else (left, right),
        "chunk": chunk if chunk > 0 else None,
        "softcap": number(softcap) or None,
        "alibi_slopes": alibi_slopes.contiguous() if isinstance(alibi_slopes, Tensor) else alibi_slopes,
        "splits": splits if splits > 0 else None,
        "max_sms": _sm_count(q.device) - margin if margin else None,
    }


def ragged(
    cu_seqlens_q: Tensor | None,
    max_seqlen_q: int | None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_k: int | None = None,
) -> AttentionKeywords:
    """The keywords of the sides that are ragged."""
    options: AttentionKeywords = {}
    if cu_seqlens_q is not None:
        options |= {"cu_seqlens_q": unit_stride(cu_seqlens_q), "max_seqlen_q": number(max_seqlen_q)}
    if cu_seqlens_k is not None:
        options |= {"cu_seqlens_k": unit_stride(cu_seqlens_k), "max_seqlen_k": number(max_seqlen_k)}
    return options


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: AttentionKeywords,
    with_lse: bool,
    *,
    is_cache: bool = False,
    qv: Tensor | None = None,
    descales: Descales = NO_DESCALES,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`out`, and `lse` with the heads before the tokens. A cache is copied only to pad or join its heads."""
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        require_tensor(name, tensor)
        if tensor.dim() not in (3, 4):
            raise ValueError(f"`{name}` must have 4 dimensions, or 3 if it is ragged, not {tensor.dim()}")
    options, cu_seqlens_q, shape = options.copy(), options.get("cu_seqlens_q"), [*q.shape[:-1], v.shape[-1]]
    q = unit_stride(q)
    if not is_cache:
        k, v = unit_stride(k), v if v.dim() == 4 and v.stride(1) == 1 else unit_stride(v)

    v_ratio = None
    if k.dtype == torch.float8_e4m3fn:
        refuse(qv=qv is not None)
        batch = batch_of(q, cu_seqlens_q)
        k_scale, k_ratio = _descale("k_descale", descales[1], batch, k)
        options["k_scale"] = k_scale
        options["v_scale"], v_ratio = _descale("v_descale", descales[2], batch, v)
        if q.dtype == k.dtype:
            q_scale, q_ratio = _descale("q_descale", descales[0], batch, k)
            if q_ratio is not None:
                k_ratio = q_ratio if k_ratio is None else q_ratio * k_ratio
            if k_ratio is None:
                options["q_scale"] = q_scale
            else:
                # Eight bits have no room for each sequence's ratio.
                q, options["k_scale"] = q.bfloat16(), k_scale * q_scale
        q = _scaled(q, k_ratio, cu_seqlens_q)

    is_mla = qv is not None and (k.shape[-1], v.shape[-1]) == MLA_WIDTHS
    if qv is not None:
        # q K + qv V is one product over V's channels and K's.
        qv = checked("qv", qv, shape, q, q.dtype)
        if is_mla:
            options["q_rope"], options["k_rope"] = q, k
            q, k = unit_stride(qv), v if is_cache else unit_stride(v)
        else:
            q, k = torch.cat([qv, q], -1), torch.cat([v, k], -1)
            v = k[..., :512]
    if not is_mla and (widths := _widths(k.shape[-1], v.shape[-1])) != (k.shape[-1], v.shape[-1]):
        if options["scale"] is None:
            options["scale"] = q.shape[-1] ** -0.5
        q, k, v = padded(q, q.shape[-1] + widths[0] - k.shape[-1]), padded(k, widths[0]), padded(v, widths[1])

    if seqused_q is not None or (seqused_k is not None and "cu_seqlens_k" in options):
        q, options = cut_to_used(q, k, options, seqused_q, seqused_k)
    elif seqused_k is not None:
        options["kv_lens"] = unit_stride(seqused_k)

    is_final = v_ratio is None and [*q.shape[:-1], v.shape[-1]] == shape
    options["out"] = out if is_final else None
    own_v = None if is_mla else v
    if with_lse:
        result, lse = attention(q, k, own_v, return_lse=True, **options)
    else:
        result, lse = attention(q, k, own_v, **options), None
    if not is_final:
        result = _scaled(result[..., : shape[-1]].reshape(shape), v_ratio, cu_seqlens_q)
        result = result.contiguous() if out is None else _written(out, result, cu_seqlens_q)
    return result, None if lse is None else lse.view(shape[:-1]).transpose(-1, -2).contiguous()


def no_metadata(cache_seqlens: Tensor) -> Tensor:
    """Servers copy scheduler metadata into buffers of their own, so it is a tensor. fmha schedules at each call."""
    require_tensor("cache_seqlens", cache_seqlens)
    return cache_seqlens.new_empty([0], dtype=torch.int32)


def unpacked(name: str, packed: Tensor) -> tuple[Tensor, ...]:
    """Views of the parts of `qkv` or `kv`: one for each letter."""
    require_tensor(name, packed)
    if packed.dim() < 4 or packed.shape[-3] != len(name):
        raise ValueError(f"`{name}` must be [..., {len(name)}, heads, dim], not {list(packed.shape)}")
    return packed.unbind(-3)


def unit_stride(x: Tensor) -> Tensor:
    """They copy an input whose last dimension is not contiguous. What is no tensor is left for the library to name."""
    return x.contiguous() if isinstance(x, Tensor) and x.dim() > 0 and x.stride(-1) != 1 else x


def width(dim: int) -> int:
    """The narrowest head that the library takes, and that holds `dim` channels."""
    return -(-dim // 8) * 8 if dim <= 512 else max(dim, 576)


def padded(x: Tensor, dim: int) -> Tensor:
    return x if x.shape[-1] == dim else torch.nn.functional.pad(x, (0, dim - x.shape[-1]))


def _widths(k_dim: int, v_dim: int) -> tuple[int, int]:
    if 128 < k_dim <= 192 and v_dim <= 128:
        return 192, 128
    if k_dim > 512 >= v_dim:
        return width(k_dim), 512
    return (width(max(k_dim, v_dim)),) * 2


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _sm_count(device: torch.device) -> int:
    return device_for(device, selected_simulator.get()).sm_count


def _descale(name: str, given: Tensor | None, batch: int, cache: Tensor) -> tuple[Tensor, Tensor | None]:
    """The library's one scale for each KV head, and what that leaves to each sequence: exactly 1 if they agree."""
    if given is None or batch == 0:
        return cache.new_ones([cache.shape[-2]], dtype=torch.float32), None
    checked(name, given, [batch, cache.shape[-2]], cache, torch.float32)
    if batch == 1 or given.stride(0) == 0:
        return given[0].contiguous(), None
    largest = given.abs().amax(0)
    return largest, (given / largest).where(largest != 0, 0)


def _scaled(x: Tensor, ratio: Tensor | None, cu_seqlens: Tensor | None) -> Tensor:
    if ratio is None:
        return x
    if x.shape[-2] % ratio.shape[1]:
        raise ValueError(f"{x.shape[-2]} query heads are no multiple of {ratio.shape[1]} KV heads")
    factors = ratio[places(x, cu_seqlens)[0]][..., None, None]
    return (torch.unflatten(x, -2, (ratio.shape[1], -1)) * factors).flatten(-3, -2).to(x.dtype)


def _written(out: Tensor, result: Tensor, cu_seqlens: Tensor | None) -> Tensor:
    """Rows of no sequence stay as they are, as when the kernel writes `out`."""
    checked("out", out, list(result.shape), result, result.dtype)
    return out.copy_(result if cu_seqlens is None else result.where(in_a_sequence(out, cu_seqlens)[:, None, None], out))
