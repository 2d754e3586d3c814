"""FlashAttention's signatures and conventions."""

import numpy
import pytest
import torch

from flash_support import alibi_bias, angles, assert_rounded, no_copy_of, rotated
from fmha.compat import flash_attn
from fmha.compat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from support import DEVICE, band, check, expected, floats, ints, normal, paged, qkv


@pytest.mark.parametrize(
    ("causal", "window_size", "left", "right"),
    [(False, (-1, -1), None, None), (True, (-1, -1), None, 0), (True, (6, 6), 6, 0), (False, (-1, 2), None, 2)],
)
def test_dense(causal, window_size, left, right):
    q, k, v = qkv(queries=24, keys=20)
    out, lse, _ = flash_attn_func(q, k, v, 0.0, 0.2, causal, window_size, 5.0, return_attn_probs=True)
    right_out, right_lse = expected(q, k, v, band(24, 20, left, right), scale=0.2, softcap=5.0)
    check((out, lse.transpose(1, 2)), (right_out, right_lse.where(right_lse.isfinite(), torch.inf)))


@pytest.mark.parametrize("in_pages", [False, True])
def test_varlen(in_pages):
    q, (_, k, v) = normal(9, 4, 64), qkv(keys=16)
    packed, table = [torch.cat([x[0, :11], x[1]]) for x in (k, v)], None
    reference = expected(
        q[None], packed[0][None], packed[1][None], torch.block_diag(band(2, 11, 99, 0), band(7, 16, 99, 0))
    )
    if in_pages:
        packed, table = [paged(x, 4)[0] for x in (k, v)], paged(k, 4)[1]
    offsets = ints([0, 2, 9]), ints([0, 11, 27])
    out, lse, _ = flash_attn_varlen_func(
        q, *packed, *offsets, 7, 16, causal=True, block_table=table, return_attn_probs=True
    )
    check((out[None], lse.T[None]), reference)


@pytest.mark.parametrize("layout", ["dense", "indexed", "paged"])
def test_kvcache_appends_and_attends(layout):
    (q, new_k, new_v), (_, k, v), lens = qkv(queries=3, keys=3), qkv(keys=16), [2, 13]

    def caches():
        if layout == "paged":
            return [paged(x, 4)[0] for x in (k, v)], {"block_table": paged(k, 4)[1]}
        if layout == "indexed":
            return [x.flip(0) for x in (k, v)], {"cache_batch_idx": ints([1, 0])}
        return [x.clone() for x in (k, v)], {}

    cache, options = caches()
    out = flash_attn_with_kvcache(q, *cache, new_k, new_v, cache_seqlens=ints(lens), causal=True, **options)
    for b, length in enumerate(lens):
        k[b, length : length + 3], v[b, length : length + 3] = new_k[b], new_v[b]
        seen = (x[None, b, : length + 3] for x in (k, v))
        check(out[None, b], expected(q[None, b], *seen, band(3, length + 3, None, 0)))
    assert all(map(torch.equal, cache, caches()[0]))


@pytest.mark.parametrize("length", [7, 9, -1, torch.tensor(7), numpy.int64(7)])
@pytest.mark.parametrize("layout", ["dense", "cache_batch_idx", "block_table"])
def test_a_length_that_leaves_no_room_is_refused(layout, length):
    (q, new_k, new_v), (_, k, v) = qkv(queries=2, keys=2), qkv(keys=8)
    options = {"dense": {}, "cache_batch_idx": {layout: ints([1, 0])}, "block_table": {layout: ints([[1], [0]])}}[
        layout
    ]
    before = k.clone(), v.clone()
    with pytest.raises(ValueError, match=f"cache_seqlens is {length}, with 2 new tokens, but a sequence holds 0 to 8"):
        flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=length, **options)
    assert all(map(torch.equal, (k, v), before))
    check(flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=6), expected(q, k, v))
    assert torch.equal(k[:, 6:], new_k)


