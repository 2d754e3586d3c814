"""Two processes that each hold part of the keys."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

import fmha
import fmha.distributed
from support import SIMULATOR, band, check, expected, floats, needs_gpu, qkv


def rank_main(rank, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), world_size=2, rank=rank)
    torch.manual_seed(0)
    (q, k, v), sink = qkv(batch=1), floats(4) + 3
    # Under the causal mask, the first seven queries see none of the second rank's keys.
    own = [tensor.tensor_split([27], dim=1)[rank] for tensor in (k, v)]
    with fmha.simulator(SIMULATOR):
        check(fmha.distributed.attention(q, *own, sink=sink, return_lse=True), expected(q, k, v, sink=sink))
        out = fmha.distributed.attention(q, *own, causal=True)
        check(out, expected(q, k, v, band(20, 40, None, 0)))
        assert torch.equal(fmha.distributed.attention(q, *own, causal=True, keys_after=(13, 0)[rank]), out)
    dist.destroy_process_group()


def test_two_ranks_give_attention_over_all_keys(tmp_path):
    torch.multiprocessing.spawn(rank_main, (tmp_path / "store",), nprocs=2)


@needs_gpu
def test_one_rank_over_nccl(tmp_path, monkeypatch):
    """NCCL takes one rank for each GPU."""
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl", f"file://{tmp_path / 'store'}", timedelta(seconds=120), world_size=1, rank=0)
    try:
        (q, k, v), sink = qkv(), floats(4) + 3
        result = fmha.distributed.attention(q, k, v, causal=True, sink=sink, return_lse=True)
        check(result, expected(q, k, v, band(20, 40, None, 0), sink=sink))
    finally:
        dist.destroy_process_group()
