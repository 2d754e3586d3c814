"""Each argument of `attention` and `merge` reaches the kernels with its documented meaning."""

import inspect
import itertools

import pytest
import torch

import fmha
from bench.reference import TOLERANCE, worst_row
from support import DEVICE, band, check, expected, floats, ints, normal, paged, qkv, scores


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_dense(dtype):
    q, k, v = qkv(dtype=dtype)
    out, lse = fmha.attention(q, k, v, return_lse=True)
    check((out, lse), expected(q, k, v), dtype)
    assert out.dtype == dtype
    assert torch.equal(fmha.attention(q, k, v), out)


@pytest.mark.parametrize(
    ("options", "left", "right"),
    [
        ({"causal": True}, None, 0),
        ({"window": 5}, 4, 0),
        ({"window": 5, "causal": True}, 4, 0),
        ({"band": (3, 7)}, 3, 7),
        ({"band": [3, 7], "causal": True}, 3, 0),
    ],
)
def test_masks(options, left, right):
    q, k, v = qkv(queries=24, keys=20)
    check(fmha.attention(q, k, v, return_lse=True, **options), expected(q, k, v, band(24, 20, left, right)))


def test_scale_softcap_and_sink():
    q, k, v = qkv()
    options = {"scale": 0.3, "softcap": 2.0, "sink": floats(4) + 3}
    check(fmha.attention(q, k, v, return_lse=True, **options), expected(q, k, v, **options))


@pytest.mark.parametrize(("dim", "v_dim"), [(64, 64), (512, 512), (576, 512)])
def test_k_as_v(dim, v_dim):
    q, k, _ = qkv(batch=1, queries=3, kv_heads=1, dim=dim)
    check(fmha.attention(q, k), expected(q, k, k[..., :v_dim]))


def test_narrower_v():
    q, k, v = qkv(batch=1, dim=192)
    check(fmha.attention(q, k, v[..., :128]), expected(q, k, v[..., :128]))


def test_views_are_read_and_written_in_place():
    q, k, v = normal(2, 20, 3, 4, 64).unbind(2)
    padded = normal(2, 4, 20, 72).fill_(7)
    out = padded[..., :64].transpose(1, 2)
    assert fmha.attention(q, k, v, out=out) is out
    check(out, expected(q, k, v))
    assert (padded[..., 64:] == 7).all()


def test_transposed_v_is_recognised():
    q, k, v = qkv()
    check(fmha.attention(q, k, v.permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)), expected(q, k, v))


@pytest.mark.parametrize("page_size", [None, 1, 8])
def test_lengths_and_pages(page_size):
    q, k, v = qkv(batch=3, queries=2)
    lens = ints([40, 0, 13])
    visible = torch.arange(40, device=DEVICE) < lens[:, None, None]
    reference, table = expected(q, k, v, visible), None
    k[2, 13:] = v[2, 13:] = torch.nan
    if page_size:
        (k, table), (v, _) = paged(k, page_size), paged(v, page_size)
    check(fmha.attention(q, k, v, kv_lens=lens, page_table=table, return_lse=True), reference)


@pytest.mark.parametrize("hints", [{}, {"max_seqlen_q": 15, "max_seqlen_k": 22}])
def test_ragged(hints):
    q, k, v = qkv(batch=1)
    starts_q, starts_k = [0, 5, 5, 20], [0, 22, 25, 40]
    out = fmha.attention(
        q[0], k[0], v[0], cu_seqlens_q=ints(starts_q), cu_seqlens_k=ints(starts_k), causal=True, **hints
    )
    visible = map(band, torch.tensor(starts_q).diff(), torch.tensor(starts_k).diff(), [None] * 3, [0] * 3)
    check(out[None], expected(q, k, v, torch.block_diag(*visible)))


def test_an_fp8_q_asks_for_fp8_products():
    codes = [x.to(torch.float8_e4m3fn) for x in qkv(heads=2, kv_heads=2)]
    scales = {f"{name}_scale": floats(2).abs() + 0.5 for name in "qkv"}
    out = fmha.attention(*codes, **scales)
    right = expected(*(x.double() * scale[:, None] for x, scale in zip(codes, scales.values(), strict=True)))
    assert out.dtype == torch.bfloat16
    assert worst_row(out, right) <= TOLERANCE[torch.float8_e4m3fn]
    with pytest.raises(ValueError, match="q_scale"):
        fmha.attention(*codes, **scales | {"q_scale": None})
    with pytest.raises(ValueError, match="FP8 cache"):
        fmha.attention(codes[0], codes[1].bfloat16(), q_scale=scales["q_scale"])


