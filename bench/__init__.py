"""Times fmha beside its peers. `python -m bench --help` gives the command line.

A script can add contenders, each of which is checked and timed as fmha is:

    contenders = {"fmha": bench.ours(), "split": bench.ours(splits=4), "next": bench.ours(bench.load("build/next"))}
    bench.run(bench.select(["decode d128"]), contenders, bench.Settings(repeats=5))
"""

from .contenders import Contender, load, ours
from .measure import Settings
from .rows import ROWS, select
from .runner import run

__all__ = ["ROWS", "Contender", "Settings", "load", "ours", "run", "select"]
