"""Calls as vLLM's back ends make them."""

import pytest
import torch

from flash_support import alibi_bias, no_copy_of
from fmha.compat.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata, is_fa_version_supported
from support import band, check, expected, floats, ints, normal, paged, qkv

VISIBLE = torch.block_diag(band(1, 16, 8, 0).roll(-5, 1), band(3, 16, 8, 0))
"""Of a batch with 1 and 3 queries, 11 and 16 keys, and a window of 9."""


def step(q, k, v, table, **options):
    return flash_attn_varlen_func(
        q=q, k=k, v=v, cu_seqlens_q=ints([0, 1, 4]), max_seqlen_q=3, seqused_k=ints([11, 16]), max_seqlen_k=1,
        causal=True, window_size=[8, 0], block_table=table, **options,
    )  # fmt: skip


def whole(x):
    return x.flatten(0, 1)[None]


@pytest.mark.parametrize(("dtype", "dim"), [(torch.bfloat16, 64), (torch.bfloat16, 60), (torch.float8_e4m3fn, 64)])
def test_a_step_with_sinks(dtype, dim):
    q, (_, k, v), sinks = normal(6, 4, dim), qkv(keys=16, dim=dim, dtype=dtype), normal(4)
    cache = torch.stack([paged(x.float(), 8)[0] for x in (k, v)], 1).to(dtype)
    out, descale = torch.full_like(q, 7), floats(1).abs().expand(2, 2)
    metadata = torch.zeros_like(ints(range(9)))
    found = get_scheduler_metadata(2, 3, 16, 4, 2, dim, ints([11, 16]), page_size=8)
    metadata[: len(found)] = found
    result, lse = step(
        q, *cache.unbind(1), paged(k.float(), 8)[1], out=out, s_aux=sinks, scheduler_metadata=metadata[: len(found)],
        q_descale=descale, k_descale=descale, v_descale=descale, num_splits=32, fa_version=3, return_softmax_lse=True,
    )  # fmt: skip
    factor = descale[0, 0] if dtype.itemsize == 1 else 1
    right, right_lse = expected(q[None, :4], *(whole(x.double()) * factor for x in (k, v)), VISIBLE, sinks)
    check((out[None, :4], lse.T[None, :4]), (right, right_lse.logaddexp(sinks.double())))
    assert result is out
    assert (out[4:] == 7).all()


def test_descales_of_each_ragged_sequence():
    q, (_, k, v), descale = normal(4, 4, 64), qkv(keys=16, dtype=torch.float8_e4m3fn), floats(2, 2).abs()
    out = step(q, k, v, None, k_descale=descale, v_descale=descale)
    check(out[None], expected(q[None], *(whole(x.double() * descale[:, None, :, None]) for x in (k, v)), VISIBLE))
    with pytest.raises(ValueError, match="k_descale"):
        step(q, k, v, None, k_descale=descale[0])


def test_alibi():
    q, (_, k, v), slopes = normal(4, 4, 64), qkv(keys=16), floats(4).abs()
    bias = alibi_bias(slopes, 3, 16)
    check(
        step(q, k, v, None, alibi_slopes=slopes)[None, 1:],
        expected(q[None, 1:], k[1:], v[1:], band(3, 16, 8, 0), bias=bias),
    )


def test_mla_decode():
    q, rows = normal(4, 2, 576), normal(2, 16, 1, 576)
    pages, table = paged(rows, 8)
    k, v = (x.unsqueeze(-2) for x in (pages[:, :, 0, 512:], pages[:, :, 0, :512]))
    with no_copy_of(pages):
        out = step(q[..., 512:] / 4, k, v, table, q_v=q[..., :512] / 4, fa_version=3)
    check(out[None], expected(q[None] / 4, whole(rows), whole(rows)[..., :512], VISIBLE, scale=64**-0.5))


@pytest.mark.parametrize(("fa_version", "blank"), [(2, torch.inf), (3, -torch.inf)])
def test_prefill_and_each_versions_lse(fa_version, blank):
    q, k, v = normal(4, 2, 192), normal(3, 2, 192), normal(3, 2, 128)
    assert is_fa_version_supported(fa_version)
    out, lse = flash_attn_varlen_func(
        q, k, v, 4, ints([0, 4]), 3, ints([0, 3]), causal=True, return_softmax_lse=True, fa_version=fa_version
    )
    right, right_lse = expected(q[None], k[None], v[None], band(4, 3, None, 0))
    check((out[None], lse.T[None]), (right, right_lse.where(right_lse.isfinite(), blank)))


@pytest.mark.parametrize(
    ("name", "error"),
    [
        *((name, NotImplementedError) for name in ("dropout_p", "cp_world_size", "mask_mod")),
        *((name, ValueError) for name in ("fa_version", "cu_seqlens_k")),
    ],
)
def test_refuses_by_name(name, error):
    with pytest.raises(error, match=name):
        step(normal(4, 4, 64), *qkv(keys=16)[1:], None, **{name: 5})