def test_fp8_cache_is_appended_to_and_read():
    q, k, v = qkv(queries=1, keys=16)
    scales = {"k_scale": floats(2).abs() + 0.01, "v_scale": floats(2).abs() + 0.01}
    caches = torch.zeros(4, 2, 8, 2, 64, device=DEVICE).to(torch.float8_e4m3fn).unbind(1)
    slots = ints(range(32))
    fmha.append(caches[0], k.flatten(0, 1), slots, v=caches[1], new_v=v.flatten(0, 1), **scales)
    stored = []
    for cache, rows, scale in zip(caches, (k, v), scales.values(), strict=True):
        quantised = (rows / scale[:, None]).clamp(-448, 448).to(torch.float8_e4m3fn).float()
        assert torch.equal(cache.float().reshape(rows.shape), quantised)
        stored.append(quantised * scale[:, None])
    out = fmha.attention(q, *caches, page_table=ints([[0, 1], [2, 3]]), kv_lens=ints([16, 16]), **scales)
    check(out, expected(q, *stored))


def test_unnormalised_and_row_max():
    q, k, v = qkv()
    z, reference = scores(q, k), expected(q, k, v)
    partial = fmha.attention(q, k, v, unnormalised=True)
    check((partial.out / partial.row_sum[..., None], partial.lse), reference)
    row_max = torch.empty_like(partial.row_max)
    check(fmha.attention(q, k, v, row_max=row_max), reference)
    for found in (row_max, partial.row_max):
        torch.testing.assert_close(found, z.amax(-1).float(), atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(partial.row_max + partial.row_sum.log(), partial.lse)


@pytest.mark.parametrize("options", [{"splits": 1}, {"splits": 3}, {"max_sms": 2}, {"arch": "sm80"}])
def test_ways_to_run(options):
    q, k, v = qkv(batch=1, queries=1, keys=400)
    check(fmha.attention(q, k, v, return_lse=True, **options), expected(q, k, v))


def test_those_ways_are_not_ignored():
    q, k, v = qkv(batch=1, queries=1, keys=2000)
    sums = [fmha.attention(q, k, v, unnormalised=True, splits=splits).out for splits in (1, 3)]
    assert not torch.equal(*sums)
    with pytest.raises(RuntimeError, match="sm100 kernels do not run on an sm90 device"), fmha.simulator("sim90"):
        fmha.attention(q.cpu(), k.cpu(), v.cpu(), arch="sm100")


@pytest.mark.parametrize("sparse", [False, True])
def test_one_sm_splits_no_row(sparse):
    q, k, _ = qkv(batch=1, queries=1, keys=2000, heads=8, kv_heads=1, dim=512)
    function, *inputs = (fmha.sparse_attention, q, k, ints([[range(2000)]])) if sparse else (fmha.attention, q, k)
    free, confined, whole = (
        function(*inputs, unnormalised=True, **options).out
        for options in ({}, {"max_sms": 1}, {"max_sms": 1, "splits": 1})
    )
    assert torch.equal(confined, whole)
    assert not torch.equal(confined, free)


@pytest.mark.parametrize("function", [fmha.attention, fmha.sparse_attention])
def test_every_keyword_is_documented(function):
    lines = (fmha.attention.__doc__ + function.__doc__).splitlines()
    documented = {name.strip() for line in lines if ": " in line for name in line.partition(": ")[0].split(",")}
    assert {"max_sms", "softcap"} < set(inspect.signature(function).parameters) <= documented


def test_batch_invariant():
    q, k, v = qkv(batch=3, queries=1, keys=600, kv_heads=1)
    alone = fmha.attention(q[2:], k[2:], v[2:], batch_invariant=True)
    assert torch.equal(fmha.attention(q, k, v, batch_invariant=True)[2:], alone)


def test_no_queries_and_no_keys():
    assert fmha.attention(*qkv(queries=0)).shape == (2, 0, 4, 64)
    q, k, v = qkv(keys=0)
    check(fmha.attention(q, k, v, return_lse=True), expected(q, k, v))


@pytest.mark.parametrize("join", [list, torch.stack])
def test_merge(join):
    q, k, v = qkv()
    sink, cuts = floats(4) + 3, itertools.pairwise([0, 7, 7, 40])
    outs, lses = zip(*(fmha.attention(q, k[:, a:b], v[:, a:b], return_lse=True) for a, b in cuts), strict=True)
    check(fmha.merge(join(outs), join(lses), sink), expected(q, k, v, sink=sink))
