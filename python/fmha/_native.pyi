from collections.abc import Mapping, Sequence

from torch import Tensor

__version__: str

class Device:
    def __init__(self, name: str) -> None: ...
    def plan(self, name: str, tensors: Sequence[tuple[str, str, Sequence[int]]], options: object) -> Plan: ...

class Plan:
    @property
    def workspace_bytes(self) -> int: ...
    def run(self, stream: int, tensors: Mapping[str, Tensor | None]) -> None: ...
