"""Draws the results."""

import itertools
import math
from html import escape

from . import layer_time
from .results import Results

WIDTH, LEFT, RIGHT, TOP, LINE = 860, 170, 600, 64, 24
INK, GRID, FASTER, SLOWER = "#24292f", "#d8dee4", "#2a78b8", "#d9822b"
SERIES = (FASTER, SLOWER, "#2f9e62", "#8a4fbf", "#c23b4b")
HEADING = 'font-size="15" font-weight="600"'
TICKS = (0.125, 0.25, 0.5, 0.7, 1, 1.4, 2, 3, 4, 6, 8, 16)


def svg(results: Results) -> str:
    """A line for each group, a dot for each row's ratio, and a bar from 1 to the geometric mean."""
    name = results.contenders[0]
    summaries = results.summaries(name)
    timed = [(row, ratio) for row in results.rows if (ratio := row.ratio(name))]
    ratios = [0.7, 1.4, *(ratio for _, ratio in timed)]
    low, high = min(ratios) / 1.05, max(ratios) * 1.05
    bottom = TOP + LINE * len(summaries)

    def x(ratio: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * math.log(ratio / low) / math.log(high / low), 1)

    card = f" on {results.card.name}" if results.card else ""
    shapes = [
        _text(16, 26, f"fmha's speed over the fastest peer's, or its own on an easier call,{card}", HEADING),
        _text(16, 45, "Bars are geometric means and dots are single rows. Right of 1, fmha beats what is named."),
    ]
    for tick in (tick for tick in TICKS if low <= tick <= high):
        shapes.append(f'<path d="M{x(tick)} {TOP - 4}V{bottom}" stroke="{INK if tick == 1 else GRID}"/>')
        shapes.append(_text(x(tick), bottom + 16, f"{tick:g}", 'text-anchor="middle"'))
    for index, (group, summary) in enumerate(summaries.items()):
        y = TOP + LINE * index + LINE // 2
        rows = [(row, ratio) for row, ratio in timed if row.group == group]
        colour = FASTER if summary.mean >= 1 else SLOWER
        peers = ", ".join(dict.fromkeys(row.best_peer or "" for row, _ in rows))
        shapes.append(_text(LEFT - 10, y + 4, group, 'text-anchor="end"'))
        shapes.append(f'<path d="M{x(1)} {y}H{x(summary.mean)}" stroke="{colour}" stroke-width="14"/>')
        shapes += [f'<circle cx="{x(ratio)}" cy="{y}" r="2.5" stroke="white" stroke-width=".5"/>' for _, ratio in rows]
        shapes.append(_text(RIGHT + 10, y + 4, f"{summary.mean:.2f}", 'font-weight="600"'))
        shapes.append(_text(RIGHT + 48, y + 4, peers))
    return _picture(shapes, bottom + 28)


