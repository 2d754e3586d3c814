"""Results as lines for the terminal, and as Markdown."""

from collections.abc import Iterable, Sequence

from .results import Card, Results, Timed

PEERS = {
    "fa3": "FlashAttention-3, in the third-party build `fa3-fwd`",
    "fa3-full": "FlashAttention-3, in vLLM's build. Over an FP8 cache its queries and products are FP8 too",
    "fa3-planned": "the same, with its schedule made ahead and not timed",
    "fa4": "FlashAttention-4. Over an FP8 cache its queries are FP8 too",
    "flashinfer": "FlashInfer's persistent kernel, with its plan made ahead and not timed",
    "fa2": "FlashAttention-2, inside torch",
    "cudnn": "cuDNN, through torch",
    "efficient": "torch's memory-efficient kernel",
    "flex": "FlexAttention, compiled",
    "flashmla": "FlashMLA, in SGLang's build. Padding its heads to 64, making its lists and dequantising for its "
    "prefill are not timed",
    "deepgemm": "DeepGEMM's FP8 scores and SGLang's top-k, with their schedules made ahead and not timed",
    "fmha-random": "fmha on normal random scores",
    "fmha-neighbour": "fmha on the nearest call that takes a fast path",
    "fmha-dense": "fmha on the same keys with no pages",
    "fmha-even": "fmha on as many keys, in sequences of one length",
    "fmha-two-calls": "fmha on the prefills and on the decodes, as two calls",
    "fmha-dense-q": "fmha on the same queries, as a dense tensor",
    "fmha-tight": "fmha with a page table that is no wider than the lengths",
    "fmha-plain": "fmha on the same layers, with no shared schedule",
    "fmha-bf16": "fmha on the same values in a bf16 cache",
    "fmha-ragged": "fmha on the same documents, as a ragged batch",
    "copy": "torch's copy from one tensor to another, which moves as many bytes as the row must",
}


def card_line(card: Card) -> str:
    return (
        f"{card.name}, {card.software}. Ceilings: {card.matmul_tflops:.0f} TFLOP/s in a large bf16 product, "
        f"{card.read_gbps:.0f} GB/s in a large read."
    )


def line(row: Timed) -> str:
    cells = [
        f"{name} {_ratio(row.ratio(name))} {time:.1f}us {row.flops / time / 1e6:.0f}TF {row.bytes / time / 1e3:.0f}GB/s"
        for name, time in row.ours.items()
    ]
    cells += [f"{name} {time:.1f}us" for name, time in row.peers.items()]
    cells += [f"{name} FAILED {reason}" for name, reason in row.failures.items()]
    return f"{row.name:36} {' | '.join(cells)}"


def summary_lines(results: Results) -> str:
    return "\n".join(
        f"{group:21} {name}: mean {_ratio(summary.mean)}, lowest {_ratio(summary.lowest)}, "
        f"{summary.timed} of {summary.rows} rows"
        for name in results.contenders
        for group, summary in results.summaries(name).items()
    )


def markdown(results: Results, chart: str) -> str:
    """The report on the first contender. `chart` is the address of its picture."""
    name = results.contenders[0]
    summaries = results.summaries(name)
    timed_peers = {peer for row in results.rows for peer in row.peers}
    groups = [
        [group, _ratio(summary.mean), _ratio(summary.lowest), f"{summary.timed} of {summary.rows}"]
        for group, summary in summaries.items()
    ]
    state = "rests before each turn" if results.rested else "they have warmed up"
    parts = [
        "# Benchmark",
        card_line(results.card) if results.card else "",
        f"Each time is the median of {results.repeats} replays of a CUDA graph whose calls rotate through inputs "
        "larger than L2. Each decode call follows an ordinary kernel that writes its q, as in a model, and that "
        f"kernel's own time is taken off. The contenders take turns, on a card that {state}. A ratio is the fastest "
        "peer's time over fmha's, so above 1 fmha is faster. The share of the ceiling is that of the product or of the "
        "read, whichever is larger. The error is the worst sampled row's, against f64.",
        f"![The ratio of each row]({chart})",
        table(["Group", "Geometric mean", "Lowest", "Rows timed"], groups),
        table(["Peer", "What it is"], [(peer, meaning) for peer, meaning in PEERS.items() if peer in timed_peers]),
        "On the `fp8-decode` rows, the peers read the same values in bf16." if "fp8-decode" in summaries else "",
    ]
    for group in dict.fromkeys(row.group for row in results.rows):
        rows = [_cells(row, name, results.card) for row in results.rows if row.group == group]
        columns = ["Row", "Ratio", "µs", "TFLOP/s", "GB/s", "Of ceiling", "Error", "Peers, µs"]
        parts += [f"## {group}", table(columns, rows)]
    failed = ((row.name, who, why) for row in results.rows for who, why in row.failures.items())
    if failures := [f"- {row}, {who}: {why}" for row, who, why in failed if who not in results.contenders[1:]]:
        parts += ["## Not timed", "\n".join(failures)]
    return "\n\n".join(filter(None, parts)) + "\n"


def _cells(row: Timed, name: str, card: Card | None) -> list[str]:
    peers = ", ".join(f"{peer} {time:.1f}" for peer, time in sorted(row.peers.items(), key=lambda peer: peer[1]))
    if name not in row.ours or card is None:
        return [row.name, *["-"] * 6, peers]
    time = row.ours[name]
    tflops, gbps = row.flops / time / 1e6, row.bytes / time / 1e3
    share = max(tflops / card.matmul_tflops, gbps / card.read_gbps)
    figures = f"{time:.1f} {tflops:.0f} {gbps:.0f} {share:.0%} {row.errors[name]:.1e}".split()
    return [row.name, _ratio(row.ratio(name)), *figures, peers]


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.3f}x"


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in [columns, ["---"] * len(columns), *rows])
