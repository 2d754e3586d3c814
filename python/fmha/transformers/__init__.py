"""Importing this module gives transformers `attn_implementation="fmha"`.

It serves any mask, with position biases, softcaps and sinks. A model that asks for anything else gets a
`NotImplementedError`.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from . import _layer, _mask

__all__: list[str] = []

AttentionInterface.register("fmha", _layer.attend)
AttentionMaskInterface.register("fmha", _mask.create)
