"""The benchmark's table."""

from collections.abc import Sequence
from typing import NamedTuple

from . import indexer, layer_rows, layer_time, modifiers, serving, slow, v4
from .dense import Dense, Fp8Cache, Paged, Sm80, Uneven, Window
from .workload import Workload


class Row(NamedTuple):
    group: str
    work: Workload


_V4_MODELS = ((64, 512), (128, 1024))
"""The heads and the top-k of V4-Flash and V4-Pro."""

_GROUPS: dict[str, Sequence[Workload]] = {
    "prefill": [
        *(
            Dense(kind, dim, 16384 // length, length, 2048 // dim, 2048 // dim)
            for dim in (64, 128, 256)
            for kind in ("full", "causal")
            for length in (1024, 4096, 16384)
        ),
        Dense("causal", 128, 2, 8192, 32, 8),
    ],
    "prefill-d512": [Dense("full", 512, 4, 4096, 4, 4)],
    "decode": [
        Dense("decode", 128, 1, 4096, 32, 8),
        Dense("decode", 128, 1, 131072, 32, 8),
        Dense("decode", 128, 16, 2048, 32, 8),
        Dense("decode", 128, 64, 8192, 64, 8),
    ],
    "v4-prefill": [v4.Prefill(4096, heads, topk) for heads, topk in _V4_MODELS],
    "v4-decode": [v4.Decode(batch, heads, topk) for heads, topk in _V4_MODELS for batch in (1, 32, 128)],
    "off-grid-prefill": [
        Dense("causal", 128, 16, 777, 16, 16),
        Dense("full", 64, 4, 3000, 32, 32),
        Dense("causal", 256, 4, 3000, 8, 8),
        Dense("causal", 128, 1, 11111, 16, 16),
        Dense("causal", 128, 4, 3000, 28, 4),
    ],
    "off-grid-decode": [
        Dense("decode", 128, 64, 777, 32, 8),
        Dense("decode", 128, 24, 3000, 28, 4),
        Dense("decode", 128, 5, 11111, 28, 4),
    ],
    "paged-prefill": [Paged("causal", 128, 4, 4096, 32, 8, page_size) for page_size in (16, 1)],
    "paged-decode": [
        Paged("decode", 128, 16, 2048, 32, 8, 16),
        Paged("decode", 128, 32, 8192, 32, 8, 16),
        Paged("decode", 128, 32, 8192, 32, 8, 1),
    ],
    "uneven-decode": [Uneven(64, 32768, 32, 8)],
    "fp8-decode": [Fp8Cache("decode", 128, 16, 2048, 32, 8), Fp8Cache("decode", 128, 32, 8192, 32, 8)],
    "window": [Window("causal", 128, 2, 8192, 32, 8, 1024)],
    "sm80": [
        *(Sm80(kind, dim, 4, 4096, 2048 // dim, 2048 // dim) for dim in (64, 128, 256) for kind in ("full", "causal")),
        Sm80("decode", 128, 16, 2048, 32, 8),
    ],
    "v4-few-heads-prefill": [v4.Prefill(4096, heads, 512) for heads in (8, 16)],
    "v4-few-heads-decode": [v4.Decode(128, heads, 512) for heads in (8, 16)],
    "v4-hca-prefill": [v4.HcaPrefill(4096, heads, 512) for heads in (64, 8)],
    "v4-fp8-prefill": [v4.Fp8Prefill(4096, 64, 512)],
    "v4-csa-prefill": [v4.CsaPrefill(4096, 64, 512)],
    "v4-csa-decode": [v4.CsaDecode(batch, 64, 512) for batch in (1, 32, 128)],
    **serving.GROUPS,
    **slow.GROUPS,
    **modifiers.GROUPS,
    **layer_rows.GROUPS,
    **layer_time.GROUPS,
    **indexer.GROUPS,
}

ROWS = [Row(group, work) for group, works in _GROUPS.items() for work in works]


def select(names: Sequence[str] = (), groups: Sequence[str] = ()) -> list[Row]:
    """The rows whose name holds any of `names`, among those of `groups`. An empty list leaves out nothing."""
    chosen = {group for name in groups for group in _groups_named(name)}
    rows = [row for row in ROWS if not groups or row.group in chosen]
    for name in names:
        if not any(name in row.work.name for row in rows):
            raise ValueError(f"no row has {name!r} in its name")
    return [row for row in rows if not names or any(name in row.work.name for name in names)]


def _groups_named(name: str) -> list[str]:
    """One group, or a family of them such as `v4` or `paged`."""
    groups = [name] if name in _GROUPS else [group for group in _GROUPS if group.startswith(f"{name}-")]
    if not groups:
        raise ValueError(f"there is no group {name!r}; the groups are {', '.join(_GROUPS)}")
    return groups
