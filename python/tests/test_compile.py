"""The custom ops keep torch's rules, and calls compile into one graph."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import fmha
from support import compiled, floats, ints, normal, qkv


def appended_with_rope(latent, rope, rows, slots):
    latent, rope = latent.clone(), rope.clone()
    fmha.append(latent, rows[..., :512], slots, k_rope=rope, new_k_rope=rows[..., 512:])
    return torch.cat([latent, rope], -1)


def appended(cache, rows, slots):
    cache = cache.clone()
    fmha.append(cache, rows, slots)
    return cache


def compressed(pool, state, kv, bias, lens, pages, table):
    pool, state = pool.clone(), state.clone()
    fmha.compress(pool, kv, kv, bias, state, compress_ratio=4, kv_lens=lens, page_table=pages, rope_table=table)
    return pool, state


CALLS = {
    "attention": lambda: (lambda *x: fmha.attention(*x, window=9, return_lse=True), qkv(batch=1, queries=4)),
    "sparse_attention": lambda: (fmha.sparse_attention, (normal(1, 1, 8, 512), normal(2, 4, 1, 512), ints([[[5, 2]]]))),
    "merge": lambda: (fmha.merge, (normal(2, 3, 4, 64), floats(2, 3, 4), floats(4))),
    "append_with_rope": lambda: (
        appended_with_rope,
        (normal(2, 4, 1, 512), normal(2, 4, 1, 64), normal(2, 1, 576), ints([6, 1])),
    ),
    "append": lambda: (appended, (normal(2, 4, 1, 64), normal(2, 1, 64), ints([6, 1]))),
    "norm_rope": lambda: (fmha.norm_rope, (normal(2, 3, 128), ints([1, 0]), floats(2, 64))),
    "compress": lambda: (
        compressed,
        (
            normal(1, 2, 1, 128),
            *(floats(*shape) for shape in [(1, 8, 512), (1, 3, 256), (4, 256)]),
            ints([5]),
            ints([[0]]),
            floats(2, 64),
        ),
    ),
    "index_topk": lambda: (
        lambda q, k, weights, lens: fmha.index_topk(q, k, weights, 3, kv_lens=lens),
        (normal(1, 2, 4, 128), normal(1, 9, 1, 128), floats(1, 2, 4), ints([36])),
    ),
    "dsv4_sparse_fmha": lambda: (
        lambda *x: fmha.dsv4.dsv4_sparse_fmha(*x, 0.1, 5, True, 2),
        (normal(2, 4, 64), normal(9, 64), normal(9, 64), floats(2)),
    ),
}


class OpCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls += [(op, args)] if op.namespace == "fmha" else []
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", CALLS)
def test_compiles_whole_and_passes_opcheck(name):
    function, inputs = CALLS[name]()
    torch.testing.assert_close(compiled(function)(*inputs), function(*inputs), atol=0, rtol=0)
    with OpCalls() as seen:
        function(*inputs)
    [(op, arguments)] = seen.calls
    assert op is getattr(torch.ops.fmha, name).default
    torch.library.opcheck(op, arguments)


def test_one_graph_serves_every_length():
    def layer(q, k, v):
        return fmha.dsv4.dsv4_attention(q, k, v, n_comp=k.shape[0] // 2, is_causal=True, sink_bias=0.5) * 2

    function = compiled(layer, dynamic=True)
    for length, stance in ((9, "default"), (22, "fail_on_recompile")):
        inputs = normal(2, length - 4, 64), normal(length, 64), normal(length, 64)
        with torch.compiler.set_stance(stance):
            assert torch.equal(function(*inputs), layer(*inputs))


def test_compiled_call_fills_out():
    q, k, v = qkv(batch=1, queries=4)
    out = torch.zeros_like(q)
    compiled(lambda: fmha.attention(q, k, v, out=out))()
    assert torch.equal(out, fmha.attention(q, k, v))


def test_ragged_results_are_not_filled_beforehand():
    x, starts, graphs = normal(4, 1, 64), ints([0, 2]), []
    function = compiled(fmha.attention, backend=lambda graph, _: graphs.append(graph.code) or graph)
    out, lse = function(x, x, cu_seqlens_q=starts, cu_seqlens_k=starts, return_lse=True, max_sms=2)
    assert (out[2:] == 0).all()
    assert (lse[2:] == -torch.inf).all()
    [code] = graphs
    assert code.count("new_empty(") == 2
    assert "fill" not in code


def test_the_op_takes_only_its_first_arguments():
    q, k, v = qkv(batch=1, queries=4)
    out = torch.empty_like(q)
    tensors = [q, k, v, *[None] * 8, out, None, None, None]
    torch.ops.fmha.attention(*tensors, True, *[None] * 6, False, 0.3, 2.0, None, False, None, False, None)
    assert torch.equal(out, fmha.attention(q, k, v, causal=True, scale=0.3, softcap=2.0))
