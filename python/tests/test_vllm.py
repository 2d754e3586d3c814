"""The vLLM back end, driven through vLLM's registry and metadata. `trials/vllm_engine.py` runs the whole engine."""

import importlib.metadata
import importlib.util
import itertools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import fmha.vllm
from flash_support import alibi_bias
from support import DEVICE, band, check, expected, ints, needs_gpu, normal, paged

needs_vllm = pytest.mark.skipif(importlib.util.find_spec("vllm") is None, reason="needs vLLM")

PAGE, CAPACITY, PADDING = 16, 48, 3
QUERIES, KEYS = [1, 1, 7, 0], [40, 17, 30, 0]
"""Two decodes, a chunk of a prefill, and a request that pads the batch."""
SCALES = SimpleNamespace(_k_scale=torch.tensor(0.5, device=DEVICE), _v_scale=torch.tensor([2.0, 3.0], device=DEVICE))


def backend(**layer):
    """What `--attention-backend CUSTOM` gives such a layer, found as vLLM's platform finds it."""
    from vllm.platforms.interface import DeviceCapability
    from vllm.utils.import_utils import resolve_obj_by_qualname
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

    fmha.vllm.register()
    selected = AttentionBackendEnum.CUSTOM.get_class()
    layer = AttentionSelectorConfig(64, torch.bfloat16, "auto", None)._replace(**layer)._asdict()
    if reasons := selected.validate_configuration(device_capability=DeviceCapability(9, 0), **layer):
        raise ValueError(reasons)
    return resolve_obj_by_qualname(".".join(selected.full_cls_name()))


def common_metadata(table, queries=QUERIES, keys=KEYS, **fields):
    from vllm.v1.attention.backend import CommonAttentionMetadata

    starts = ints([0, *itertools.accumulate(queries)])
    return CommonAttentionMetadata(
        starts, starts.cpu(), ints(keys), len(keys), sum(queries), max(queries), max(keys), table, slot_mapping=None,
        seq_lens_cpu_upper_bound=ints(keys).cpu(), **fields,
    )  # fmt: skip


def gqa_metadata(table, **fields):
    config = SimpleNamespace(model_config=SimpleNamespace(rswa_window=None))
    return backend().get_builder_cls()(None, [], config, DEVICE).build(0, common_metadata(table, **fields))


def gqa_layer(slopes=None, window=None, cache="auto", **options):
    with DEVICE:
        return backend(kv_cache_dtype=cache).get_impl_cls()(4, 64, 0.1, 2, slopes, window, cache, **options)


def gqa_cache(dtype=torch.bfloat16, order=(0, 2, 1, 3)):
    """Each sequence's K and V, and the same as vLLM's cache with its table. `order` is that of its strides."""
    rows = normal(len(KEYS), CAPACITY, 2, 128, dtype=dtype)
    pages, table = paged(rows.view(torch.uint8) if dtype.itemsize == 1 else rows, PAGE)
    cache = pages.transpose(1, 2).permute(order).contiguous().permute(order)
    assert cache.shape == backend().get_kv_cache_shape(len(pages), PAGE, 2, 64)
    return *rows.double().chunk(2, -1), cache, table


def forward(layer, q, cache, metadata, k=None, v=None):
    return layer.forward(SCALES, q, k, v, cache, metadata, torch.full_like(q, 7))


def check_step(out, q, k, v, left=None, right=0, queries=QUERIES, keys=KEYS, slopes=None, **options):
    starts = [0, *itertools.accumulate(queries)]
    for b, (start, stop) in enumerate(itertools.pairwise(starts)):
        if count := stop - start:
            if slopes is not None:
                options["bias"] = alibi_bias(torch.tensor(slopes, device=DEVICE), count, keys[b])
            seen = k[None, b, : keys[b]], v[None, b, : keys[b]], band(count, keys[b], left, right)
            check(out[None, start:stop], expected(q[None, start:stop], *seen, **{"scale": 0.1, **options}))
    assert (out[starts[-1] :] == 7).all()


def test_the_wheel_names_the_plugin():
    (entry,) = importlib.metadata.distribution("fmha").entry_points.select(group="vllm.general_plugins")
    assert entry.load() is fmha.vllm.register


@needs_vllm
def test_one_name_serves_gqa_and_mla():
    found = [backend(use_mla=use_mla, head_size=576 if use_mla else 64) for use_mla in (True, False, True)]
    assert [(it.is_mla(), it.get_name()) for it in found] == [(True, "CUSTOM"), (False, "CUSTOM"), (True, "CUSTOM")]


