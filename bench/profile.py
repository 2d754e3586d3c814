"""Runs each row once under Nsight Compute, and says how busy each of the GPU's units was."""

import csv
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

import fmha

from .contenders import ours
from .report import table
from .rows import ROWS, Row

UNITS = {
    "Tensor cores": "sm__pipe_tensor_cycles_active.avg",
    "Exponentials": "sm__inst_executed_pipe_xu.avg",
    "Shared memory": "l1tex__data_pipe_lsu_wavefronts.avg",
    "L2": "lts__lts2xbar_cycles_active.avg",
    "DRAM": "dram__cycles_active.avg",
}
METRICS = [f"{counter}.pct_of_peak_sustained_elapsed" for counter in UNITS.values()]
KERNELS = r"regex:^sm\d+_(?!combine|plan|repack)"
"""A row launches one attention kernel, or two for a mixed batch. A merge marks its end."""


def run(rows: Sequence[Row]) -> str:
    """The report, in Markdown."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "ncu.csv")
        ncu = ["ncu", "--csv", f"--log-file={log}", "--clock-control=none", f"--kernel-name={KERNELS}"]
        launches = [sys.executable, "-m", __name__, *(str(ROWS.index(row)) for row in rows)]
        if subprocess.run([*ncu, f"--metrics={','.join(METRICS)}", *launches], check=False).returncode != 0:
            raise OSError(f"Nsight Compute failed:\n{log.read_text() if log.exists() else ''}")
        return markdown(rows, log.read_text().splitlines())


def markdown(rows: Sequence[Row], log: Iterable[str]) -> str:
    kernels: dict[str, dict[str, str]] = {}
    for record in csv.DictReader(line for line in log if line.startswith('"')):
        kernels.setdefault(record["ID"], {"name": record["Kernel Name"]})[record["Metric Name"]] = record[
            "Metric Value"
        ]
    runs = itertools.groupby(kernels.values(), lambda kernel: kernel["name"].split("_")[1:2] == ["merge"])
    launches = [list(run) for is_mark, run in runs if not is_mark]
    if len(launches) != len(rows):
        raise ValueError(f"Nsight Compute saw the kernels of {len(launches)} rows, not of {len(rows)}")
    # A row of many layers launches the same kernel in each, and the last stands for all.
    cells = [
        [row.work.name, f"`{kernel['name']}`", *(f"{float(kernel[metric]):.0f}%" for metric in METRICS)]
        for row, launched in zip(rows, launches, strict=True)
        for kernel in {kernel["name"]: kernel for kernel in launched}.values()
    ]
    return table(["Row", "Kernel", *UNITS], cells) + "\n"


def launch(rows: Iterable[Row]) -> None:
    for row in rows:
        with torch.device("cuda"):
            ours()(row.work, row.work.inputs())()
            fmha.merge(torch.zeros(2, 1, 1, 8, dtype=torch.bfloat16), torch.zeros(2, 1, 1))
        torch.cuda.synchronize()
        # The profiler saves and restores all that is allocated, between its passes.
        torch.cuda.empty_cache()


if __name__ == "__main__":
    launch(ROWS[int(index)] for index in sys.argv[1:])
