"""What a row of the benchmark is."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

Inputs = dict[str, Tensor]
Call = Callable[[], Tensor]
"""One attention call. Its result is `[batch, tokens, heads, dim]`, or a view of that shape."""

EVEN = "fmha-even"
COPY = "copy"
RANDOM = "fmha-random"
NEIGHBOUR = "fmha-neighbour"
UNCHECKED = (EVEN, COPY, RANDOM, NEIGHBOUR)
"""The peers that solve another problem than their row's."""


class Workload(ABC):
    """A problem, with the calls that solve it."""

    @property
    def is_decode(self) -> bool:
        """Whether it is so short that the kernel before it matters."""
        return False

    @property
    def has_fp8_products(self) -> bool:
        """Whether fmha is asked for them, which widens its tolerance."""
        return False

    @property
    @abstractmethod
    def name(self) -> str: ...

    @property
    @abstractmethod
    def flops(self) -> float:
        """Those of the two products over the visible keys."""

    @property
    @abstractmethod
    def bytes(self) -> int:
        """What must cross the memory bus at least once."""

    @abstractmethod
    def inputs(self) -> Inputs:
        """Fresh random tensors on torch's default device: `q`, perhaps `sink`, and whatever else the calls take."""

    @abstractmethod
    def keys(self, x: Inputs, sequence: int, token: int) -> tuple[Tensor, Tensor]:
        """The keys and values that one query sees, as `[count, kv_heads, dim]`."""

    def bias(self, x: Inputs, sequence: int, token: int) -> Tensor | None:
        """What is added to its scores for those keys, as `[heads or 1, count]`."""
        return None

    def checker(self, x: Inputs) -> Callable[[Tensor], float] | None:
        """For work that is no attention, what measures the error of a result."""
        return None

    @abstractmethod
    def ours(self, fmha: ModuleType, x: Inputs, **options: Any) -> Call: ...

    @abstractmethod
    def peers(self, x: Inputs) -> dict[str, Call]:
        """What fmha is measured against."""


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def arange(*bounds: int) -> Tensor:
    return torch.arange(*bounds, dtype=torch.int32)
