"""The benchmark's rows and chart of where the time of DeepSeek-V4's layer goes."""

from xml.etree import ElementTree

import pytest
import torch

import bench
import fmha
from bench import layer_time
from bench.__main__ import arguments, main
from bench.reference import TOLERANCE, Expected
from bench.results import Results, Timed
from support import DEVICE


@pytest.mark.parametrize("phase", layer_time.PHASES)
def test_each_call_passes_its_check(phase, monkeypatch):
    monkeypatch.setattr(layer_time, "TOPK", 64)
    # The first tokens of the chunk see fewer entries than they may choose.
    for kind in layer_time.calls(phase, 256, chunk=4, batch=2).values():
        for call in kind:
            with DEVICE:
                x = call.inputs()
            error = call.checker(x) or Expected(call, x).error
            assert error(call.ours(fmha, x)()) <= TOLERANCE[torch.bfloat16], call.name


def test_the_chart_adds_up_the_calls_of_each_context(tmp_path):
    rows = [Timed(row.group, row.work.name, 1, 1, {"fmha": 100.0}) for row in bench.select(groups=["layer-time"])]
    rows = [row for row in rows if row.name != "layer index b32 t1 n1024 k512"]
    [longest] = [row for row in rows if row.name == "layer index b1 t4096 n262144 k512"]
    longest.ours["fmha"] = 9400.0
    Results(None, ["fmha"], 15, rows).save(tmp_path / "saved.json")
    main(arguments().parse_args(["--from", str(tmp_path / "saved.json"), "--out", str(tmp_path)]))
    chart = ElementTree.parse(tmp_path / "layer.svg")
    texts = [text.text for text in chart.findall("{*}text")]
    assert [texts.count(text) for text in ("700", "10,000", "9,400", "not timed")] == [8, 1, 1, 1]
    # 94% of a bar of 600.
    assert any(path.get("d").endswith("H664.0") for path in chart.findall("{*}path"))
