"""Runs the attention layers of transformers' DeepSeek-V4 on fmha, all but their matrix products."""

import copy

from transformers import AttentionMaskInterface, PreTrainedConfig, PreTrainedModel
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Attention

from ...compat._conventions import refuse
from . import _step
from ._layer import FusedAttention

__all__ = ["patch"]

_IMPLEMENTATION = "fmha_deepseek_v4"
_RATIOS = {"compressed_sparse_attention": 4, "heavily_compressed_attention": 128}

AttentionMaskInterface.register(_IMPLEMENTATION, _step.create)


def patch(model: PreTrainedModel) -> None:
    """Switches `model` over for good. Its parameters and their names stay as they are.

    Raises:
        ValueError: It has no DeepSeek-V4 attention.
        NotImplementedError: Its configuration has no kernel. The model is then unchanged.
    """
    layers = [module for module in model.modules() if isinstance(module, DeepseekV4Attention)]
    if not layers:
        raise ValueError(f"a {type(model).__name__} has no DeepSeek-V4 attention layer")
    for layer in layers:
        _require_kernels(layer.config, layer.layer_type, layer.rope_layer_type)
    # The config says which masks are made, and other models may share it.
    copies: dict[int, object] = {}
    for module in model.modules():
        if isinstance(getattr(module, "config", None), PreTrainedConfig):
            module.config = copy.deepcopy(module.config, copies)
    for layer in layers:
        layer.__class__ = FusedAttention
        # accelerate leaves a wrapper of the old method on the object.
        vars(layer).pop("forward", None)
        layer.config._attn_implementation = _IMPLEMENTATION


def _require_kernels(config: PreTrainedConfig, kind: str, rope_kind: str) -> None:
    rope, has_indexer = config.rope_parameters[rope_kind], kind == "compressed_sparse_attention"
    refuse(
        head_dim=config.head_dim != 512,
        partial_rotary_factor=int(config.head_dim * rope.get("partial_rotary_factor", 1.0)) != 64,
        # These change their frequencies as a sequence grows.
        rope_type=rope["rope_type"] in ("dynamic", "longrope"),
        compress_rates=config.compress_rates.get(kind) != _RATIOS.get(kind),
        index_head_dim=has_indexer and config.index_head_dim != 128,
        index_n_heads=has_indexer and config.index_n_heads > 64,
        index_topk=has_indexer and config.index_topk > 2048,
    )