def skew_svg(results: Results) -> str:
    """For each group of skewed batches, its time over an even batch's at the worst skew of each batch size."""
    name, (left, bottom) = results.contenders[0], (60, 300)
    worst: dict[str, dict[int, float]] = {}
    for row in results.rows:
        if row.group.startswith("skew-") and (ratio := row.ratio(name)):
            points = worst.setdefault(row.group.removeprefix("skew-"), {})
            points[row.batch] = max(points.get(row.batch, 0), 1 / ratio)
    times = [0.9, 1.2, *(time for points in worst.values() for time in points.values())]
    low, high = math.floor(10 * min(times)), math.ceil(10 * max(times))
    batches = sorted({1, 1024, *(batch for points in worst.values() for batch in points)})

    def place(batch: int, time: float) -> tuple[float, float]:
        x = left + (RIGHT - left) * math.log(batch) / math.log(batches[-1])
        return round(x, 1), round(bottom - (bottom - TOP) * (10 * time - low) / (high - low), 1)

    shapes = [
        _text(16, 26, "A skewed batch's time over that of an even one with as many keys", HEADING),
        _text(16, 45, "Each point is the worst skew at its batch size."),
        *(_text(place(batch, 1)[0], bottom + 16, str(batch), 'text-anchor="middle"') for batch in batches),
        _text(RIGHT + 24, bottom + 16, "sequences"),
    ]
    for tenths in range(low, high + 1, 1 + (high - low) // 10):
        _, y = place(1, tenths / 10)
        shapes.append(f'<path d="M{left} {y}H{RIGHT}" stroke="{INK if tenths == 10 else GRID}"/>')
        shapes.append(_text(left - 8, y + 4, f"{tenths / 10:.1f}", 'text-anchor="end"'))
    for index, ((group, points), colour) in enumerate(zip(worst.items(), itertools.cycle(SERIES))):
        places = [place(*point) for point in sorted(points.items())]
        line = " ".join(f"{x},{y}" for x, y in places)
        shapes.append(f'<polyline points="{line}" fill="none" stroke="{colour}" stroke-width="2"/>')
        shapes += [f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>' for x, y in places]
        shapes.append(_text(RIGHT + 24, TOP + LINE * index + 4, group, f'fill="{colour}" font-weight="600"'))
    return _picture(shapes, bottom + 28)


def layer_svg(results: Results) -> str:
    """For each phase and context, a bar of the shares of DeepSeek-V4's calls in a layer's time, if all were timed."""
    name, (left, right, y) = results.contenders[0], (100, 700, TOP + LINE)
    times = {row.name: row.ours[name] for row in results.rows if name in row.ours}
    card = f" on {results.card.name}" if results.card else ""
    shapes = [
        _text(16, 26, f"Where the time of a CSA layer of DeepSeek-V4-Flash goes{card}", HEADING),
        _text(16, 45, "Numbers are microseconds. The layer's matrix products are not included."),
    ]
    for index, (kind, colour) in enumerate(zip(layer_time.calls("decode", 0), SERIES, strict=True)):
        x = left + index * (right - left) // len(SERIES)
        shapes += [f'<path d="M{x} {TOP}h10" stroke="{colour}" stroke-width="10"/>', _text(x + 14, TOP + 4, kind)]
    for phase, heading in layer_time.PHASES.items():
        shapes.append(_text(left, y + 8, heading, 'font-weight="600"'))
        for context in layer_time.CONTEXTS:
            y, kinds = y + LINE, layer_time.calls(phase, context).values()
            tokens = f"{context >> 20}M" if context >> 20 else f"{context >> 10}k"
            shapes.append(_text(left - 10, y + 4, f"{tokens} tokens", 'text-anchor="end"'))
            if any(call.name not in times for kind in kinds for call in kind):
                shapes.append(_text(left, y + 4, "not timed"))
                continue
            parts = [sum(times[call.name] for call in kind) for kind in kinds]
            ends = [round(left + (right - left) * time / sum(parts), 1) for time in [0, *itertools.accumulate(parts)]]
            for time, (start, end), colour in zip(parts, itertools.pairwise(ends), SERIES, strict=True):
                shapes.append(f'<path d="M{start} {y}H{end}" stroke="{colour}" stroke-width="18"/>')
                if end - start > 8 * len(label := f"{time:,.0f}"):
                    shapes.append(_text(round((start + end) / 2, 1), y + 4, label, 'text-anchor="middle" fill="white"'))
            shapes.append(_text(right + 60, y + 4, f"{sum(parts):,.0f}", 'text-anchor="end" font-weight="600"'))
        y += LINE + 8
    return _picture(shapes, y)


def _picture(shapes: list[str], height: int) -> str:
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" '
        f'font-family="sans-serif" font-size="12" fill="{INK}">',
        '<rect width="100%" height="100%" fill="white"/>',
        *shapes,
        "</svg>\n",
    ])  # fmt: skip


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'
