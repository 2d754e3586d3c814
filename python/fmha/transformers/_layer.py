"""The function that a model's attention layers call."""

from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import masking_utils

from .._attention import attention
from .._types import AttentionKeywords
from ..compat._conventions import refuse
from . import _modifiers
from ._mask import Mask, Sizes
from ._patterns import Band

# Models pass on to their layers whatever they were called with. These keywords have done their work before attention,
# or do it afterwards. Any other may change the function, and is refused.
HARMLESS = frozenset({
    # What to keep and to return.
    "use_cache", "return_dict", "output_hidden_states", "output_router_logits", "logits_to_keep",
    "labels", "shift_labels", "num_items_in_batch",
    # Inputs that are already part of q, k and v, or of the mask.
    "input_ids", "position_ids", "cache_position", "token_type_ids", "mm_token_type_ids", "seq_idx",
    "inputs_embeds", "position_embeddings", "interpolate_pos_encoding", "cache", "past_key_values",
    "pixel_values", "image_sizes", "image_grid_thw", "video_grid_thw", "grid_thw", "spatial_shapes",
    "second_per_grid_ts", "input_features", "input_features_mask",
    # Hints to FlashAttention.
    "max_length_q", "max_length_k", "max_seqlen", "deterministic",
})  # fmt: skip

# Sparse layers name their keys by these. Releases that have this function put the same choice into a prepared mask.
SELECTIONS = ("indices", "block_indices") if hasattr(masking_utils, "build_attention_mask_from_topk") else ()


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    dropout: float = 0.0,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    output_attentions: bool | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, tokens, dim]`, and returns `[batch, tokens, heads, dim]` and no weights."""
    refuse(dropout=dropout != 0, output_attentions=bool(output_attentions))
    served = SELECTIONS if isinstance(attention_mask, Tensor) else ()
    refuse(**{name: it is not None for name, it in others.items() if name not in HARMLESS and name not in served})
    dim, v_dim = query.shape[-1], value.shape[-1]
    width, v_width = _widths(dim, v_dim)
    # A batch of 1, as of learned queries, is broadcast.
    batch = key.shape[0] if query.shape[0] == 1 else query.shape[0]
    q, k, v = _operand(query, batch, width), _operand(key, batch, width), _operand(value, batch, v_width)

    if attention_mask is None:
        keywords = _unmasked(module, q.shape[1], is_causal, sliding_window)
    else:
        # Beside a mask, eager attention ignores `is_causal` and `sliding_window` too.
        keywords = _masked(attention_mask, q, k.shape[1])
    if (ranges := keywords.get("key_ranges")) is not None:
        keywords["key_ranges"] = ranges.expand(batch, q.shape[1], 2)
    keywords["bias"] = _bias(keywords.get("bias"), position_bias, q.dtype)
    keywords["scale"] = dim**-0.5 if scaling is None and width != dim else scaling
    keywords["softcap"], keywords["sink"] = softcap, None if s_aux is None else s_aux.float()
    out = attention(q, k, v, **keywords)
    return out if v_width == v_dim else out[..., :v_dim].contiguous(), None


def _widths(dim: int, v_dim: int) -> tuple[int, int]:
    """The narrowest heads with a kernel that hold these."""
    if (dim, v_dim) in ((192, 128), (576, 512)):
        return dim, v_dim
    width = (max(dim, v_dim) + 7) // 8 * 8
    if width > 512:
        raise NotImplementedError(f"fmha does not support heads of {dim} channels with values of {v_dim}")
    return width, width


def _operand(tensor: Tensor, batch: int, width: int) -> Tensor:
    """`[batch, tokens, heads, width]`, copied only if the kernels cannot read it as it is."""
    if torch.is_autocast_enabled(tensor.device.type):
        tensor = tensor.to(torch.get_autocast_dtype(tensor.device.type))
    if tensor.shape[-1] != width:
        tensor = pad(tensor, (0, width - tensor.shape[-1]))
    *outer, inner = tensor.stride()
    if inner != 1 or any(stride % 8 != 0 for stride in outer):
        tensor = tensor.clone(memory_format=torch.contiguous_format)
    return tensor.transpose(1, 2).expand(batch, -1, -1, -1)


def _masked(mask: object, q: Tensor, keys: int) -> AttentionKeywords:
    if isinstance(mask, Mask) and (mask.handed_out is None or mask.sizes[2] is None):
        keywords, sizes = mask.keywords, mask.sizes
    else:
        mask = mask.handed_out if isinstance(mask, Mask) else mask
        if (
            not isinstance(mask, Tensor)
            or mask.dim() != 4
            or not (mask.is_floating_point() or mask.dtype == torch.bool)
        ):
            raise NotImplementedError("fmha does not support a prepared mask other than a 4D tensor of floats or bools")
        batch, _, queries, columns = mask.shape
        keywords = _modifiers.of_tensor(mask)
        sizes = (None if batch == 1 else batch, None if queries == 1 else queries, columns)
    _require_sizes(sizes, (q.shape[0], q.shape[1], keys))
    # The layers of a model may be on several devices.
    moved = {name: it.to(q.device) if isinstance(it, Tensor) else it for name, it in keywords.items()}
    return cast(AttentionKeywords, moved)


def _require_sizes(of_mask: Sizes, of_layer: Sizes) -> None:
    for name, own, size in zip(("batch", "queries", "keys"), of_mask, of_layer, strict=True):
        if own is not None and size != own:
            raise NotImplementedError(
                f"fmha does not support a layer that changes its {name} after the mask is made: {own} to {size}"
            )


def _unmasked(module: torch.nn.Module, queries: int, causal: bool | None, window: int | None) -> AttentionKeywords:
    """Models that make no mask, as vision towers do, describe it in arguments and attributes."""
    causal = getattr(module, "is_causal", False) if causal is None else causal
    is_stock = type(module).__module__.startswith("transformers.")
    if not causal:
        # Where transformers' own layers have no mask, eager attention and SDPA both see every key.
        refuse(sliding_window=window is not None and not is_stock)
        return {}
    # Here SDPA is causal and these models' eager attention is not. BridgeTower means the latter, and BLT the former.
    if is_stock and (queries > 1 or window is not None):
        raise NotImplementedError(
            f"fmha does not support a {type(module).__name__} that is causal and is given no mask"
        )
    return Band.causal(window).keywords()


def _bias(mask: Tensor | None, positions: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Both in one, of a type and layout that the kernels read."""
    bias = mask
    if positions is not None:
        bias = positions[(None,) * (4 - positions.dim())]
        if mask is not None:
            bias = bias.where(mask, -torch.inf) if mask.dtype == torch.bool else bias + mask
    if bias is None:
        return None
    if bias.dtype not in (torch.bool, dtype):
        bias = bias.float()
    return bias if bias.stride(3) == 1 else bias.clone(memory_format=torch.contiguous_format)
