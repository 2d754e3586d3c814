"""The benchmark's workloads, its check, its recovery from failures, and its report."""

import os
import time
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

import bench
import fmha
from bench import batch, dense, measure, peers, profile, v4
from bench.__main__ import arguments, main
from bench.reference import TOLERANCE, Expected
from bench.results import Card, Results, Timed
from support import DEVICE, ON_GPU

SMALL = [
    dense.Dense("causal", 64, 1, 40, 2, 1),
    dense.Sm80("full", 64, 1, 32, 1, 1),
    dense.Window("causal", 64, 1, 40, 1, 1, 8),
    dense.Paged("decode", 64, 2, 32, 2, 1, 16),
    dense.Fp8Cache("decode", 64, 1, 32, 2, 2),
    dense.Uneven(3, 64, 2, 1),
    v4.Prefill(2, 8, 16, 64),
    v4.Fp8Prefill(2, 8, 16, 64),
    v4.HcaPrefill(64, 1, 2),
    v4.Decode(2, 8, 16, 64),
    v4.CsaPrefill(2, 8, 16, 64),
    v4.CsaDecode(2, 8, 16, 128),
    v4.V41Decode(2, 8, 16, 64),
    v4.SkewedLists("lists", (40, 3), 8, 64),
    v4.V32(2, 1, 8, True, 16, 64),
    batch.Batch("paged", (3, 1), (40, 9), 2, 1, 64, window=8, sink=True, softcap=2.0),
    batch.Batch("ragged", (5, 3), (5, 3), 1, 1, 64, page_size=0, causal=False),
    batch.Batch("dense", (4, 4), (4, 4), 1, 1, 64, page_size=0, fp8=True),
    batch.Batch("mla", (2,), (70,), 2, 1, 576, 64),
]


@pytest.mark.parametrize("work", SMALL, ids=lambda work: work.name)
def test_the_check_passes_our_result_and_fails_a_scaled_one(work):
    with DEVICE:
        x = work.inputs()
    expected, out = Expected(work, x), work.ours(fmha, x)()
    assert expected.error(out) <= TOLERANCE[torch.bfloat16] < expected.error(out * 1.03)


@pytest.mark.parametrize("kind", [batch.Mixed, batch.RaggedQueries, batch.WideTable, batch.Fp8Gain])
def test_fmha_as_its_own_peer_solves_the_same_problem(kind):
    q_lens = (9, 1, 1) if kind is batch.Mixed else (2, 2, 2)
    work = kind("row", q_lens, (20, 40, 9), 2, 1, 64, fp8=kind is batch.Fp8Gain, capacity=256)
    with DEVICE:
        x = work.inputs()
    [peer] = work.peers(x).values()
    assert Expected(work, x).error(peer()) <= TOLERANCE[torch.bfloat16]


def test_fp8_products_and_their_peer_in_bf16_each_meet_their_tolerance():
    work = batch.Fp8ProductsGain("row", (40,), (40,), 2, 1, 64, fp8=True)
    with DEVICE:
        x = work.inputs()
    [peer], expected = work.peers(x).values(), Expected(work, x)
    assert expected.error(peer()) <= TOLERANCE[torch.bfloat16]
    assert expected.error(work.ours(fmha, x)()) <= TOLERANCE[torch.float8_e4m3fn]


