"""transformers' DeepSeek-V4, small and randomly initialised, on fmha's layer against its own eager attention."""

import copy
from unittest import mock

import pytest
import torch

from support import DEVICE

pytest.importorskip("transformers", minversion="5.27")
modeling = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")

from transformers import DynamicCache, StaticCache  # noqa: E402

from fmha.transformers import deepseek_v4  # noqa: E402

KINDS = ["sliding_attention", "heavily_compressed_attention", "compressed_sparse_attention"]
TOPK = 6
# The projections round to bf16 too. The worst row is off by half of this.
TOLERANCE = 0.03


def models(kinds=KINDS, **options):
    """A patched model, and the same weights in f32. All experts take every token, so that no rounding reroutes one."""
    config = modeling.DeepseekV4Config(**{
        "vocab_size": 32, "hidden_size": 64, "moe_intermediate_size": 16, "n_routed_experts": 2,
        "num_experts_per_tok": 2, "num_hidden_layers": len(kinds), "layer_types": kinds,
        "mlp_layer_types": ["moe"] * len(kinds), "num_attention_heads": 4, "q_lora_rank": 32, "o_groups": 2,
        "o_lora_rank": 16, "index_n_heads": 4, "index_topk": TOPK, "sliding_window": 12, "initializer_range": 0.1,
        "pad_token_id": 0, "eos_token_id": None, "attn_implementation": "eager",
    } | options)  # fmt: skip
    torch.manual_seed(0)
    model = modeling.DeepseekV4ForCausalLM(config).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if name.endswith(("sinks", "position_bias", "kv_norm.weight")):
            parameter.normal_(1, 0.3 if "norm" in name else 1)
    model.to(DEVICE, torch.bfloat16)
    exact = copy.deepcopy(model).float()
    deepseek_v4.patch(model)
    return model, exact


def tokens(*shape):
    return torch.randint(1, 32, shape, device=DEVICE)


class Served:
    """Runs a patched model step by step, and keeps what its one layer gave and chose."""

    def __init__(self, model):
        self.model, self.cache = model.model, DynamicCache(config=model.config)
        self.ids, self.mask, self.out, self.lists = [], [], [], []
        self.model.layers[0].self_attn.register_forward_hook(lambda _, __, result: self.out.append(result[0]))

    def step(self, ids, mask=None, accepted=None):
        self.ids.append(ids)
        self.mask.append(torch.ones_like(ids) if mask is None else mask)
        self.lists.append(torch.full((*ids.shape, TOPK), -1, device=DEVICE))
        index_topk = deepseek_v4._layer.index_topk

        def recording(*arguments, **options):
            chosen = index_topk(*arguments, **options)
            self.lists[-1][self.mask[-1].bool()] = chosen.long()
            return chosen

        with mock.patch.object(deepseek_v4._layer, "index_topk", recording):
            self.model(ids, attention_mask=torch.cat(self.mask, 1), cache=self.cache)
        if accepted is not None:
            self.cache.crop(accepted - ids.shape[1])
            for history in (self.ids, self.mask, self.out, self.lists):
                history[-1] = history[-1][:, :accepted]

    def reorder(self, sequences):
        self.cache.reorder_cache(sequences)
        for history in (self.ids, self.mask, self.out, self.lists):
            history[:] = [step[sequences] for step in history]

    def check(self, exact):
        """Against one eager call on all the tokens. Rounding may swap close scores, so that takes fmha's lists."""
        ids, mask, out, lists = (torch.cat(steps, 1) for steps in (self.ids, self.mask, self.out, self.lists))
        select, expected = modeling.select_topk_indices, []

        def checked_lists(scores, budget):
            best = select(scores, budget)
            assert torch.equal((lists >= 0).sum(-1), (best >= 0).sum(-1))
            least = [scores.gather(-1, it.clamp(min=0)).where(it >= 0, torch.inf).amin(-1) for it in (lists, best)]
            assert (least[0] >= least[1] - 0.02 * scores.nan_to_num(neginf=0).abs().amax(-1)).all()
            return lists

        exact.model.layers[0].self_attn.register_forward_hook(lambda _, __, result: expected.append(result[0]))
        with mock.patch.object(modeling, "select_topk_indices", checked_lists):
            exact.model(ids, attention_mask=mask, use_cache=False)
        errors = (out - expected[0]).norm(dim=-1) / expected[0].norm(dim=-1)
        assert errors[mask.bool()].max() < TOLERANCE
        assert not out[~mask.bool()].any()


