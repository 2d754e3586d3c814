"""Checks fmha's results, and times it beside its peers."""

import argparse
import sys
from pathlib import Path

from . import Settings, chart, load, ours, profile, report, run, select
from .results import Results
from .runner import StoppedError


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="bench", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", metavar="TEXT", help="only rows with one of these in their name")
    add("--groups", type=words, default=[], metavar="A,B", help="only rows of these groups, or families such as v4")
    add("--list", action="store_true", help="print the rows and their groups")
    add("--quick", action="store_true", help="5 repeats, no FlexAttention, and FlashAttention-2 only as the sole peer")
    add("--repeats", type=positive, metavar="N", help="replays to take the median of (15)")
    add("--rested", action="store_true", help="let the card rest before each replay, instead of warming it up")
    add("--without", type=words, default=[], metavar="A,B", help="peers to leave out")
    add("--seconds", type=positive, default=30, metavar="N", help="when a contender counts as hung (30)")
    add("--build", action="append", default=[], metavar="NAME=FOLDER", help="also time the package FOLDER/fmha")
    add("--out", type=Path, metavar="FOLDER", help="write bench.json, bench.md and the charts there")
    add("--profile", action="store_true", help="instead of timing the rows, profile them with Nsight Compute")
    add("--from", type=Path, dest="saved", metavar="JSON", help="report on an earlier run, with no GPU")
    return parser


def words(text: str) -> list[str]:
    return text.split(",")


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main(options: argparse.Namespace) -> int:
    rows = select(options.names, options.groups)
    if options.list:
        print("\n".join(f"{row.group:21} {row.work.name}" for row in rows))
        return 0
    if options.out:
        options.out.mkdir(parents=True, exist_ok=True)
    if options.profile:
        units = profile.run(rows)
        print(units, end="")
        if options.out:
            (options.out / "profile.md").write_text(units, encoding="utf-8")
        return 0
    if options.saved:
        results = Results.load(options.saved)
        print(*map(report.line, results.rows), report.summary_lines(results), sep="\n")
    else:
        builds = {name: ours(load(folder)) for name, _, folder in (build.partition("=") for build in options.build)}
        repeats = options.repeats or (5 if options.quick else Settings.repeats)
        settings = Settings(repeats, options.without, options.quick, options.seconds, options.rested)
        results = run(rows, {"fmha": ours()} | builds, settings, options.out and options.out / "bench.json")
    if options.out:
        (options.out / "bench.svg").write_text(chart.svg(results), encoding="utf-8")
        (options.out / "skew.svg").write_text(chart.skew_svg(results), encoding="utf-8")
        (options.out / "layer.svg").write_text(chart.layer_svg(results), encoding="utf-8")
        (options.out / "bench.md").write_text(report.markdown(results, "bench.svg"), encoding="utf-8")
        print(f"The report is {options.out / 'bench.md'}")
    return 0 if results.complete else 1


if __name__ == "__main__":
    try:
        sys.exit(main(arguments().parse_args()))
    except (OSError, ValueError, StoppedError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