@needs_vllm
def test_another_plugin_keeps_the_name():
    from vllm.v1.attention.backends import registry

    custom = registry.AttentionBackendEnum.CUSTOM
    with mock.patch.dict(registry._ATTN_OVERRIDES, {custom: "other.Backend"}):
        with pytest.warns(UserWarning, match="VLLM_PLUGINS"):
            fmha.vllm.register()
        assert custom.get_path() == "other.Backend"


@needs_vllm
@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        ({"head_size": 60}, "head_size"),
        ({"head_size": 72, "kv_cache_dtype": "fp8"}, "multiple of 16"),
        ({"dtype": torch.float32}, "dtype"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_batch_invariant": True}, "batch invariance"),
        ({"use_mla": True, "head_size": 576, "use_sparse": True}, "sparse"),
        ({"use_mla": True, "head_size": 576, "use_pcp": True}, "PCP"),
    ],
)
def test_refuses_at_start(layer, reason):
    with pytest.raises(ValueError, match=reason):
        backend(**layer)


@needs_vllm
@pytest.mark.parametrize("order", [(0, 2, 1, 3), (0, 1, 2, 3)], ids=["NHD", "HND"])
def test_layers_of_several_kinds_share_a_step(order):
    (k, v, cache, table), q, sinks = gqa_cache(order=order), normal(sum(QUERIES) + PADDING, 4, 64), normal(4)
    metadata, slopes = gqa_metadata(table), [0.5, 0.25, 0.1, 0.0]
    for _ in range(2):
        check_step(forward(gqa_layer(), q, cache, metadata), q, k, v)
        check_step(forward(gqa_layer(slopes), q, cache, metadata), q, k, v, slopes=slopes)
        out = forward(gqa_layer(window=9, logits_soft_cap=1.5, sinks=sinks), q, cache, metadata)
        check_step(out, q, k, v, left=8, softcap=1.5, sink=sinks)


@needs_vllm
def test_an_fp8_cache_has_one_scale_or_one_for_each_head():
    (k, v, cache, table), q = gqa_cache(torch.float8_e4m3fn), normal(sum(QUERIES), 4, 64)
    out = forward(gqa_layer(cache="fp8"), q, cache, gqa_metadata(table))
    check_step(out, q, k * SCALES._k_scale, v * SCALES._v_scale[:, None])


@needs_vllm
def test_metadata_serves_again_with_new_lengths():
    """As in a graph's replay, they may exceed the `max_query_len` that it was made with."""
    (k, v, cache, table), q, layers = gqa_cache(), normal(40, 4, 64), [gqa_layer(), gqa_layer()]
    with torch.inference_mode():
        metadata = gqa_metadata(table, queries=[10] * 4, keys=[10] * 4)
        for queries, keys in (([10] * 4, [10] * 4), ([1, 35, 2, 0], [48, 41, 2, 0])):
            metadata.query_start_loc.copy_(ints([0, *itertools.accumulate(queries)]))
            metadata.seq_lens.copy_(ints(keys))
            for layer in layers:
                check_step(forward(layer, q, cache, metadata), q, k, v, queries=queries, keys=keys)


@needs_vllm
def test_a_window_without_causal_has_two_sides():
    (k, v, cache, table), q = gqa_cache(), normal(sum(QUERIES), 4, 64)
    check_step(forward(gqa_layer(window=3), q, cache, gqa_metadata(table, causal=False)), q, k, v, 2, 2)
    with pytest.raises(NotImplementedError, match="dynamic_causal"):
        gqa_metadata(table, causal=ints([1, 0, 1, 0]))


@needs_vllm
def test_an_encoder_has_no_cache():
    lengths, q, (k, v) = [9, 9], normal(18 + PADDING, 4, 64), normal(2, 18 + PADDING, 2, 64)
    layer, metadata = gqa_layer(attn_type="encoder_only"), gqa_metadata(None, queries=lengths, keys=lengths)
    layer.do_kv_cache_update(SCALES, k, v, None, None)
    out = forward(layer, q, None, metadata, k, v)
    check_step(out, q, *(x[:18].view(2, 9, 2, 64) for x in (k, v)), right=None, queries=lengths, keys=lengths)