def test_lengths_on_the_device_drop_what_does_not_fit():
    (q, new_k, new_v), (_, k, v) = qkv(queries=2, keys=2), qkv(keys=8)
    right_k, right_v = k.clone(), v.clone()
    right_k[0, 7], right_v[0, 7] = new_k[0, 0], new_v[0, 0]
    check(flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=ints([7, 8])), expected(q, right_k, right_v))
    assert all(map(torch.equal, (k, v), (right_k, right_v)))


def test_a_bad_page_number_does_not_wrap_round_to_a_good_one():
    (q, new_k, new_v), (_, k, v) = qkv(queries=1, keys=1), qkv(keys=8)
    before = k.clone()
    flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=0, block_table=ints([[1 << 29], [-1 << 29]]))
    assert torch.equal(k, before)


@pytest.mark.parametrize("device", dict.fromkeys(["cpu", DEVICE.type]))
def test_numbers_may_be_tensors(device):
    q, k, v = qkv(queries=3, keys=8)
    options = {"window_size": (1, 0), "softmax_scale": 0.25, "softcap": 2.0, "causal": 1}
    for function, more in ((flash_attn_func, {}), (flash_attn_with_kvcache, {"cache_seqlens": 8, "num_splits": 2})):
        tensors = {name: torch.tensor(value, device=device) for name, value in (options | more).items()}
        check(function(q, k, v, **tensors), expected(q, k, v, band(3, 8, 1, 0), scale=0.25, softcap=2.0))


def test_refuses_dropout_by_name():
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn_func(*qkv(), dropout_p=0.1)


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
def test_alibi(shape):
    (q, k, v), slopes = qkv(queries=3, keys=8), floats(*shape).abs()
    right = expected(q, k, v, bias=alibi_bias(slopes, 3, 8))
    check(flash_attn_func(q, k, v, alibi_slopes=slopes), right)
    flat, starts = [x.flatten(0, 1) for x in (q, k, v)], (ints([0, 3, 6]), ints([0, 8, 16]))
    check(flash_attn.flash_attn_varlen_func(*flat, *starts, 3, 8, alibi_slopes=slopes).view(q.shape), right)
    out = flash_attn_with_kvcache(q, k, v, cache_leftpad=ints([2, 2]), causal=True, alibi_slopes=slopes)
    check(out, expected(q, k[:, 2:], v[:, 2:], band(3, 6, None, 0), bias=alibi_bias(slopes, 3, 6)))


@pytest.mark.parametrize("dim", [64, 59])
def test_packed(dim):
    x, starts = normal(2, 5, 3, 2, dim), ints([0, 5, 10])
    (q, k, v), flat = x.unbind(2), x.flatten(0, 1)
    options = {"softmax_scale": 0.3, "window_size": (2, 1), "softcap": 4.0}
    for out in (
        flash_attn.flash_attn_qkvpacked_func(x, **options),
        flash_attn.flash_attn_kvpacked_func(q, x[:, :, 1:], **options),
        flash_attn.flash_attn_varlen_qkvpacked_func(flat, starts, 5, **options),
        flash_attn.flash_attn_varlen_kvpacked_func(flat[:, 0], flat[:, 1:], starts, starts, 5, 5, **options),
    ):
        check(out.view(q.shape), expected(q, k, v, band(5, 5, 2, 1), scale=0.3, softcap=4.0))
    with pytest.raises(ValueError, match=r"`kv` must be \[..., 2, heads, dim\]"):
        flash_attn.flash_attn_kvpacked_func(q, x)


@pytest.mark.parametrize("dim", [3, 111])
def test_a_padded_head_keeps_its_own_scale(dim):
    q, k, v = qkv(queries=3, keys=8, dim=dim)
    check(flash_attn_func(q, k, v), expected(q, k, v))
    with pytest.raises(ValueError, match="dimension"):
        flash_attn_func(q[..., 1:], k, v)


def test_channels_need_not_be_contiguous():
    q, k, v = (x[..., ::2] for x in qkv(queries=3, keys=8, dim=128))
    check(flash_attn_func(q, k, v), expected(q, k, v))


