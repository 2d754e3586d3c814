"""Writes new keys and values into a cache."""

from torch import Tensor

from ._autocast import autocast
from ._norm_rope import EPS, TRANSFORM_KINDS
from ._operation import TENSOR, Operation, Tensors

_REQUIRED = "new_k new_v slots k_scale v_scale k v arch"
_KINDS = {"arch": str | None, "positions": TENSOR, "rope_table": TENSOR, **TRANSFORM_KINDS, "interleaved": bool}
APPEND = Operation("append", _REQUIRED, "k v", _KINDS)
APPEND_WITH_ROPE = Operation("append", f"{_REQUIRED} k_rope new_k_rope", "k v k_rope", _KINDS, "append_with_rope")


def append(
    k: Tensor,
    new_k: Tensor,
    slots: Tensor,
    *,
    v: Tensor | None = None,
    new_v: Tensor | None = None,
    k_rope: Tensor | None = None,
    new_k_rope: Tensor | None = None,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    positions: Tensor | None = None,
    rope_table: Tensor | None = None,
    eps: float | None = EPS,
    weight: Tensor | None = None,
    hadamard: bool = False,
    pow2_scale: bool = True,
    interleaved: bool = False,
    arch: str | None = None,
) -> None:
    """Writes new rows into a paged cache or a sparse pool, quantising them to its format.

    Args:
        k, v: `[pages, page_size, kv_heads, dim]`, 16-bit or `float8_e4m3fn`. `k` may instead be a pool of bytes,
            `[pages, page_size, 1, record]`, with records of 584, 656, 528, 288, 132 or 68. `k` and `v` may be
            head-major, and views that interleave in one tensor.
        new_k, new_v: `[tokens, kv_heads, dim]`, 16-bit.
        k_rope, new_k_rope: In place of `v` and `new_v`: MLA's 64 rotary channels, beside 512 latent ones in `k` and
            `new_k`. They share `k_scale`.
        slots: i32, u32 or i64 `[tokens]`: `page * page_size + row`. One outside the cache is skipped.
        k_scale, v_scale: f32 `[kv_heads]`, for a `float8_e4m3fn` cache: values are divided by them, and saturate.
        positions: i32 `[tokens]`. With them the rows first take the steps of `norm_rope`, in the same launch. The rows
            are then bf16, `k` is bf16 or a pool of bytes, and there is no `v`.
        rope_table, eps, weight, hadamard: As for `norm_rope`. They go with `positions`.
        pow2_scale: Without it, the scale of a record of 132 bytes is its largest magnitude over 448.
        interleaved: Puts the scales of a record of 528 or 288 bytes right after its codes, and not after the page's.
        arch: As for `attention`.
    """
    new_k, new_v, new_k_rope = autocast((new_k, new_v, new_k_rope), (k,))
    tensors: Tensors = {
        "new_k": new_k, "new_v": new_v, "slots": slots, "k_scale": k_scale, "v_scale": v_scale, "k": k, "v": v,
        "positions": positions, "rope_table": rope_table, "weight": weight, "k_rope": k_rope, "new_k_rope": new_k_rope,
    }  # fmt: skip
    options = {
        "eps": None if positions is None and eps == EPS else eps, "hadamard": hadamard,
        "no_pow2_scale": not pow2_scale, "interleaved": interleaved, "arch": arch,
    }  # fmt: skip
    operation = APPEND if k_rope is None and new_k_rope is None else APPEND_WITH_ROPE
    operation.prepare(tensors, options)(tensors)
