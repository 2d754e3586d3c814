"""Bad calls raise an error that names what is wrong."""

import contextvars

import pytest
import torch
from torch.autograd import forward_ad

import fmha
from support import ints, normal, qkv


def without_memory(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            lambda q, k, v: {"q": q.float()},
            TypeError,
            "`q` must be torch.bfloat16 or torch.float16 or torch.float8_e4m3fn or torch.uint8, not torch.float32",
        ),
        (lambda q, k, v: {"v": v.half()}, TypeError, "`v` must be torch.bfloat16, not torch.float16"),
        (lambda q, k, v: {"kv_lens": ints([1, 2]).long()}, TypeError, "`kv_lens` must be torch.int32"),
        (lambda q, k, v: {"kv_lens": [1, 2]}, TypeError, "`kv_lens` must be a torch.Tensor, not list"),
        (lambda q, k, v: {"q": None}, TypeError, "`q` must be a torch.Tensor"),
        (lambda q, k, v: {"window": 2.5}, TypeError, "window"),
        (lambda q, k, v: {"window": ints(2).to("cuda" if q.is_cuda else "meta")}, TypeError, "would synchronise"),
        (lambda q, k, v: {"window": torch.tensor([2, 3])}, TypeError, "`window` must be one number"),
        (lambda q, k, v: {"k": None}, ValueError, "`k` is missing"),
        (lambda q, k, v: {"q": q[0]}, ValueError, r"`q` must be \[batch, tokens, heads, dim\]"),
        (lambda q, k, v: {"v": v[:, :9]}, ValueError, r"`v` must have shape \[2, 40, 2, 64\]"),
        (lambda q, k, v: {"out": q[:1].clone()}, ValueError, "`out` must have shape"),
        (lambda q, k, v: {"out": q}, ValueError, "`out` is written, and overlaps `q`"),
        (lambda q, k, v: {"row_max": q.view(torch.float32).flatten()[:160].view(2, 20, 4)}, ValueError, "overlaps `q`"),
        (lambda q, k, v: {"v": torch._neg_view(v)}, ValueError, "`v` is a lazily negated view"),
        (lambda q, k, v: {"out": torch._neg_view(q.clone())}, ValueError, "`out` is a lazily negated view"),
        (lambda q, k, v: {"v": without_memory(v)}, ValueError, "`v` has no memory"),
        (lambda q, k, v: {"v": without_memory(torch.stack([v, v])[1])}, ValueError, "`v` has no memory"),
        (lambda q, k, v: {"q": q[:, :, :3]}, ValueError, "3 query heads are no multiple of 2"),
        (lambda q, k, v: {"q": normal(2, 20, 4, 128)[..., ::2]}, ValueError, "`q` must be contiguous in dimension 3"),
        (lambda q, k, v: {"q": normal(2, 20, 4, 72)[..., 1:65]}, ValueError, "`q` starts at"),
        (lambda q, k, v: {"k": k.to("meta")}, ValueError, "`k` is on meta"),
        (lambda q, k, v: {"page_table": ints([[0], [1]])}, ValueError, "`kv_lens` is missing"),
        (lambda q, k, v: {"k_scale": ints([1, 1]).float()}, ValueError, "`k_scale` is not used"),
        (lambda q, k, v: {"window": -1}, ValueError, "window must not be negative"),
        (lambda q, k, v: {"window": 0}, ValueError, "window must hold at least one key"),
        (lambda q, k, v: {"window": 4, "band": (1, 1)}, ValueError, "give one at most"),
        (lambda q, k, v: {"band": (3, None)}, ValueError, "band"),
        (lambda q, k, v: {"swa_len": 4}, ValueError, "swa_len needs n_comp"),
        (lambda q, k, v: {"max_seqlen_q": 4}, ValueError, "max_seqlen_q goes with cu_seqlens_q"),
        (lambda q, k, v: {"splits": 0}, ValueError, "split"),
        (lambda q, k, v: {"max_sms": 0}, ValueError, "max_sms must be at least 1"),
        (lambda q, k, v: {"max_sms": -1}, ValueError, "max_sms must not be negative"),
        (lambda q, k, v: {"clear_padding": True}, ValueError, "only ragged queries"),
        (lambda q, k, v: {"casual": True}, TypeError, "unexpected keyword argument 'casual'"),
        (lambda q, k, v: {"band_left": None}, TypeError, "unexpected keyword argument 'band_left'"),
        (lambda q, k, v: {"scale": float("nan")}, ValueError, "scale must be finite"),
        (lambda q, k, v: {"arch": "hopper"}, ValueError, "arch must be sm80, sm90 or sm100"),
        (lambda q, k, v: {"q": q[:, :1].expand(-1, 1 << 30, -1, -1)}, ValueError, "too many query rows"),
    ],
)
def test_attention(change, error, message):
    q, k, v = qkv()
    with pytest.raises(error, match=message):
        fmha.attention(**{"q": q, "k": k, "v": v} | change(q, k, v))


def test_sparse_keys_need_indices_or_a_window():
    q, pool = normal(1, 1, 8, 512), normal(1, 4, 1, 512)
    with pytest.raises(ValueError, match="`indices` is missing"):
        fmha.sparse_attention(q, pool)
    with pytest.raises(ValueError, match="`page_table` is missing"):
        fmha.sparse_attention(q, pool, window=4)


def test_sparse_attention_refuses_the_keywords_of_attention():
    with pytest.raises(TypeError, match="unexpected keyword argument 'causal'"):
        fmha.sparse_attention(normal(1, 1, 8, 512), normal(1, 4, 1, 512), ints([[[0]]]), causal=True)


def test_merge_needs_matching_parts():
    out, lse = normal(3, 2, 64), normal(3, 2).float()
    with pytest.raises(ValueError, match="one or more tensors"):
        fmha.merge([], [])
    with pytest.raises(ValueError, match=r"lses \[parts, ..., heads\]"):
        fmha.merge([out, out], [lse])


def test_cpu_tensors_need_a_simulator():
    q, k, v = (tensor.cpu() for tensor in qkv(batch=1, queries=1))
    fmha.attention(q, k, v)
    unselected = contextvars.copy_context()
    unselected.run(fmha._devices.selected_simulator.set, None)
    with pytest.raises(ValueError, match="takes CUDA tensors, and these are on cpu"):
        unselected.run(fmha.attention, q, k, v)
    with pytest.raises(ValueError, match="the simulators are sim80, sim90, sim100"), fmha.simulator("cuda"):
        pass


def test_gradients():
    q, k, v = qkv(batch=1, queries=4, keys=4)
    v.requires_grad_()
    assert not fmha.attention(q, k, v).requires_grad
    with torch.enable_grad():
        with pytest.raises(RuntimeError, match="`v` requires gradients, but fmha is for inference"):
            fmha.attention(q, k, v)
        out = fmha.dsv4.dsv4_sparse_fmha(q, k, v, None, 1.0, 0, False, 0)
        with pytest.raises(RuntimeError, match="no backward pass"):
            out.sum().backward()
        with pytest.raises(RuntimeError, match="`scale` requires gradients"):
            fmha.attention(q, k, scale=torch.tensor(0.1, requires_grad=True))
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="`k` has a tangent"):
        fmha.attention(q, forward_ad.make_dual(k, k))
