"""The FlashAttention layers under `torch.compile` and in CUDA graphs, where they must give their eager bits."""

from unittest import mock

import pytest
import torch

from flash_support import angles
from fmha.compat import flash_attn, flash_attn_3, vllm_flash_attn
from support import compiled, floats, ints, needs_gpu, normal, qkv


def decode(dim):
    def call(lens, q, k, v, new, cos, sin, pads):
        return flash_attn.flash_attn_with_kvcache(
            q, k, v, new, new, cos, sin, lens, cache_leftpad=pads, causal=True, return_softmax_lse=True
        )

    # Quarters make every sum exact, however a compiler fuses it.
    tables = (x.mul(4).round().div(4) for x in angles(8, 32))
    return call, [*qkv(queries=1, keys=8, dim=dim), normal(2, 1, 2, dim), *tables, ints([1, 2])]


def ragged_mla():
    def call(lens, q, cache, new, starts):
        return flash_attn_3.flash_attn_with_kvcache(
            q[..., 512:], cache[..., 512:], cache[..., :512], new[..., 512:], new[..., :512], q[..., :512],
            cache_seqlens=lens, cu_seqlens_q=starts, cu_seqlens_k_new=starts, max_seqlen_q=2, sm_margin=1,
            return_softmax_lse=True,
        )[:2]  # fmt: skip

    return call, [normal(3, 2, 576), normal(2, 8, 1, 576), normal(3, 1, 576), ints([0, 1, 3])]


def seqused():
    def call(lens, x, starts):
        return flash_attn_3.flash_attn_varlen_func(x, x, x, starts, starts, 6, 6, lens, lens, return_attn_probs=True)

    return call, [normal(12, 2, 64), ints([0, 6, 12])]


def vllm_step():
    def call(lens, q, cache, starts, table, descale, sinks, out):
        return vllm_flash_attn.flash_attn_varlen_func(
            q, cache[0], cache[1], 2, starts, 8, seqused_k=lens, block_table=table, k_descale=descale,
            v_descale=descale, s_aux=sinks, out=out, return_softmax_lse=True,
        )  # fmt: skip

    cache, descale = normal(2, 2, 8, 2, 64, dtype=torch.float8_e4m3fn), 2 ** floats(2, 2).round()
    return call, [normal(3, 4, 64), cache, ints([0, 1, 3]), ints([[1], [0]]), descale, normal(4), normal(3, 4, 64)]


CASES = {"decode": lambda: decode(64), "padded": lambda: decode(59), "mla": ragged_mla, "seqused": seqused}
CASES["vllm"] = vllm_step


def assert_same(results, inputs, call, lens, before):
    """`before` holds copies of the inputs from before the call, which may have written to them."""
    out, lse = call(lens, *before)
    assert torch.equal(results[0], out)
    torch.testing.assert_close(results[1], lse)
    assert all(torch.equal(a.float(), b.float()) for a, b in zip(inputs, before, strict=True))


@pytest.mark.parametrize(("case", "dynamic"), [*((case, False) for case in CASES), ("padded", True), ("mla", True)])
def test_compiles(case, dynamic):
    (call, inputs), lens = CASES[case](), ints([3, 5])
    before = [x.clone() for x in inputs]
    assert_same(compiled(call, dynamic=dynamic)(lens, *inputs), inputs, call, lens, before)


@pytest.mark.parametrize("case", ["mla", "vllm"])
def test_no_view_is_searched(case):
    """Inductor would ignore its offset, and only on a GPU."""
    call, inputs = CASES[case]()
    with mock.patch.object(torch, "searchsorted", wraps=torch.searchsorted) as search:
        call(ints([3, 5]), *inputs)
    assert {it.args[0].storage_offset() for it in search.call_args_list} == {0}


@needs_gpu
@pytest.mark.parametrize("case", CASES)
def test_one_graph_serves_any_lengths(case):
    (call, inputs), lens, graph = CASES[case](), ints([2, 2]), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call(lens, *inputs)
    for lengths in ([3, 5], [6, 2]):
        before = [x.clone() for x in inputs]
        lens.copy_(ints(lengths))
        graph.replay()
        assert_same(results, inputs, call, lens, before)
