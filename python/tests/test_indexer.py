"""Each argument of `index_topk` reaches the kernels with its documented meaning."""

import pytest
import torch

import fmha
from bench import indexer
from bench.indexer import FP8, Indexer, list_error
from support import DEVICE, floats, ints, normal, paged


def check(lists, q, keys, weights, visible):
    """`q`, `weights` and `lists` are `[tokens, ...]` of one sequence."""
    for token, count in enumerate(visible):
        chosen = lists[token, :count]
        assert (chosen.diff() > 0).all()
        assert (lists[token, count:] == -1).all()
        assert list_error(q[token], keys[:count], weights[token], lists[token]) <= 0.05


def test_bf16_keys_dense_and_paged():
    q, k, weights, lens = normal(2, 3, 5, 128), normal(2, 64, 1, 128), normal(2, 3, 5), ints([256, 41])
    lists = fmha.index_topk(q, k, weights, 20, kv_lens=lens)
    assert (lists.shape, lists.dtype) == ((2, 3, 20), torch.int32)
    for sequence, visible in enumerate([(63, 63, 64), (9, 10, 10)]):
        check(lists[sequence], q[sequence], k[sequence, :, 0], weights[sequence], visible)
    pool, table = paged(k, 16)
    assert torch.equal(fmha.index_topk(q, pool, weights, 20, kv_lens=lens, page_table=table, splits=2), lists)


@pytest.mark.parametrize("fp4", [False, True])
def test_records_with_ragged_queries_and_their_scales(fp4):
    work = Indexer(2, 2, 150, fp4=fp4)
    with DEVICE:
        x = work.inputs()
    q, weights, scales = x["q"].view(FP8).flatten(0, 1), x["weights"].flatten(0, 1), floats(4, 64).abs()
    out, ragged = ints([[7] * 30] * 4), {"cu_seqlens_q": ints([0, 1, 3]), "max_seqlen_q": 2}
    options = {"kv_lens": ints([150, 90]), "page_table": x["page_table"], "compress_ratio": 1, "q_scale": scales}
    assert fmha.index_topk(q, x["k"], weights, 30, out=out, **options, **ragged) is out
    for sequence, tokens, visible in ((0, slice(0, 1), [150]), (1, slice(1, 3), [89, 90])):
        check(out[tokens], q[tokens], work.keys(x, sequence, 1)[0][:, 0], (weights * scales)[tokens], visible)
    assert (out[3] == -1).all()


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"topk": 0}, ValueError, "topk must be at least 1"),
        ({"topk": 2049}, ValueError, "limit of 2048"),
        ({"compress_ratio": 0}, ValueError, "compress_ratio"),
        ({"splits": 0}, ValueError, "splits"),
        ({"kv_lens": None}, ValueError, "`kv_lens` is missing"),
        ({"q": lambda: normal(1, 1, 65, 128)}, ValueError, "limit of 64"),
        ({"q": lambda: normal(1, 1, 2, 64)}, ValueError, "`q` must have shape"),
        ({"q": lambda: normal(1, 1, 2, 128).to(FP8)}, TypeError, "`q` must be torch.bfloat16"),
        ({"k": lambda: normal(1, 8, 1, 128).to(FP8)}, ValueError, "132 or 68 bytes"),
        ({"k": lambda: normal(2, 8, 1, 128)}, ValueError, "`k` must have shape"),
        ({"weights": lambda: floats(1, 1, 2).half()}, TypeError, "`weights` must be"),
        ({"out": lambda: ints([[[0] * 4]])}, ValueError, "`out` must have shape"),
    ],
)
def test_refusals(change, error, words):
    call = {"q": normal(1, 1, 2, 128), "k": normal(1, 8, 1, 128), "weights": floats(1, 1, 2), "topk": 3}
    call |= {"kv_lens": ints([32])} | {name: it() if callable(it) else it for name, it in change.items()}
    with pytest.raises(error, match=words):
        fmha.index_topk(**call)


@pytest.mark.parametrize("options", [{}, {"fp4": True}, {"rising": True}, {"one_head": True}])
def test_the_benchmark_passes_our_lists_and_fails_others(options):
    work = Indexer(2, 2, 100, 10, **options)
    with DEVICE:
        x = work.inputs()
    lists = work.ours(fmha, x)()
    assert work.error(x, lists) <= 0.1
    assert work.error(x, (lists + 50) % 99) == work.error(x, lists[..., :1].expand_as(lists)) == torch.inf
    if work.rising:
        assert lists[0, 1].tolist() == list(range(90, 100))
    if work.fp4:
        assert torch.equal(indexer.values(indexer.as_fp8(x["k"])), indexer.values(x["k"]))