@needs_gpu
@needs_vllm
def test_reads_what_vllm_writes():
    (_, _, cache, table), q, (k, v) = gqa_cache(), normal(20, 4, 64), normal(2, 20, 2, 64)
    layer, positions = gqa_layer(), torch.arange(20, device=DEVICE)
    ones = SimpleNamespace(**dict.fromkeys(("_k_scale", "_v_scale"), torch.ones((), device=DEVICE)))
    layer.do_kv_cache_update(ones, k, v, cache, table[0, positions // PAGE] * PAGE + positions % PAGE)
    out = forward(layer, q, cache, gqa_metadata(table[:1], queries=[20], keys=[20]))
    check_step(out, q, k[None], v[None], queries=[20], keys=[20])


def mla(rank=512, cache="auto"):
    """A layer, the builder of its metadata, and its prefill, made in the order of vLLM's `MLAAttention`."""
    from vllm.config import AttentionConfig, CacheConfig, CompilationConfig, ParallelConfig, set_current_vllm_config

    chosen = backend(use_mla=True, head_size=rank + 64, kv_cache_dtype=cache)
    dims = {"kv_lora_rank": rank, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    model = SimpleNamespace(
        hf_text_config=SimpleNamespace(**dims), dtype=torch.bfloat16, max_model_len=CAPACITY,
        get_num_attention_heads=lambda _: 2, get_head_size=lambda: rank + 64,
    )  # fmt: skip
    config = SimpleNamespace(
        model_config=model, attention_config=AttentionConfig(), cache_config=CacheConfig(),
        compilation_config=CompilationConfig(), parallel_config=ParallelConfig(), speculative_config=None,
        scheduler_config=SimpleNamespace(max_num_seqs=4),
    )  # fmt: skip
    unused = "alibi_slopes sliding_window logits_soft_cap kv_sharing_target_layer_name q_lora_rank kv_b_proj"
    with set_current_vllm_config(config):
        layer = chosen.get_impl_cls()(
            num_heads=2, head_size=rank + 64, scale=0.05, num_kv_heads=1, kv_cache_dtype=cache, attn_type="decoder",
            qk_head_dim=192, **dims, **dict.fromkeys(unused.split()),
        )  # fmt: skip
    prefill = config.attention_config.mla_prefill_backend.get_class()(2, 0.05, **dims, vllm_config=config)
    config.compilation_config.static_forward_context["layer"] = SimpleNamespace(prefill_backend=prefill)
    return layer, chosen.get_builder_cls()(SimpleNamespace(block_size=PAGE), ["layer"], config, DEVICE)


@needs_vllm
@pytest.mark.parametrize(("rank", "dtype"), [(512, torch.bfloat16), (512, torch.float8_e4m3fn), (256, torch.bfloat16)])
def test_mla_decode(rank, dtype):
    layer, builder = mla(rank, "fp8" if dtype.itemsize == 1 else "auto")
    q, rows = normal(sum(QUERIES), 2, rank + 64), normal(len(KEYS), CAPACITY, 1, rank + 64, dtype=dtype)
    pages, table = paged(rows.float(), PAGE)
    metadata = builder.build(0, common_metadata(table))
    latent, rotary = q[..., :rank].transpose(0, 1).contiguous().transpose(0, 1), q[..., rank:]
    out, _ = layer.forward_mqa((latent, rotary), pages.to(dtype).squeeze(2), metadata, SCALES)
    k = rows.double() * (SCALES._k_scale if dtype.itemsize == 1 else 1)
    check_step(out, q, k, k[..., :rank], scale=0.05)


@needs_vllm
def test_mla_prefill_and_its_context():
    count = 130
    q, k, v = normal(count, 2, 192), normal(count, 2, 192), normal(count, 2, 256)[..., 128:]
    step = mla()[1].build(0, common_metadata(ints([[0]]), [count], [count])).prefill
    out = step.prefill_backend.run_prefill_new_tokens(q, k, v, return_softmax_lse=False)
    check_step(out, q, k[None], v[None], queries=[count], keys=[count], scale=0.05)

    # vLLM builds this part in pinned memory, which needs a GPU.
    step.chunked_context = SimpleNamespace(cu_seq_lens=ints([[0, 0], [0, 20]]), max_seq_lens=[0, 20])
    out, lse = step.prefill_backend.run_prefill_context_chunk(1, q, k[:20], v[:20])
    assert lse.is_contiguous()
    check((out[None], lse.T[None]), expected(q[None], k[None, :20], v[None, :20], scale=0.05))
