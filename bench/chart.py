"""Draws the ratios: a line for each group, a dot for each row, and a bar from 1 to the geometric mean."""

import math
from html import escape

from .results import Results

WIDTH, LEFT, RIGHT, TOP, LINE = 760, 170, 600, 64, 24
INK, GRID, FASTER, SLOWER = "#24292f", "#d8dee4", "#2a78b8", "#d9822b"
TICKS = (0.125, 0.25, 0.5, 0.7, 1, 1.4, 2, 3, 4, 6, 8, 16)


def svg(results: Results) -> str:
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
        _text(16, 26, f"fmha's speed over the fastest peer's{card}", 'font-size="15" font-weight="600"'),
        _text(16, 45, "Bars are geometric means and dots are single rows. Right of 1, fmha is faster."),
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
    height = bottom + 28
    return "\n".join([
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}" '
        f'font-family="sans-serif" font-size="12" fill="{INK}">',
        '<rect width="100%" height="100%" fill="white"/>',
        *shapes,
        "</svg>\n",
    ])  # fmt: skip


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape(text)}</text>'