@pytest.mark.parametrize(
    ("interleaved", "dim", "rotary_dim", "mask", "sides"),
    [
        (True, 64, 64, {"causal": True}, (None, 0)),
        (False, 64, 32, {"window_size": (4, -1)}, (4, None)),
        (True, 59, 48, {}, (None, None)),
        (False, 64, 64, {}, (None, None)),
    ],
)
def test_rotary(interleaved, dim, rotary_dim, mask, sides):
    (q, new_k, new_v), (_, k, v), lens = qkv(queries=3, keys=2, dim=dim), qkv(keys=16, dim=dim), [2, 11]
    tables, right_k, right_v = angles(16, rotary_dim), k.double(), v.clone()
    out = flash_attn_with_kvcache(q, k, v, new_k, new_v, *tables, ints(lens), rotary_interleaved=interleaved, **mask)
    for b, start in enumerate(lens):
        end = start + 2
        right_k[b, start:end], right_v[b, start:end] = (
            rotated(new_k[b], tables, range(start, end), interleaved),
            new_v[b],
        )
        turned = rotated(q[b], tables, range(start, start + 3) if mask else [start] * 3, interleaved).to(q.dtype)
        check(out[None, b], expected(turned[None], k[None, b, :end], v[None, b, :end], band(3, end, *sides)))
    assert_rounded(k, right_k)
    assert torch.equal(v, right_v)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3)], ids=["plain", "heads", "tokens"])
@pytest.mark.parametrize("rows", [None, [2, 0]])
def test_left_padding_is_never_read(order, rows):
    (q, new_k, new_v), (_, k, v) = qkv(queries=2, keys=2), qkv(batch=3, keys=12)
    k, v = (x.permute(order).contiguous().permute(order) for x in (k, v))
    spans = list(zip(rows or [0, 1], [5, 1], [10, 1], strict=True))
    for row, pad, _ in spans:
        k[row, :pad] = v[row, :pad] = torch.nan
    with no_copy_of(k):
        out = flash_attn_with_kvcache(
            q, k, v, new_k, new_v, cache_seqlens=ints([10, 1]), cache_leftpad=ints([5, 1]),
            cache_batch_idx=rows and ints(rows), causal=True,
        )  # fmt: skip
    for b, (row, pad, length) in enumerate(spans):
        assert torch.equal(k[row, length : length + 2], new_k[b])
        seen = (x[None, row, pad : length + 2] for x in (k, v))
        check(out[None, b], expected(q[None, b], *seen, band(2, length + 2 - pad, None, 0)))


def test_senseless_left_padding_is_clamped():
    q, k, v = qkv(queries=1, keys=8)
    out, lse = flash_attn_with_kvcache(q, k, v, cache_leftpad=ints([-3, (1 << 31) - 1]), return_softmax_lse=True)
    check(out[:1], expected(q[:1], k[:1], v[:1]))
    assert not out[1].any()
    assert lse[1].isposinf().all()


@pytest.mark.parametrize(
    ("wrong", "error", "message"),
    [
        (lambda: {"rotary_cos": floats(8, 16)}, ValueError, "rotary_sin"),
        (lambda: {"rotary_cos": floats(8, 16), "rotary_sin": floats(8, 1)}, ValueError, "rotary_sin"),
        (lambda: {"rotary_cos": floats(8, 48), "rotary_sin": floats(8, 48)}, ValueError, "at most 32"),
        (lambda: {"cache_leftpad": ints([1])}, ValueError, "cache_leftpad"),
        (lambda: {"cache_leftpad": ints([1, 1]).long()}, TypeError, "cache_leftpad"),
        (lambda: {"block_table": ints([[1]])}, ValueError, "page_table"),
        (lambda: {"alibi_slopes": floats(3)}, ValueError, "alibi_slopes"),
    ],
)
def test_bad_input_leaves_the_cache_alone(wrong, error, message):
    (q, new_k, new_v), (_, k, v) = qkv(queries=1, keys=1), qkv(keys=8)
    before = k.clone()
    with pytest.raises(error, match=message):
        flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=2, **wrong())
    assert torch.equal(k, before)