@pytest.mark.parametrize(
    ("work", "on_hopper", "on_blackwell"),
    [
        (dense.Dense("causal", 64, 1, 8, 2, 1), "fa3 cudnn fa2", "fa4 cudnn fa2"),
        (dense.Window("causal", 64, 1, 8, 1, 1, 4), "flex", "fa4 flex"),
        (v4.Prefill(2, 8, 16, 64), "flashmla", "flashmla fa4"),
        (v4.Decode(2, 8, 16, 64), "flashmla", "flashmla"),
        (batch.Batch("fp8", (4,), (4,), 1, 1, 64, page_size=0, fp8=True), "fa3-full", "fa4"),
        (batch.Batch("mla", (2,), (70,), 2, 1, 576, 64), "fa3-full fa3-planned flashmla", "fa4"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_each_gpu_gets_the_peers_that_run_on_it(monkeypatch, work, on_hopper, on_blackwell):
    monkeypatch.setattr(peers, "is_installed", lambda _: False)
    x = work.inputs()
    for is_blackwell, names in ((False, on_hopper), (True, on_blackwell)):
        monkeypatch.setattr(peers, "is_blackwell", lambda _, answer=is_blackwell: answer)
        assert list(work.peers(x)) == names.split()


def test_layers_that_share_a_schedule_solve_the_same_problem(monkeypatch):
    monkeypatch.setattr(batch.SharedSchedule, "LAYERS", 2)
    work = batch.SharedSchedule("row", (9, 3), (20, 40), 2, 1, 64)
    with DEVICE:
        x = work.inputs()
    [peer], ours = work.peers(x).values(), work.ours(fmha, x)()
    assert torch.equal(ours, peer())
    assert Expected(work, x).error(ours) <= TOLERANCE[torch.bfloat16]


@pytest.mark.parametrize(("rested", "slowdown"), [(False, 1.1), (True, 1.0)])
def test_every_median_sees_the_same_clock(monkeypatch, rested, slowdown):
    card = SimpleNamespace(now=0.0, busy=0.0)

    def sleep(seconds):
        card.now, card.busy = card.now + seconds, 0.0

    def graph(microseconds):
        def sample():
            card.now, card.busy = card.now + 0.0033, card.busy + 0.0033
            return microseconds * (1.1 if card.busy > 0.05 else 1.0)

        return SimpleNamespace(microseconds=sample)

    monkeypatch.setattr(measure, "time", SimpleNamespace(monotonic=lambda: card.now, sleep=sleep))
    times = measure.medians({"ours": graph(500), "peer": graph(600)}, 15, rested)
    assert times == {"ours": 500 * slowdown, "peer": 600 * slowdown}


def test_selection():
    assert len({row.work.name for row in bench.ROWS}) == len(bench.ROWS)
    assert [row.work.name for row in bench.select(["b1 "], ["decode"])] == [
        "decode d128 b1 n4096 h32/8",
        "decode d128 b1 n131072 h32/8",
    ]
    assert {row.group for row in bench.select(groups=["paged"])} == {"paged-prefill", "paged-decode"}
    with pytest.raises(ValueError, match="no row has 'd97'"):
        bench.select(["d97"])


@pytest.mark.skipif(ON_GPU, reason="the runner forks, which a process that has used CUDA cannot")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_row_that_crashes_or_hangs_costs_no_other(monkeypatch, tmp_path):
    rows = bench.ROWS[:4]

    def troubled(row, contenders, settings, announce):
        announce("fmha", 0.1 if row is rows[1] else 60)
        [lambda: os._exit(1), lambda: time.sleep(60), lambda: 1 / 0, lambda: None][rows.index(row)]()
        return Timed(row.group, row.work.name, 1, 1, {"fmha": 1.0}, {"peer": 2.0})

    monkeypatch.setattr(measure, "card", lambda _: Card("card", "software", 1, 1))
    monkeypatch.setattr(measure, "measure", troubled)
    results = bench.run(rows, {"fmha": bench.ours()}, bench.Settings(), tmp_path / "saved.json")
    reasons = [row.failures.get("fmha") for row in results.rows]
    assert reasons == ["the process died", "no answer within 0 s", "ZeroDivisionError: division by zero", None]
    assert results.rows[3].ratio("fmha") == 2
    assert Results.load(tmp_path / "saved.json") == results


def test_report_from_a_saved_run(tmp_path):
    rows = [
        Timed("a&b", "fast", 4e8, 1000, {"fmha": 1.0}, {"slow": 9.0, "best": 8.0}, {"fmha": 2e-3}),
        Timed("a&b", "slow", 4e8, 8_000_000, {"fmha": 4.0}, {"best": 2.0}, {"fmha": 2e-3}),
        Timed("a&b", "wrong", 1, 1, {}, {"best": 2.0}, {}, {"fmha": "off"}),
    ]
    Results(Card("card", "software", 800, 2500), ["fmha"], 15, rows).save(tmp_path / "saved.json")
    assert main(arguments().parse_args(["--from", str(tmp_path / "saved.json"), "--out", str(tmp_path)])) == 1
    report = (tmp_path / "bench.md").read_text(encoding="utf-8")
    assert "| a&b | 2.000x | 0.500x | 2 of 3 |" in report
    assert "| fast | 8.000x | 1.0 | 400 | 1 | 50% | 2.0e-03 | best 8.0, slow 9.0 |" in report
    assert "| slow | 0.500x | 4.0 | 100 | 2000 | 80% |" in report
    assert "- wrong, fmha: off" in report
    assert len(ElementTree.parse(tmp_path / "bench.svg").findall("{*}circle")) == 2


def test_a_profile_gives_each_row_its_kernel():
    records = [
        f'"{n}","{name}","{metric}","{10 * n + at}.4"'
        for n, name in enumerate(["prefill", "decode", "sm90_merge_bf16", "kernel1", "kernel1", "sm90_merge_bf16"])
        for at, metric in enumerate(profile.METRICS)
    ]
    log = ["==PROF== Connected", '"ID","Kernel Name","Metric Name","Metric Value"', *records]
    report = profile.markdown(bench.ROWS[:2], log)
    assert f"| {bench.ROWS[1].work.name} | `kernel1` | 40% | 41% | 42% | 43% | 44% |" in report
    assert report.count("kernel1") == 1
    with pytest.raises(ValueError, match="2 rows, not of 3"):
        profile.markdown(bench.ROWS[:3], log)
