"""Runs each row once under Nsight Compute, and says how busy each of the GPU's units was."""

import csv
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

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
ATTENTION_KERNELS = r"regex:^sm\d+_(?!combine)"
"""Each row launches one."""


def run(rows: Sequence[Row]) -> str:
    """The report, in Markdown."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "ncu.csv")
        ncu = ["ncu", "--csv", f"--log-file={log}", "--clock-control=none", f"--kernel-name={ATTENTION_KERNELS}"]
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
    if len(kernels) != len(rows):
        raise ValueError(f"Nsight Compute saw {len(kernels)} kernels in {len(rows)} rows")
    cells = [
        [row.work.name, f"`{kernel['name']}`", *(f"{float(kernel[metric]):.0f}%" for metric in METRICS)]
        for row, kernel in zip(rows, kernels.values(), strict=True)
    ]
    return table(["Row", "Kernel", *UNITS], cells) + "\n"


def launch(rows: Iterable[Row]) -> None:
    for row in rows:
        with torch.device("cuda"):
            ours()(row.work, row.work.inputs())()
        torch.cuda.synchronize()
        # The profiler saves and restores all that is allocated, between its passes.
        torch.cuda.empty_cache()


if __name__ == "__main__":
    launch(ROWS[int(index)] for index in sys.argv[1:])
