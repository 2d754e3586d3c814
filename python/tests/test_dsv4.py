"""The head-major functions with the segmented mask."""

import pytest
import torch

from fmha import dsv4
from support import DEVICE, check, expected, floats, normal


def reference(q, k, v, n_comp=0, swa_len=None, is_causal=False, sink_bias=0.0):
    """Takes and gives `[batch, heads, tokens, dim]`."""
    s, i = torch.arange(k.shape[2], device=DEVICE) - n_comp, torch.arange(q.shape[2], device=DEVICE)[:, None]
    visible = (s < (k.shape[2] if swa_len is None else swa_len)) & ((s <= i) | (not is_causal))
    bias = torch.as_tensor(sink_bias, device=DEVICE).view(-1, 1) * (s >= 0)
    return expected(*(x.transpose(1, 2) for x in (q, k, v)), visible, bias=bias)[0].transpose(1, 2)


@pytest.mark.parametrize("function", [dsv4.dsv4_attention, dsv4.dsv4_attention_per_head])
@pytest.mark.parametrize("per_head", [False, True])
def test_segmented_mask(function, per_head):
    q, k, v = normal(2, 4, 24, 64), normal(2, 2, 48, 64), normal(2, 2, 48, 64)
    options = {"n_comp": 9, "swa_len": 17, "is_causal": True, "sink_bias": floats(4) if per_head else 0.5}
    check(function(q, k, v, **options), [reference(q, k, v, **options)])


@pytest.mark.parametrize("q_shape", [(4,), (2, 4)])
@pytest.mark.parametrize("kv_shape", [(), (2,)])
def test_missing_dimensions_are_shared(q_shape, kv_shape):
    q, k, v = normal(*q_shape, 5, 64), normal(*kv_shape, 30, 64), normal(*kv_shape, 30, 64)
    batched = q.view(-1, 4, 5, 64)
    whole = (x.view(1, -1, 30, 64).expand(len(batched), -1, -1, -1) for x in (k, v))
    out = dsv4.dsv4_attention(q, k, v)
    assert out.is_contiguous()
    check(out, [reference(batched, *whole).view(q.shape)])


@pytest.mark.parametrize(("swa_len", "limit"), [(0, None), (6, 6)])
def test_custom_op(swa_len, limit):
    q, k, v, bias = normal(4, 8, 64), normal(1, 30, 64), normal(1, 30, 64), floats(4)
    out = torch.ops.fmha.dsv4_sparse_fmha(q, k, v, bias, 0.125, swa_len, False, 3)
    check(out, [reference(q[None], k[None], v[None], 3, limit, False, bias)[0]])
