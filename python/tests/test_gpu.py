"""Streams, graphs and memory, which the simulator has none of."""

from concurrent.futures import ThreadPoolExecutor

import torch

import fmha
from support import DEVICE, check, expected, ints, needs_gpu, paged, qkv

pytestmark = needs_gpu


def test_one_graph_serves_any_lengths():
    q, k, v = qkv(batch=3, queries=1, keys=4096, dim=128)
    (k_pages, table), (v_pages, _), lens = paged(k, 16), paged(v, 16), ints([1, 1, 1])
    graph = torch.cuda.CUDAGraph()
    # There is no call beforehand, so planning happens inside the capture.
    with torch.cuda.graph(graph):
        result = fmha.attention(q, k_pages, v_pages, page_table=table, kv_lens=lens, return_lse=True)
    for lengths in ([4096, 0, 77], [5, 3000, 4095]):
        lens.copy_(ints(lengths))
        graph.replay()
        check(result, expected(q, k, v, torch.arange(4096, device=DEVICE) < lens[:, None, None]))


def test_work_is_ordered_on_the_current_stream():
    q, k, v = qkv()
    right, late = fmha.attention(q, k, v), torch.zeros_like(v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        late.copy_(v)
        assert torch.equal(fmha.attention(q, k, late), right)


def test_threads_that_have_never_used_cuda():
    q, k, v = qkv(keys=999)
    outs = [torch.empty_like(q) for _ in range(8)]
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda out: fmha.attention(q, k, v, out=out), outs))
    assert all(torch.equal(out, fmha.attention(q, k, v)) for out in outs)


def test_memory_beyond_the_output_is_small():
    q, k, v = qkv(batch=1, queries=4096, keys=65536, heads=8, dim=128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = fmha.attention(q, k, v)
    assert torch.cuda.max_memory_allocated() - before <= out.nbytes + (32 << 20)
