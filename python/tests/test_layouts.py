"""Caches and index tensors as servers keep them."""

import pytest
import torch

import fmha
from support import DEVICE, check, compiled, expected, ints, normal, paged, qkv


def test_u32_tables_and_lengths():
    q, k, v = qkv(queries=1, keys=48)
    (k_pages, table), (v_pages, _) = paged(k, 16), paged(v, 16)
    keys = {"page_table": table.view(torch.uint32), "kv_lens": ints([48, 48]).view(torch.uint32)}
    check(fmha.attention(q, k_pages, v_pages, **keys), expected(q, k, v))


def test_i64_slots_outside_the_cache_are_skipped():
    cache, new = normal(2, 4, 2, 64), normal(4, 2, 64)
    due = cache.clone()
    due[1, 1] = new[0]
    fmha.append(cache, new, torch.tensor([5, 2**32 + 1, 2 - 2**32, -1], device=DEVICE))
    assert torch.equal(cache, due)
    with pytest.raises(TypeError, match=r"`slots` must be .*int64, not torch\.int16"):
        fmha.append(cache, new, ints([0, 1, 2, 3]).short())


@pytest.mark.parametrize("head_major", [False, True])
def test_k_and_v_interleave_in_one_tensor(head_major):
    q, k, v = qkv(queries=1, keys=32)
    cache = normal(4, 2, 2, 16, 64).transpose(2, 3) if head_major else normal(4, 2, 16, 2, 64)
    k_pages, v_pages = cache.unbind(1)
    fmha.append(k_pages, k.flatten(0, 1), torch.arange(64, device=DEVICE), v=v_pages, new_v=v.flatten(0, 1))
    out = fmha.attention(q, k_pages, v_pages, page_table=ints([[0, 1], [2, 3]]), kv_lens=ints([32, 32]))
    check(out, expected(q, k, v))


def test_k_and_v_that_partly_overlap_are_refused():
    cache, new = normal(3, 4, 1, 64), normal(1, 1, 64)
    with pytest.raises(ValueError, match="`k` is written, and overlaps `v`"):
        fmha.append(cache[:2], new, ints([0]), v=cache[1:], new_v=new)
    fmha.append(cache, new, ints([0]), v=cache, new_v=new)
    assert torch.equal(cache[0, 0], new[0])


@pytest.mark.parametrize("dim", [288, 320, 384])
def test_wide_heads(dim):
    q, k, v = qkv(batch=1, dim=dim)
    check(fmha.attention(q, k, v), expected(q, k, v))


def test_fp8_cache_of_288_channels_is_no_pool_of_288_bytes():
    q, k, _ = qkv(batch=1, queries=1, keys=16, kv_heads=1, dim=288)
    cache, scale = torch.zeros_like(k).to(torch.float8_e4m3fn), torch.ones(1, device=DEVICE)
    fmha.append(cache, k[0], ints(range(16)), k_scale=scale)
    stored = k.to(torch.float8_e4m3fn).float()
    assert torch.equal(cache.float(), stored)
    check(fmha.attention(q, cache, k_scale=scale), expected(q, stored, stored))
    with torch.autocast(DEVICE.type, torch.float16):
        assert fmha.attention(q.float(), cache, k_scale=scale, kv_lens=ints([16])).dtype == torch.float16


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn])
def test_mla_in_two_tensors(dtype):
    q, k, _ = qkv(queries=1, keys=16, kv_heads=1, dim=576)
    latent, rope = (torch.zeros(4, 8, 1, dim, device=DEVICE).to(dtype) for dim in (512, 64))
    scale = None if dtype == torch.bfloat16 else torch.ones(1, device=DEVICE)
    (new, new_rope), slots = k.flatten(0, 1).split([512, 64], -1), torch.arange(32, device=DEVICE)
    keys = {"k_rope": rope, "k_scale": scale, "page_table": ints([[0, 1], [2, 3]]), "kv_lens": ints([16, 16])}

    def step(q, q_rope):
        fmha.append(latent, new, slots, k_rope=rope, new_k_rope=new_rope, k_scale=scale)
        return fmha.attention(q, latent, q_rope=q_rope, **keys)

    stored = k.to(dtype).float()
    due = expected(q, stored, stored[..., :512])
    check(compiled(step)(*q.split([512, 64], -1)), due)
    check(step(q, None), due)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        check(step(*q.float().split([512, 64], -1)), due)


def test_rotary_tensors_that_do_not_fit_are_refused():
    q, k, v = qkv(queries=1, keys=4, kv_heads=1, dim=512)
    q_rope, k_rope, _ = qkv(queries=1, keys=4, kv_heads=1)
    with pytest.raises(ValueError, match="last 64 channels of 576, not of 128"):
        fmha.attention(q_rope, k_rope, q_rope=q_rope, k_rope=k_rope)
    with pytest.raises(ValueError, match="there is no `v`"):
        fmha.attention(q, k, v, q_rope=q_rope, k_rope=k_rope)
    with pytest.raises(ValueError, match="`k_rope` must have shape"):
        fmha.attention(q, k, q_rope=q_rope, k_rope=k_rope[:, :3])


def test_page_lists():
    q, k, v = qkv(queries=1, keys=48)
    (k_pages, table), (v_pages, _) = paged(k, 16), paged(v, 16)
    lists = {"page_offsets": ints([0, 2, 5]), "page_indices": torch.cat([table[0, :2], table[1]])}
    due = expected(q, k, v, (ints(range(48)) < ints([[20], [48]]))[:, None])
    check(fmha.attention(q, k_pages, v_pages, **lists, last_page_lens=ints([4, 16])), due)
    check(compiled(fmha.attention)(q, k_pages, v_pages, **lists, kv_lens=ints([20, 48]), max_seqlen_k=48), due)
    with pytest.raises(ValueError, match="`last_page_lens`"):
        fmha.attention(q, k_pages, v_pages, **lists, kv_lens=ints([20, 48]), last_page_lens=ints([4, 16]))
    with pytest.raises(ValueError, match="`page_table`"):
        fmha.attention(q, k_pages, v_pages, **lists, kv_lens=ints([20, 48]), page_table=table)