@pytest.mark.parametrize("kind", KINDS)
def test_chunked_prefill_and_decode_with_rejected_drafts(kind, monkeypatch):
    """The 128th token completes an entry of each kind and outgrows the pools. It comes first in a rejected draft."""
    monkeypatch.setattr(deepseek_v4._cache, "LEAST_CAPACITY", 128)
    model, exact = models([kind])
    served, mask = Served(model), torch.ones(2, 70, dtype=torch.long, device=DEVICE)
    mask[1, :61] = 0
    served.step(tokens(2, 70), mask)
    served.step(tokens(2, 55))
    served.step(tokens(2, 1))
    served.cache.activate_past_recording()
    served.step(tokens(2, 6), accepted=1)
    served.step(tokens(2, 3), accepted=3)
    served.step(tokens(2, 1))
    served.check(exact)


def test_beams_take_their_pools_and_rings_along():
    model, exact = models(KINDS[2:])
    served = Served(model)
    served.step(tokens(2, 30))
    served.reorder(torch.tensor([1, 0, 1], device=DEVICE))
    served.step(tokens(3, 3))
    served.check(exact)


def test_padding_after_a_sequence():
    model, exact = models(KINDS[2:])
    served = Served(model)
    served.step(tokens(2, 40), (torch.arange(40) < torch.tensor([[40], [29]])).long().to(DEVICE))
    served.check(exact)
    with pytest.raises(NotImplementedError, match="padding in the middle"):
        served.step(tokens(2, 1))


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"prompt_lookup_num_tokens": 3}], ids=str)
def test_generate_gives_the_logits_of_eager_attention(options):
    model, exact = models(index_topk=64)
    prompt = tokens(1, 7).repeat(1, 2)
    result = model.generate(prompt, max_new_tokens=4, return_dict_in_generate=True, output_logits=True, **options)
    beams = result.beam_indices[0] if "num_beams" in options else [0] * 4
    logits = torch.stack([step[beam] for step, beam in zip(result.logits, beams, strict=True)])
    expected = exact(result.sequences).logits[0, -5:-1]
    assert ((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).max() < 2 * TOLERANCE


def test_a_patched_model_is_saved_and_loaded_whole(tmp_path):
    model, ids = models()[0], tokens(1, 9)
    model.save_pretrained(tmp_path)
    loaded = modeling.DeepseekV4ForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16).to(DEVICE)
    for parameter in loaded.requires_grad_(False).parameters():
        if parameter.dtype == torch.float32:
            parameter.data = torch.cat([parameter.new_zeros(1), parameter.flatten()])[1:].view_as(parameter)
    deepseek_v4.patch(loaded)
    torch.testing.assert_close(loaded(ids).logits, model(ids).logits, rtol=0, atol=0.05)


def test_a_model_that_shares_the_config_stays_as_it_was():
    other, ids = models()[1], tokens(1, 5)
    expected = other(ids).logits
    deepseek_v4.patch(modeling.DeepseekV4ForCausalLM(other.config))
    assert torch.equal(other(ids).logits, expected)


@pytest.mark.parametrize(
    "options",
    [{"head_dim": 256}, {"index_head_dim": 64}, {"compress_rates": {KINDS[1]: 8, KINDS[2]: 4}}, {"index_topk": 4096}],
    ids=str,
)
def test_a_configuration_with_no_kernel_is_refused_by_name(options):
    with pytest.raises(NotImplementedError, match=next(iter(options))):
        models(**options)


def test_other_calls_are_refused():
    model, exact = models(KINDS[:1])
    ids = tokens(1, 4)
    for reason, options in {
        "dynamic cache": {"cache": StaticCache(model.config, 8)},
        "only it has filled": {"cache": exact(ids, use_cache=True).cache},
        "2D attention_mask": {"attention_mask": torch.zeros(1, 1, 4, 4, device=DEVICE)},
        "packed sequences": {"position_ids": torch.tensor([[0, 1, 0, 1]], device=DEVICE), "use_cache": False},
        "output_attentions": {"output_attentions": True},
    }.items():
        with pytest.raises(NotImplementedError, match=reason):
            model(ids, **options)
    cache = model(ids, use_cache=True).cache
    with pytest.raises(ValueError, match="activate_past_recording"):
        cache.crop(-1)
    with pytest.raises(NotImplementedError, match="no other attention"):
        exact(ids, cache=cache)
    with pytest.raises(NotImplementedError, match="bfloat16"):
        model.float()(ids)
    with pytest.raises(ValueError, match="no DeepSeek-V4"):
        deepseek_v4.patch(torch.nn.Linear(1, 1))
