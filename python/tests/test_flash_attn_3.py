"""What FlashAttention-3's interface adds to that of version 2."""

import itertools

import pytest
import torch

from bench.reference import worst_row
from flash_support import angles, assert_rounded, in_chunk, no_copy_of, rotated
from fmha.compat import flash_attn_3 as fa3
from support import band, check, expected, floats, ints, normal, paged, qkv

FP8 = torch.float8_e4m3fn


def test_a_row_with_no_key_has_an_lse_of_minus_infinity():
    q, k, v = qkv(queries=6, keys=4)
    out = torch.empty_like(q)
    result, lse = fa3.flash_attn_func(q, k, v, 0.2, True, softcap=5.0, sm_margin=1, return_attn_probs=True, out=out)
    assert result is out
    check((out, lse.mT), expected(q, k, v, band(6, 4, None, 0), scale=0.2, softcap=5.0))


def test_sm_margin_reaches_the_library():
    with pytest.raises(ValueError, match="max_sms"):
        fa3.flash_attn_func(*qkv(), sm_margin=10_000)


def test_packed():
    x = normal(1, 5, 6, 64)
    check(fa3.flash_attn_qkvpacked_func(x, num_heads_q=4), expected(*x.split([4, 1, 1], 2)))
    check(fa3.flash_attn_qkvpacked_func(x.unflatten(2, (3, 2))), expected(*x.chunk(3, 2)))
    with pytest.raises(ValueError, match="num_heads_q"):
        fa3.flash_attn_qkvpacked_func(x, num_heads_q=3)


@pytest.mark.parametrize(
    ("dim", "v_dim", "has_qv"), [(160, 104, False), (64, 256, False), (64, 256, True), (64, 512, True), (32, 512, True)]
)
def test_v_of_another_width(dim, v_dim, has_qv):
    q, k, v, qv = normal(1, 2, 2, dim), normal(1, 8, 1, dim), normal(1, 8, 1, v_dim), normal(1, 2, 2, v_dim)
    out = torch.empty_like(qv)
    fa3.flash_attn_func(q, k, v, qv=qv if has_qv else None, out=out)
    check(out, expected(torch.cat([q, qv], -1), torch.cat([k, v], -1), v) if has_qv else expected(q, k, v))


@pytest.mark.parametrize("leftpad", [None, 3])
def test_an_mla_cache_is_used_in_place(leftpad):
    q, new, cache = normal(1, 1, 2, 576), normal(1, 1, 1, 576), normal(1, 8, 1, 576)
    with no_copy_of(cache):
        out = fa3.flash_attn_with_kvcache(
            q[..., 512:], cache[..., 512:], cache[..., :512], new[..., 512:], new[..., :512], q[..., :512],
            cache_seqlens=6, cache_leftpad=leftpad and ints([leftpad]),
        )  # fmt: skip
    assert torch.equal(cache[:, 6:7], new)
    check(out, expected(q, cache[:, leftpad:7], cache[:, leftpad:7, :, :512]))


@pytest.mark.parametrize("leftpad", [None, 3])
def test_an_mla_cache_in_two_tensors_is_used_in_place(leftpad):
    qv, new_v, v = normal(1, 1, 2, 512), normal(1, 1, 1, 512), normal(1, 8, 1, 512)
    q, new_k, k = normal(1, 1, 2, 64), normal(1, 1, 1, 64), normal(1, 8, 1, 64)
    with no_copy_of(v), no_copy_of(k), no_copy_of(q):
        out = fa3.flash_attn_with_kvcache(
            q, k, v, new_k, new_v, qv, cache_seqlens=6, cache_leftpad=leftpad and ints([leftpad])
        )
    assert torch.equal(k[:, 6:7], new_k)
    assert torch.equal(v[:, 6:7], new_v)
    check(out, expected(torch.cat([q, qv], -1), torch.cat([k, v], -1)[:, leftpad:7], v[:, leftpad:7]))


@pytest.mark.parametrize("v_dim", [256, 512])
def test_qv_with_a_cache_and_with_unused_queries(v_dim):
    q, k, v, qv = normal(1, 3, 2, 64), normal(1, 8, 1, 64), normal(1, 8, 1, v_dim), normal(1, 3, 2, v_dim)
    due = expected(torch.cat([q, qv], -1), torch.cat([k, v], -1), v)
    check(fa3.flash_attn_with_kvcache(q, k, v, qv=qv), due)
    out = fa3.flash_attn_varlen_func(q, k, v, None, None, 3, 8, seqused_q=ints([2]), qv=qv)
    check(out[:, :2], [due[0][:, :2]])


