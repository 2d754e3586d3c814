"""`attn_implementation="fmha"` against the stock attention, on small random models."""

import copy
import random
import re
from types import SimpleNamespace

import pytest
import torch

from support import DEVICE, ON_GPU, band, check, compiled, expected, floats, needs_gpu, normal

transformers = pytest.importorskip("transformers")
pytest.importorskip("fmha.transformers")

from transformers import masking_utils  # noqa: E402

from fmha.transformers import _layer, _modifiers  # noqa: E402
from model_sweep import compare, configs  # noqa: E402
from model_sweep.compare import Verdict  # noqa: E402

ATTEND, CREATE_MASK = transformers.AttentionInterface()["fmha"], transformers.AttentionMaskInterface()["fmha"]

SIZES = {
    "vocab_size": 64,
    "hidden_size": 128,
    "intermediate_size": 64,
    "num_attention_heads": 2,
}
DECODER = SIZES | {"num_key_value_heads": 1, "head_dim": 64, "initializer_range": 0.1, "pad_token_id": 0}
MASKS = {
    "none": [[1] * 12] * 2,
    "left": [[1] * 12, [0] * 5 + [1] * 7],
    "right": [[1] * 7 + [0] * 5, [1] * 12],
    "middle": [[1] * 3 + [0] * 2 + [1] * 7, [0] + [1] * 7 + [0] * 2 + [1] * 2],
}
CONFIGS = {
    "llama": DECODER,
    "mistral": DECODER | {"sliding_window": 4},
    "gemma2": DECODER | {"sliding_window": 4, "attn_logit_softcapping": 0.5},
    "gpt_oss": DECODER | {"sliding_window": 4, "num_local_experts": 1, "num_experts_per_tok": 1},
    "llama4_text": DECODER | {"attention_chunk_size": 4, "moe_layers": [], "intermediate_size_mlp": 64},
    "bert": SIZES | {"initializer_range": 0.1},
}


def make(kind, auto=transformers.AutoModel, layers=2):
    config = transformers.AutoConfig.for_model(kind, **CONFIGS[kind], num_hidden_layers=layers)
    return auto.from_config(config, attn_implementation="fmha", dtype=torch.float16).to(DEVICE).eval()


def with_both(model, call):
    ours = call()
    model.set_attn_implementation("eager")
    return ours, call()


def inputs(padding):
    mask = torch.tensor(MASKS[padding], device=DEVICE)
    return {"input_ids": torch.randint(3, 64, mask.shape, device=DEVICE), "attention_mask": mask}


def assert_agree(ours, stock):
    torch.testing.assert_close(ours, stock, atol=0.02, rtol=0.01)


def seeing(kind, padding):
    """The positions whose queries see a key in every layer, padded ones included."""
    kept = torch.tensor(MASKS[padding], device=DEVICE)
    if kind == "bert":
        return torch.ones_like(kept, dtype=torch.bool)
    if kind == "llama4_text":
        return kept.bool()
    window = CONFIGS[kind].get("sliding_window", 12)
    return torch.nn.functional.pad(kept, (window - 1, 0)).unfold(1, window, 1).bool().any(-1)


@pytest.mark.parametrize("padding", MASKS)
@pytest.mark.parametrize("kind", CONFIGS)
def test_hidden_states(kind, padding):
    model, batch = make(kind), inputs(padding)
    assert_agree(*with_both(model, lambda: model(**batch).last_hidden_state[seeing(kind, padding)]))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_decoding_past_the_window(cache):
    model, batch = make("gemma2", transformers.AutoModelForCausalLM), inputs("left")
    options = {"max_new_tokens": 3, "do_sample": False, "cache_implementation": cache, "disable_compile": True}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    assert_agree(*with_both(model, lambda: model.generate(**batch, **options).logits))


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_packed_sequences_give_what_each_does_alone(kind):
    model, tokens = make(kind), inputs("none")["input_ids"]
    positions = torch.tensor([[*range(7), *range(5)]], device=DEVICE)
    alone = torch.cat([model(part).last_hidden_state for part in tokens.split([7, 5], 1)], 1)
    assert_agree(model(tokens, position_ids=positions, use_cache=False).last_hidden_state, alone)


