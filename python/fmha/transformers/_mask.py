"""What a model hands its layers in place of a mask tensor."""

import copy
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from .._types import AttentionKeywords
from . import _modifiers
from ._patterns import recognise

Sizes = tuple[int | None, int | None, int | None]
"""The batch, queries and keys of the layers that a mask is for. None fits any."""


class Mask:
    """It is made once for all layers. It becomes eager attention's tensor only if the model asks for its values."""

    ndim = 4

    def __init__(
        self, keywords: AttentionKeywords, sizes: Sizes, arguments: dict[str, Any], dtype: torch.dtype, config: object
    ) -> None:
        self.keywords, self.sizes, self._arguments, self._config = keywords, sizes, arguments, config
        self.shape = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
        self.dtype, self.device = dtype, arguments["device"]
        # Once the model has had this, it may have written to it.
        self.handed_out: Tensor | None = None

    def _tensor(self) -> Tensor:
        if self.handed_out is None:
            _warn_if_unused(self._config)
            self.handed_out = masking_utils.eager_mask(**self._arguments, dtype=self.dtype).to(self.device)
        return self.handed_out

    def to(self, *arguments: Any, **keywords: Any) -> "Mask | Tensor":
        """accelerate moves a layer's arguments to its device."""
        target = torch.empty(0, dtype=self.dtype, device=self.device).to(*arguments, **keywords)
        if self.handed_out is not None or target.dtype != self.dtype:
            return self._tensor().to(target)
        if target.device == self.device:
            return self
        moved = copy.copy(self)
        moved.device = target.device
        return moved

    def contiguous(self) -> "Mask":
        return self

    def dim(self) -> int:
        return self.ndim

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self._tensor(), name)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        args, kwargs = tree_map_only(Mask, Mask._tensor, (args, kwargs or {}))
        return function(*args, **kwargs or {})

    __hash__ = object.__hash__


def _forwarded(operator: str) -> Callable[..., Any]:
    return lambda mask, *others: getattr(mask._tensor(), operator)(*others)


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or", "xor")
_OTHERS = ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert", "getitem", "setitem", "iter", "len")
for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), *_OTHERS):
    setattr(Mask, f"__{_name}__", _forwarded(f"__{_name}__"))


def _warn_if_unused(config: object) -> None:
    if config is None or torch.compiler.is_compiling():
        return
    source = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    if source is not None and ".modeling_" in source.__name__ and not hasattr(source, "ALL_ATTENTION_FUNCTIONS"):
        warnings.warn(f"the layers of a {type(config).__name__} keep their own attention, and not fmha", stacklevel=1)


def create(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Tensor] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    **hints: Any,
) -> Mask:
    """Takes the arguments of transformers' `eager_mask`."""
    if isinstance(attention_mask, Mask):
        return attention_mask
    if attention_mask is not None and attention_mask.dim() != 2:
        raise NotImplementedError(f"fmha does not support an attention_mask of {attention_mask.dim()} dimensions")
    device, padding = torch.device(device), None if attention_mask is None else attention_mask.bool()
    arguments = {
        "batch_size": batch_size, "q_length": q_length, "kv_length": kv_length, "kv_offset": kv_offset,
        # A static cache advances its tensor in place.
        "q_offset": q_offset.clone() if isinstance(q_offset, Tensor) else q_offset,
        "mask_function": mask_function, "attention_mask": padding, "device": device,
        "use_vmap": hints.get("use_vmap", False),
    }  # fmt: skip
    keywords = None
    if (pattern := recognise(batch_size, kv_length, kv_offset, mask_function, padding, device, hints)) is not None:
        end = q_offset + q_length - kv_offset
        keywords = _modifiers.of_pattern(pattern, batch_size, q_length, kv_length, end, kv_offset, device)
    if keywords is None:
        keywords = _modifiers.of_function(arguments)
    sizes: Sizes = (batch_size, None if pattern is not None and pattern.band.is_unbounded() else q_length, kv_length)
    if len(keywords) == 0 and hints.get("allow_is_bidirectional_skip"):
        # Eager attention then gets no mask at all, so models are free to use this one at other sizes.
        sizes = (None, None, None)
    return Mask(keywords, sizes, arguments, dtype, hints.get("config"))
