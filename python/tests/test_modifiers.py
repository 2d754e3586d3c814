"""`chunk`, `key_ranges`, `bias` and `alibi_slopes`."""

import pytest
import torch

import fmha
from support import DEVICE, band, check, compiled, expected, floats, ints, normal, paged, qkv

KEYS = torch.arange(40, device=DEVICE)
POSITIONS = KEYS[20:, None]


def within(ranges):
    return (ranges[..., :1] <= KEYS) & (ranges[..., 1:] > KEYS)


def alibi(slopes):
    """`[batch, queries, heads, keys]`."""
    return -slopes.double().view(-1, 1, 4, 1) * (POSITIONS - KEYS).abs()[:, None]


def test_chunk():
    q, k, v = qkv()
    visible = band(20, 40, right=0) & (POSITIONS // 12 == KEYS // 12)
    check(fmha.attention(q, k, v, causal=True, chunk=12, return_lse=True), expected(q, k, v, visible))


def test_left_padding_may_hold_nan_and_its_ranges_may_be_expanded():
    q, k, v = qkv()
    ranges = ints([[[25, 99]], [[-5, 40]]]).expand(2, 20, 2)
    reference = expected(q, k, v, band(20, 40, right=0) & within(ranges))
    k[0, :25], v[0, :25] = torch.nan, torch.nan
    check(fmha.attention(q, k, v, causal=True, key_ranges=ranges, return_lse=True), reference)


@pytest.mark.parametrize("shape", [(4,), (2, 4)])
def test_alibi(shape):
    (q, k, v), slopes = qkv(), floats(*shape).abs()
    check(fmha.attention(q, k, v, alibi_slopes=slopes, return_lse=True), expected(q, k, v, bias=alibi(slopes)))


@pytest.mark.parametrize("shape", [(2, 4, 20), (1, 4, 20), (2, 1, 1)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_bias(shape, dtype):
    (q, k, v), bias = qkv(), normal(*shape, 43, dtype=dtype)[..., 3:]
    reference = expected(q, k, v, softcap=2.0, bias=bias.double().transpose(1, 2))
    check(fmha.attention(q, k, v, bias=bias, softcap=2.0, return_lse=True), reference)


def test_a_bool_bias_hides_nan():
    (q, k, v), visible = qkv(), floats(2, 20, 40) > 0
    visible[:, :, 7], visible[:, 3] = False, False
    reference = expected(q, k, v, visible)
    k[:, 7], v[:, 7] = torch.nan, torch.nan
    check(fmha.attention(q, k, v, bias=visible[:, None], return_lse=True), reference)


def test_ragged_queries_over_pages():
    (q, k, v), bias, ranges = qkv(), floats(4, 40, 40), ints([[3, 30]] * 25 + [[10, 40]] * 15)
    (k_pages, table), (v_pages, _) = paged(k, 8), paged(v, 8)
    options = {"cu_seqlens_q": ints([0, 20, 40]), "page_table": table, "kv_lens": ints([40, 40])}
    out = fmha.attention(q.flatten(0, 1), k_pages, v_pages, bias=bias, key_ranges=ranges, **options)
    reference = expected(q, k, v, within(ranges.view(2, 20, 2)), bias=bias.transpose(0, 1).reshape(2, 20, 4, 40))
    check(out.view_as(q), reference)


def test_compiled():
    def layer(q, k, v, ranges, bias, slopes):
        return fmha.attention(q, k, v, chunk=30, key_ranges=ranges, bias=bias, alibi_slopes=slopes)

    arguments = *qkv(), ints([[[2, 37]] * 20] * 2), floats(1, 1, 20, 40), floats(4).abs()
    assert torch.equal(compiled(layer)(*arguments), layer(*arguments))


def test_autocast_gives_the_bias_the_type_of_q():
    (q, k, v), bias = qkv(), normal(1, 1, 20, 40, dtype=torch.float16)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        out = fmha.attention(q, k, v, bias=bias)
    assert torch.equal(out, fmha.attention(q, k, v, bias=bias.bfloat16()))


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        (lambda: {"chunk": 0}, ValueError, "at least one key"),
        (lambda: {"chunk": 4, "n_comp": 3}, ValueError, "segmented mask takes no chunk"),
        (lambda: {"key_ranges": ints([[0, 1]] * 20)}, ValueError, "key_ranges"),
        (lambda: {"bias": floats(2, 4, 20, 39)}, ValueError, "each of the 40 keys"),
        (lambda: {"bias": floats(2, 2, 20, 40)}, ValueError, "1 or 4 heads"),
        (lambda: {"bias": floats(20, 40)}, ValueError, "batch, heads, tokens, keys"),
        (lambda: {"bias": floats(1, 1, 1, 40).half()}, TypeError, "torch.bool"),
        (lambda: {"alibi_slopes": floats(3)}, ValueError, "alibi_slopes"),
    ],
)
def test_refusals(options, error, words):
    with pytest.raises(error, match=words):
        fmha.attention(*qkv(), **options())
