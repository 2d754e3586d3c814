"""What the back ends for GQA and MLA share."""

from collections.abc import Hashable
from typing import ClassVar

from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import AttentionBackend, MultipleOf

from .._schedule import Schedule

FP8_CACHES = ("fp8", "fp8_e4m3")


class Capabilities(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = ["auto", "float16", "bfloat16", *FP8_CACHES]

    @staticmethod
    def get_name() -> str:
        """vLLM looks this up among its own names."""
        return "CUSTOM"

    @staticmethod
    def get_supported_kernel_block_sizes() -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return bool(capability.major >= 8)


class Schedules:
    """One step's `Schedule` for each kind of layer."""

    def __init__(self) -> None:
        self._begun: dict[Hashable, tuple[object, Schedule]] = {}

    def of(self, layer: object, kind: Hashable) -> Schedule:
        """A second visit of the first layer starts anew: vLLM may capture, or draft, with metadata that it has used."""
        begun = self._begun.get(kind)
        if begun is None or begun[0] is layer:
            begun = self._begun[kind] = layer, Schedule()
        return begun[1]