@pytest.mark.parametrize(("ragged_q", "ragged_k"), list(itertools.product([True, False], repeat=2)))
@pytest.mark.parametrize(("used_q", "used_k"), [([2, 4], [5, 0]), (None, [7, 3]), ([0, 99], None)])
def test_seqused(ragged_q, ragged_k, used_q, used_k):
    q, k, v = qkv(queries=4, keys=8, heads=2, kv_heads=1)
    right = torch.zeros_like(q).double(), torch.full_like(q[..., 0], -torch.inf).double()
    for b, (queries, keys) in enumerate(zip(used_q or [4, 4], used_k or [8, 8], strict=True)):
        seen = q[None, b, :queries], k[None, b, :keys], v[None, b, :keys]
        right[0][b, :queries], right[1][b, :queries] = expected(*seen, band(min(queries, 4), keys, None, 0))
        q[b, queries:] = k[b, keys:] = v[b, keys:] = torch.nan
    out, lse = fa3.flash_attn_varlen_func(
        q.flatten(0, 1) if ragged_q else q, *(x.flatten(0, 1) if ragged_k else x for x in (k, v)),
        ints([0, 4, 8]) if ragged_q else None, ints([0, 8, 16]) if ragged_k else None, 4, 8,
        used_q and ints(used_q), used_k and ints(used_k), causal=True, return_attn_probs=True,
    )  # fmt: skip
    assert (out.dim(), lse.dim()) == ((3, 2) if ragged_q else (4, 3))
    check((out.view(q.shape), lse.mT.reshape(q.shape[:-1])), right)


def test_the_bounds_may_count_only_what_is_used():
    (q, k, v), starts, used = qkv(queries=70, keys=70, heads=1, kv_heads=1), ints([0, 70, 140]), ints([1, 1])
    flat, out = [x.flatten(0, 1) for x in (q, k, v)], torch.ones_like(q)
    fa3.flash_attn_varlen_func(*flat, starts, starts, 1, 1, used, used, out=out.flatten(0, 1))
    check(out[:, :1], expected(q[:, :1], k[:, :1], v[:, :1]))
    assert not out[:, 1:].any()


@pytest.mark.parametrize("causal", [True, False])
def test_a_ragged_step_over_indexed_pages(causal):
    q, (new_k, new_v), (_, k, v) = normal(5, 4, 64), normal(2, 6, 2, 64), qkv(batch=3, keys=16)
    (k_pages, table), (v_pages, _), tables = paged(k, 4), paged(v, 4), angles(32, 32)
    rows, pads, lens, starts, cu_q, cu_new = [2, 0], [5, 0], [9, 3], [20, 1], [0, 2, 5], [0, 3, 4]
    metadata = fa3.get_scheduler_metadata(2, 3, 16, 4, 2, 64, ints(lens), page_size=4, causal=causal)
    with no_copy_of(k_pages):
        out, lse, _, _ = fa3.flash_attn_with_kvcache(
            q, k_pages, v_pages, new_k, new_v, None, *tables, ints(lens), ints(rows), ints(pads), table, ints(cu_q),
            ints(cu_new), 3, ints(starts), causal=causal, rotary_interleaved=False, scheduler_metadata=metadata,
            num_splits=2, return_softmax_lse=True,
        )  # fmt: skip
    right_k, k = k.double(), k_pages[table].flatten(1, 2)
    for b, (row, pad, length, start) in enumerate(zip(rows, pads, lens, starts, strict=True)):
        mine, new = slice(*cu_q[b : b + 2]), slice(*cu_new[b : b + 2])
        queries, end = len(q[mine]), length + len(new_k[new])
        right_k[row, length:end] = rotated(new_k[new], tables, range(start, start + end - length), False)
        v[row, length:end] = new_v[new]
        turned = rotated(q[mine], tables, range(start, start + queries) if causal else [start] * queries, False)
        seen = turned[None].to(q.dtype), k[None, row, pad:end], v[None, row, pad:end]
        check(
            (out[None, mine], lse.T[None, mine]), expected(*seen, band(queries, end - pad, None, 0 if causal else None))
        )
    # The last two new tokens belong to no sequence.
    assert_rounded(k, right_k)
    assert torch.equal(v_pages, paged(v, 4)[0])


def test_senseless_rows_and_positions_stay_inside_their_tensors():
    (q, new_k, new_v), (_, k, v) = qkv(queries=1, keys=1), qkv(keys=8)
    before = k.clone()
    out = fa3.flash_attn_with_kvcache(
        q, k, v, new_k, new_v, None, *angles(4, 16), ints([1, 1]), ints([-1, 2]), page_table=ints([[0], [1]]),
        rotary_seqlens=ints([-9, 1 << 30]),
    )  # fmt: skip
    assert torch.equal(k, before)
    assert not out.any()