def test_a_prepared_mask():
    model, tokens = make("llama"), inputs("none")["input_ids"]
    seen = (floats(2, 1, 12, 12) > 0) | band(12, 12, 0, 0)
    added = torch.zeros_like(seen, dtype=torch.float16).masked_fill(~seen, torch.finfo(torch.float16).min)
    of_bools = model(tokens, attention_mask=seen).last_hidden_state
    ours, stock = with_both(model, lambda: model(tokens, attention_mask=added).last_hidden_state)
    assert_agree(ours, stock)
    assert_agree(of_bools, stock)


def test_an_f32_model_runs_under_autocast():
    model, batch = make("llama").float(), inputs("right")
    with torch.autocast(DEVICE.type, torch.float16):
        assert_agree(*with_both(model, lambda: model(**batch).last_hidden_state))


# Masks by themselves, against transformers' own.

PATTERNS = {
    "causal": lambda _: {"mask_function": masking_utils.causal_mask_function},
    "bidirectional": lambda _: {"mask_function": masking_utils.bidirectional_mask_function},
    "window": lambda size: {
        "mask_function": masking_utils.sliding_window_causal_mask_function(size),
        "local_size": size,
    },
    "band": lambda size: {
        "mask_function": masking_utils.sliding_window_bidirectional_mask_function(size),
        "local_size": size,
        "allow_is_bidirectional_skip": False,
    },
    "spans": lambda size: {
        "mask_function": masking_utils.or_masks(
            masking_utils.causal_mask_function, lambda _, __, q, k: (q // size == k // size) & (q // size % 2 == 1)
        )
    },
    "stripes": lambda size: {"mask_function": lambda _, __, q, k: (q - k) % size == 0},
}


def chunks(size, kept):
    origins = (kept.cumsum(1) == 0).sum(1)
    return {"mask_function": masking_utils.chunked_causal_mask_function(size, origins), "local_size": size}


def check_mask(arguments, kept):
    arguments = arguments | {"batch_size": len(kept), "attention_mask": kept, "device": DEVICE}
    q, k, v = (normal(len(kept), arguments[length], 2, 16) for length in ("q_length", "kv_length", "kv_length"))
    visible = masking_utils.sdpa_mask(**arguments, allow_is_causal_skip=False)[:, 0]
    out, _ = ATTEND(None, *(it.transpose(1, 2) for it in (q, k, v)), CREATE_MASK(**arguments))
    check(out, expected(q, k, v, visible))


@pytest.mark.parametrize("pattern", [*PATTERNS, "chunks"])
def test_every_query_sees_its_keys(pattern, monkeypatch):
    """With any padding, and at any place in a cache."""
    monkeypatch.setattr(_modifiers, "SLAB", 200)
    draw = random.Random(0)
    for _ in range(25):
        keys, skipped, size = draw.choice([1, 5, 12, 19]), draw.choice([0, 0, 3]), draw.choice([1, 2, 4, 30])
        queries = draw.choice([1, keys, draw.randint(1, keys)])
        first = draw.choice([keys - queries, draw.randint(0, keys - queries)]) + skipped
        arguments = {"q_length": queries, "kv_length": keys}
        arguments |= {"kv_offset": skipped, "q_offset": draw.choice([first, torch.tensor(first, device=DEVICE)])}
        # A static cache is longer than its mask.
        kept = torch.ones(3, draw.choice([first + queries, skipped + keys]), dtype=torch.bool)
        for row in kept[: draw.choice([0, 3, 3, 3])]:
            row[: draw.choice([0, draw.randint(0, len(row))])] = False
            row[draw.choice([len(row), draw.randint(0, len(row))]) :] = False
            row &= torch.rand(len(row)) < draw.choice([0.6, 1])
        kept = kept.to(DEVICE)
        check_mask(arguments | (chunks(size, kept) if pattern == "chunks" else PATTERNS[pattern](size)), kept)


@pytest.mark.parametrize("pattern", ["causal", "window", "band"])
def test_padding_over_several_tiles(pattern):
    kept = torch.ones(2, 301, dtype=torch.bool, device=DEVICE)
    kept[0, :140] = kept[0, 290:] = kept[1, 150:] = False
    check_mask(PATTERNS[pattern](135) | {"q_length": 301, "kv_length": 301}, kept)


@pytest.mark.parametrize(
    ("pattern", "padding", "keywords"),
    [
        ("causal", "none", "causal"),
        ("window", "left", "window key_ranges"),
        ("band", "right", "band key_ranges"),
        ("causal", "middle", "causal key_ranges bias"),
        ("chunks", "none", "causal chunk"),
        ("chunks", "left", "causal key_ranges"),
        ("spans", "left", "key_ranges"),
        ("stripes", "none", "key_ranges bias"),
    ],
)
def test_a_mask_takes_the_cheapest_modifiers_and_no_copy(pattern, padding, keywords, monkeypatch):
    kept, calls = inputs(padding)["attention_mask"].bool(), []
    arguments = chunks(4, kept) if pattern == "chunks" else PATTERNS[pattern](4)
    mask = CREATE_MASK(batch_size=2, q_length=12, kv_length=12, attention_mask=kept, device=DEVICE, **arguments)
    monkeypatch.setattr(_layer, "attention", lambda *tensors, **options: calls.append((tensors, options)))
    given = normal(3, 2, 2, 12, 16).unbind()
    ATTEND(None, *given, mask)
    [(tensors, options)] = calls
    assert {name for name, it in options.items() if it is not None} == set(keywords.split())
    assert [it.data_ptr() for it in tensors] == [it.data_ptr() for it in given]


def layer(queries=4, keys=4, dim=16, v_dim=16):
    return normal(1, 2, queries, dim), normal(1, 2, keys, dim), normal(1, 2, keys, v_dim)


def causal_mask():
    return CREATE_MASK(batch_size=1, q_length=4, kv_length=4, device=DEVICE)


@pytest.mark.parametrize("name", ["block_indices", "indices", "sinks", "cu_seq_lens_q", "not_yet_invented"])
def test_keywords_are_refused_by_name(name):
    ATTEND(None, *layer(), causal_mask(), **{name: None}, use_cache=True)
    with pytest.raises(NotImplementedError, match=f"`{name}`"):
        ATTEND(None, *layer(), causal_mask(), **{name: torch.zeros(1)})


@pytest.mark.parametrize(("queries", "keys"), [(4, 6), (4, 3), (5, 4)])
def test_a_mask_of_other_sizes_is_refused(queries, keys):
    with pytest.raises(NotImplementedError, match=r"changes its (keys|queries) after the mask is made"):
        ATTEND(None, *layer(queries, keys), causal_mask())


def test_a_causal_layer_with_no_mask():
    q, k, v = layer()
    out, _ = ATTEND(SimpleNamespace(is_causal=True), q, k, v, None)
    assert torch.equal(out, ATTEND(None, q, k, v, causal_mask())[0])
    with pytest.raises(NotImplementedError, match="LlamaAttention that is causal and is given no mask"):
        ATTEND(make("llama").layers[0].self_attn, q, k, v, None)


def test_a_bidirectional_mask_serves_any_queries():
    q, k, v = layer()
    kept = torch.tensor([[False, True, False, True]], device=DEVICE)
    mask = CREATE_MASK(
        batch_size=1, q_length=1, kv_length=4, attention_mask=kept, device=DEVICE, **PATTERNS["bidirectional"](0)
    )
    check(ATTEND(None, q, k, v, mask)[0], expected(*(it.transpose(1, 2) for it in (q, k, v)), kept))


@pytest.mark.parametrize(("dim", "v_dim"), [(4, 4), (82, 82), (96, 64), (32, 64), (192, 128), (320, 320), (576, 512)])
def test_heads_of_any_width(dim, v_dim):
    tensors = layer(2, 3, dim, v_dim)
    check(ATTEND(None, *tensors, None)[0], expected(*(it.transpose(1, 2) for it in tensors)))


@pytest.mark.parametrize(("dim", "v_dim"), [(520, 520), (576, 576)])
def test_wider_heads_are_refused(dim, v_dim):
    with pytest.raises(NotImplementedError, match=f"heads of {dim} channels"):
        ATTEND(None, *layer(1, 1, dim, v_dim), None)


@pytest.mark.parametrize("prepare", [lambda mask: mask, lambda mask: mask == 0, lambda mask: mask.clone()])
def test_a_position_bias_joins_any_mask(prepare):
    tensors, bias = layer(), normal(1, 4, 4, 2).permute(0, 3, 1, 2)
    reference = expected(*(it.transpose(1, 2) for it in tensors), band(4, 4, right=0), bias=bias.transpose(1, 2))
    check(ATTEND(None, *tensors, prepare(causal_mask()), position_bias=bias)[0], reference)


@pytest.mark.parametrize("mask", [torch.ones(1, 4), torch.ones(1, 1, 4, 4, dtype=torch.long), object()])
def test_other_prepared_masks_are_refused(mask):
    with pytest.raises(NotImplementedError, match="prepared mask"):
        ATTEND(None, *layer(), mask)


USES = [
    lambda mask: mask.bool(),
    lambda mask: mask.to(torch.float64),
    lambda mask: mask[:, 0],
    lambda mask: mask == 0,
    lambda mask: mask.size(),
    len,
    lambda mask: 1.0 - mask,
    lambda mask: torch.ones(4, device=DEVICE) + mask,
    lambda mask: torch.cat([mask, mask]),
    lambda mask: torch.nn.functional.pad(input=mask, pad=(0, 1)),
]


@pytest.mark.parametrize("use", USES)
def test_a_model_that_reads_the_mask_gets_that_of_eager_attention(use):
    stock = masking_utils.eager_mask(batch_size=1, q_length=4, kv_length=4, device=DEVICE)
    torch.testing.assert_close(use(causal_mask()), use(stock), atol=0, rtol=0)


def test_a_write_to_the_mask_counts():
    tensors, mask, seen = layer(), causal_mask(), band(4, 4, right=0)
    mask[..., 3], seen[:, 3] = 0, True
    check(ATTEND(None, *tensors, mask)[0], expected(*(it.transpose(1, 2) for it in tensors), seen))


def test_a_model_with_its_own_attention_says_so():
    config = transformers.BloomConfig(vocab_size=64, hidden_size=16, n_layer=1, n_head=2)
    model = transformers.AutoModel.from_config(config, attn_implementation="fmha").to(DEVICE)
    with pytest.warns(UserWarning, match="BloomConfig keep their own attention"):
        model(**inputs("left"))


def test_the_mask_can_be_moved_and_copied():
    q, k, v = layer()
    assert torch.equal(
        ATTEND(None, q, k, v, copy.deepcopy(causal_mask().to(DEVICE)))[0], ATTEND(None, q, k, v, causal_mask())[0]
    )


# torch.compile


@pytest.mark.parametrize("kind", ["llama", "mistral", "llama4_text", "bert"])
def test_one_graph_serves_every_padding(kind):
    model = make(kind, layers=1)
    graph = compiled(model)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for batch in map(inputs, MASKS):
            assert_agree(graph(**batch).last_hidden_state, model(**batch).last_hidden_state)


@pytest.mark.parametrize(("use_cache", "dynamic"), [(True, True), (False, False)])
def test_a_window_compiles_with_no_mask(use_cache, dynamic):
    model, tokens = make("mistral", layers=1), inputs("none")["input_ids"]
    ours = compiled(model, dynamic=dynamic)(tokens, use_cache=use_cache)
    assert_agree(ours.last_hidden_state, model(tokens).last_hidden_state)


def test_one_graph_serves_every_packing():
    model, tokens = make("llama", layers=1), inputs("none")["input_ids"]
    graph = compiled(model)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for length in (12, 5):
            options = {"position_ids": torch.arange(12, device=DEVICE).repeat(2, 1) % length, "use_cache": False}
            assert_agree(graph(tokens, **options).last_hidden_state, model(tokens, **options).last_hidden_state)


def test_a_prepared_mask_and_a_position_bias_compile():
    def attend(q, k, v, mask, bias):
        return ATTEND(None, q, k, v, mask, position_bias=bias)[0]

    arguments = *layer(), floats(1, 1, 4, 4) > 0, normal(1, 2, 4, 4)
    assert torch.equal(compiled(attend)(*arguments), attend(*arguments))


def test_an_image_span_compiles():
    config, tensors = make("llama", layers=1).config, layer()

    def attend(spans):
        mask = masking_utils.create_causal_mask(config, tensors[0][:, 0], None, None, block_sequence_ids=spans)
        return ATTEND(None, *tensors, mask)[0]

    seen = band(4, 4, right=0)
    seen[1, 2] = True
    out = compiled(attend)(torch.tensor([[-1, 0, 0, -1]], device=DEVICE))
    check(out, expected(*(it.transpose(1, 2) for it in tensors), seen))


def test_a_mask_that_the_model_reads_compiles():
    def attend(q, k, v):
        return ATTEND(None, q, k, v, torch.ones(4, device=DEVICE) + causal_mask()[:, :, :4])[0]

    tensors = layer()
    assert torch.equal(compiled(attend)(*tensors), attend(*tensors))


@needs_gpu
@pytest.mark.parametrize("pattern", ["window", "spans"])
def test_a_cuda_graph_serves_every_padding(pattern):
    tensors, kept = normal(3, 2, 2, 12, 16).unbind(), inputs("middle")["attention_mask"].bool()

    def attend():
        sizes = {"batch_size": 2, "q_length": 12, "kv_length": 12}
        return ATTEND(None, *tensors, CREATE_MASK(**sizes, attention_mask=kept, device=DEVICE, **PATTERNS[pattern](4)))

    attend()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, _ = attend()
    for padding in MASKS:
        kept.copy_(inputs(padding)["attention_mask"])
        graph.replay()
        assert_agree(out, attend()[0])


@pytest.mark.parametrize("padding", ["none", "left"])
def test_one_graph_serves_every_step_over_a_static_cache(padding):
    model, batch = make("llama", transformers.AutoModelForCausalLM, layers=1), inputs(padding)
    options = {"max_new_tokens": 5, "do_sample": False, "cache_implementation": "static", "eos_token_id": None}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    stock = model.generate(**batch, **options, disable_compile=True).logits
    # On a GPU this is what `generate` does unasked: Inductor, with CUDA graphs.
    config = transformers.CompileConfig(fullgraph=True, **({} if ON_GPU else {"backend": "aot_eager", "mode": None}))
    config._compile_all_devices = True
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    assert_agree(model.generate(**batch, **options, compile_config=config).logits, stock)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


# A sample of `cargo xtask transformers`.

SAMPLE = dict.fromkeys(["bart", "modernbert", "qwen2_vl", "t5", "gemma3", "doge"], (Verdict.AGREES, "")) | {
    "bloom": (Verdict.UNUSED, ""),
    "minimax_m3_vl_text": (Verdict.REFUSED, "`block_indices`"),
}


@pytest.mark.parametrize("kind", SAMPLE)
def test_sweep(kind):
    verdict, reason = SAMPLE[kind]
    outcomes = compare.compare(kind)
    assert compare.overall(outcomes) is verdict, outcomes
    assert re.search(reason, outcomes["no padding"].detail)


def test_deepseek_v4_is_swept_with_its_compressed_keys():
    assert "compressed_sparse_attention" in configs.candidates("deepseek_v4")[0]().layer_types


def crashing(*_, **__):
    raise TypeError


def acausal(module, q, k, v, _, **keywords):
    return ATTEND(module, q, k, v, None, is_causal=False, **keywords)


@pytest.mark.parametrize("attend", [crashing, acausal])
def test_the_sweep_fails_a_broken_integration(attend, monkeypatch):
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "fmha", attend)
    assert {outcome.verdict for outcome in compare.compare("llama").values()} == {Verdict.FAILED}
