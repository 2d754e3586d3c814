"""vLLM has one name for a plugin's back end, and needs different classes for GQA and MLA."""

from typing import Any, ClassVar

from ._common import Capabilities
from ._gqa import FmhaBackend
from ._mla import FmhaMLABackend


class Selector:
    """vLLM has a back end validate a layer, and right after that asks it for the class to use."""

    _chosen: ClassVar[type[Capabilities]] = FmhaBackend

    @classmethod
    def validate_configuration(cls, *, use_mla: bool, **layer: Any) -> Any:
        cls._chosen = FmhaMLABackend if use_mla else FmhaBackend
        return cls._chosen.validate_configuration(use_mla=use_mla, **layer)

    @classmethod
    def full_cls_name(cls) -> Any:
        return cls._chosen.full_cls_name()

    @classmethod
    def get_name(cls) -> str:
        return cls._chosen.get_name()