@pytest.mark.parametrize("kind", ["none", "expanded", "equal", "different"])
def test_descales(kind):
    q, k, v = qkv(queries=2, keys=8)
    k, v = k.to(torch.float8_e4m3fn), v.to(torch.float8_e4m3fn)
    scales = floats(2, 2 if kind == "different" else 1, 2).abs().add(0.25).expand(2, 2, 2)
    scales = {"none": torch.ones_like(scales), "equal": scales.contiguous()}.get(kind, scales)
    given = {} if kind == "none" else {"k_descale": scales[0], "v_descale": scales[1]}
    with no_copy_of(k):
        out, lse, *_ = fa3.flash_attn_with_kvcache(q, k, v, return_softmax_lse=True, **given)
    right = expected(q, *(x.double() * scale[:, None, :, None] for x, scale in zip((k, v), scales, strict=True)))
    # Descales that differ cost q a rounding, which `lse` shows.
    check(out if kind == "different" else (out, lse.mT), right)
    torch.testing.assert_close(lse.mT.double(), right[1], atol=2e-2, rtol=0)


def test_combine():
    q, k, v = qkv(queries=3, keys=8)
    outs, lses = zip(*(expected(q, k[:, part], v[:, part]) for part in (slice(3), slice(0), slice(3, 8))), strict=True)
    outs, lses = torch.stack(outs).float(), torch.stack(lses).float()
    outs[1] = torch.nan
    out, lse = fa3.flash_attn_combine(outs, lses, out_dtype=torch.bfloat16)
    assert out.dtype == torch.bfloat16
    check((out, lse), expected(q, k, v))


def test_chunks():
    q, k, v = qkv(queries=6, keys=16)
    check(fa3.flash_attn_func(q, k, v, attention_chunk=4), expected(q, k, v, in_chunk(6, 16, 4)))


@pytest.mark.parametrize("is_ragged", [False, True])
def test_chunks_start_after_the_left_padding(is_ragged):
    (q, k, v), pads, lens = qkv(queries=6, keys=16), [3, 9], [16, 13]
    ragged = {"cu_seqlens_q": ints([0, 6, 12]), "max_seqlen_q": 6} if is_ragged else {}
    out = fa3.flash_attn_with_kvcache(
        q.flatten(0, 1) if is_ragged else q, k, v, cache_seqlens=ints(lens), cache_leftpad=ints(pads),
        attention_chunk=4, **ragged,
    ).view(q.shape)  # fmt: skip
    for b, (pad, end) in enumerate(zip(pads, lens, strict=True)):
        check(out[None, b], expected(q[None, b], k[None, b, pad:end], v[None, b, pad:end], in_chunk(6, end - pad, 4)))


@pytest.mark.parametrize("differing", [(), (0,), (1,), (0, 1, 2)])
def test_fp8_queries(differing):
    inputs = qkv(queries=3, keys=8, kv_heads=2, dtype=FP8)
    scales = [floats(2 if i in differing else 1, 2).abs().add(0.25).expand(2, 2) for i in range(3)]
    out = fa3.flash_attn_func(*inputs, None, False, None, *scales)
    factors = (scales[0].repeat_interleave(2, 1), *scales[1:])
    right = expected(*(x.double() * factor[:, None, :, None] for x, factor in zip(inputs, factors, strict=True)))
    assert out.dtype == torch.bfloat16
    assert worst_row(out, right[0]) <= (1e-2 if differing else 6e-2)


def test_fp8_tokens_join_an_fp8_cache():
    (q, new_k, new_v), (_, k, v) = qkv(queries=2, keys=2), qkv(keys=8, dtype=FP8)
    with pytest.raises(TypeError, match="must be FP8"):
        fa3.flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=6)
    new_k, new_v = new_k.to(FP8), new_v.to(FP8)
    check(fa3.flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=6), expected(q, k, v))
    assert all(torch.equal(cache[:, 6:].float(), new.float()) for cache, new in ((k, new_k), (v, new_v)))

    # An eighth of a turn takes (448, 448) to (0, 634), which saturates.
    largest, tables = torch.full_like(new_k, 448), 2 * [torch.full_like(angles(8, 64)[0], 0.75).to(FP8)]
    fa3.flash_attn_with_kvcache(q, k, v, largest, new_v, None, *tables, 6)
    assert k[:, 6:].float().view(2, 2, -1, 2).flatten(0, 2).unique(dim=0).tolist() == [[0, 448]]
