"""The rows that servers make: against the peers, and against fmha itself on an easier form of the same work."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

from . import v4
from .batch import (
    Batch,
    Fp8Gain,
    Fp8Products,
    Fp8ProductsGain,
    Lengths,
    Mixed,
    RaggedQueries,
    SharedSchedule,
    Skewed,
    WideTable,
)
from .workload import Workload

LONG = 128 << 10
MLA: dict[str, Any] = {"dim": 576, "page_size": 64}
GPT_OSS: dict[str, Any] = {"dim": 64, "sink": True}


def between(count: int, low: int, high: int) -> Lengths:
    draw = random.Random(count)
    return tuple(draw.randint(low, high) for _ in range(count))


def decode(
    label: str, batch: int, mean: int, heads: tuple[int, int], tokens: int = 1, kind: type[Batch] = Batch, **rest: Any
) -> Batch:
    """Lengths lie within half of `mean` on either side."""
    lengths = between(batch, mean // 2, 3 * mean // 2)
    size = f"{mean >> 10}k" if mean >> 10 else mean
    return kind(f"{label} b{batch} ~{size}", (tokens,) * batch, lengths, *heads, **rest)


def prefill(
    label: str, batch: int, length: int, heads: tuple[int, int], kind: type[Batch] = Batch, **rest: Any
) -> Batch:
    options: dict[str, Any] = {"page_size": 0} | rest
    return kind(f"{label} {batch}x{length >> 10}k", (length,) * batch, (length,) * batch, *heads, **options)


def encoder(batch: int, longest: int) -> Batch:
    lengths = between(batch, 32, longest)
    return Batch(f"bert b{batch} 32..{longest} d64", lengths, lengths, 12, 12, 64, page_size=0, causal=False)


def one_long(label: str, batch: int, heads: tuple[int, int], tokens: int = 1, **rest: Any) -> Batch:
    lengths = (LONG, *between(batch - 1, 256, 1792))
    return Batch(f"{label} b{batch} one128k", (tokens,) * batch, lengths, *heads, **rest)


def mixed(kind: type[Batch], label: str, **rest: Any) -> list[Batch]:
    batches = {
        "2048+63dec": ((2048,), (6144, *between(63, 1024, 4096))),
        "384+128+126dec": ((384, 128), (2432, 128, *between(126, 512, 3584))),
        "2048+31dec+128k": ((2048,), (2048, *between(31, 1024, 3072), LONG)),
    }
    return [
        kind(f"{label} {name}", chunks + (1,) * (len(lengths) - len(chunks)), lengths, 32, 8, **rest)
        for name, (chunks, lengths) in batches.items()
    ]


def skews(batch: int, total: int, most: int) -> Iterator[tuple[int, Lengths]]:
    """Batches of about `total` keys, of which one sequence has a quarter or nine tenths, up to `most`."""
    for percent in (25, 90):
        long = min(most, total * percent // 100)
        if long * batch > total:
            lengths = [max(8, (total - long) // (batch - 1))] * batch
            lengths[batch // 3] = long
            yield percent, tuple(lengths)


def skewed(label: str, heads: tuple[int, int], tokens: int = 1, total: int = LONG, **rest: Any) -> list[Batch]:
    return [
        Skewed(f"{label} b{batch} {percent}%", (tokens,) * batch, lengths, *heads, capacity=2 * total, **rest)
        for batch in SKEWED_BATCHES
        for percent, lengths in skews(batch, total, total)
    ]


def fp8_products(kind: type[Batch], label: str) -> list[Batch]:
    rest: dict[str, Any] = {"kind": kind, "fp8": True}
    return [
        *(
            prefill(f"{label} {mask} d{dim}", 1, 16384, (2048 // dim,) * 2, dim=dim, causal=mask == "causal", **rest)
            for dim in (64, 128, 256)
            for mask in ("full", "causal")
        ),
        prefill(f"{label} causal", 2, 8192, (32, 8), **rest),
        prefill(f"{label} paged", 2, 4096, (32, 8), page_size=16, **rest),
        decode(f"{label} decode", 64, 4096, (32, 8), **rest),
        decode(f"{label} 64 rows", 64, 8192, (64, 4), 4, **rest),
    ]


SKEWED_BATCHES = (2, 8, 32, 128, 256, 1024)

GROUPS: dict[str, Sequence[Workload]] = {
    "serving-decode": [
        decode("decode", 8, 2048, (32, 8)),
        decode("decode", 64, 4096, (32, 8)),
        decode("decode", 256, 1024, (32, 8)),
        decode("decode", 64, 4096, (64, 4)),
        decode("decode", 64, 4096, (32, 2)),
        decode("decode-fp8kv", 64, 4096, (32, 8), fp8=True),
        decode("oss-w128-dec", 128, 1024, (64, 8), window=128, **GPT_OSS),
        decode("oss-full-dec", 64, 4096, (64, 8), **GPT_OSS),
    ],
    "serving-speculative": [decode("spec4", 32, 4096, heads, tokens=4) for heads in ((32, 8), (64, 4))],
    "serving-mixed": mixed(Batch, "mixed"),
    "serving-skewed": [one_long("skewed", 192, (64, 4)), one_long("skewed spec4", 128, (32, 8), tokens=4)],
    "serving-mla": [
        *(decode("mla", 64, 4096, (heads, 1), **MLA) for heads in (16, 128)),
        decode("mla-spec2", 32, 4096, (128, 1), tokens=2, **MLA),
        one_long("skewed mla", 64, (128, 1), **MLA),
    ],
    "serving-v32": [
        v4.V32(1, 2048, 128, fp8=False),
        *(
            v4.V32(batch, 1, heads, fp8=True, any_scales=any_scales)
            for any_scales in (False, True)
            for batch, heads in ((64, 128), (64, 64), (32, 8))
        ),
    ],
    "serving-prefill": [
        prefill("paged-prefill", 2, 4096, (32, 8), page_size=16),
        encoder(256, 512),
        encoder(512, 128),
        prefill("mla-192/128", 2, 4096, (32, 32), dim=192),
        *(prefill(f"full-d{dim}", 4, 4096, (16, 16), dim=dim, causal=False) for dim in (72, 80, 96, 128)),
        prefill("causal-d128", 2, 8192, (32, 8)),
        prefill("oss-w128", 2, 4096, (64, 8), page_size=16, window=128, **GPT_OSS),
        prefill("oss-full", 2, 4096, (64, 8), page_size=16, **GPT_OSS),
    ],
    "serving-softcap": [
        prefill("softcap-d128", 2, 4096, (32, 16), softcap=50.0),
        prefill("softcap-d256", 2, 4096, (16, 8), dim=256, softcap=50.0),
    ],
    "serving-fp8-prefill": [
        prefill("fp8-causal", 2, 8192, (32, 8), fp8=True),
        prefill("fp8-paged", 2, 4096, (32, 8), page_size=16, fp8=True),
    ],
    "serving-fp8-products": fp8_products(Fp8Products, "e4m3"),
    "self-mixed": [
        *mixed(Mixed, "one call"),
        mixed(Mixed, "one call fp8", fp8=True)[0],
        # From a chunk that is hardly more than a decode to one that fills the GPU.
        *(
            Mixed(f"one call {chunk}+127dec", (chunk,) + (1,) * 127, (2048, *between(127, 512, 3584)), 32, 8)
            for chunk in (32, 256, 384, 400, 1024)
        ),
    ],
    "self-ragged": [
        decode("ragged q", 8, 2048, (32, 8), kind=RaggedQueries),
        decode("ragged q", 250, 100, (28, 4), kind=RaggedQueries),
        decode("ragged q spec4", 32, 4096, (64, 4), tokens=4, kind=RaggedQueries),
        decode("ragged q mla-spec2", 32, 4096, (128, 1), tokens=2, kind=RaggedQueries, **MLA),
    ],
    "self-wide-table": [
        decode("wide table", 8, 2048, (32, 8), kind=WideTable, capacity=8 * LONG),
        decode("wide table", 250, 100, (28, 4), kind=WideTable, capacity=8 * LONG),
        WideTable("wide table prefill 1x1k", (1024,), (1024,), 32, 8, capacity=8 * LONG),
        *mixed(WideTable, "wide table", capacity=8 * LONG)[:1],
    ],
    "self-schedule": [
        SharedSchedule(f"{SharedSchedule.LAYERS} layers prefill 384+128", (384, 128), (896, 128), 32, 8),
    ],
    "self-fp8": [
        decode(f"fp8 {tokens * heads // 4} rows", 64, 8192, (heads, 4), tokens, kind=Fp8Gain, fp8=True)
        for tokens, heads in ((1, 48), (1, 64), (4, 32), (3, 64), (4, 64))
    ],
    "self-fp8-prefill": [
        prefill("fp8 cache", 2, 8192, (32, 8), Fp8Gain, fp8=True),
        prefill("fp8 cache d256", 2, 4096, (16, 8), Fp8Gain, dim=256, fp8=True),
        prefill("fp8 cache paged", 2, 4096, (32, 8), Fp8Gain, page_size=16, fp8=True),
        # The table is too wide for a copy of the keys.
        prefill("fp8 cache wide table", 2, 4096, (32, 8), Fp8Gain, page_size=16, fp8=True, capacity=LONG),
        mixed(Fp8Gain, "fp8 cache mixed", fp8=True)[0],
    ],
    "self-fp8-products": fp8_products(Fp8ProductsGain, "e4m3 gain"),
    "skew-gqa": skewed("gqa", (32, 8)),
    "skew-speculative": skewed("spec8", (32, 8), tokens=8),
    "skew-window": skewed("window128k sink", (64, 8), window=LONG, **GPT_OSS),
    "skew-mla": skewed("mla", (128, 1), **MLA),
    "skew-sparse": [
        v4.SkewedLists(f"topk_lens b{batch} {percent}%", lengths, 64)
        for batch in SKEWED_BATCHES
        for percent, lengths in skews(batch, 512 * batch, 4096)
        if percent == 90
    ],
}
