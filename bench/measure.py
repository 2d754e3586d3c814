"""Checks and times one row on the GPU."""

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .contenders import Contender
from .reference import TOLERANCE, Expected
from .results import Card, Timed
from .rows import Row
from .workload import UNCHECKED, Call, Inputs, Workload, normal

L2_BYTES = 50 << 20
"""An H100's. A card with more rotates more."""
PEER_SECONDS = 240.0
"""A peer may compile its kernel at the first call."""
WARM_UP_SECONDS = 0.15
"""After about 50 ms of heavy work an H100 lowers its clock by a tenth. Medians must not fall on both sides of that."""
REST_SECONDS = 0.05
"""Enough for it to run a short graph at its full clock."""

WRITER = "the kernel that writes q"
"""Its time is taken off every decode row's, as it runs before each call."""
DECODE_ROUNDS = 2
"""Decode goes through its inputs so many times in a graph, whose own start would otherwise count."""

Announce = Callable[[str, float], None]
"""Told what is about to run, and the seconds after which that has hung."""


@dataclass(frozen=True)
class Settings:
    repeats: int = 15
    without: Sequence[str] = ()
    """Peers to leave out."""
    quick: bool = False
    """Leaves out FlexAttention, which is slow to compile, and FlashAttention-2 where it is not the only peer."""
    seconds: float = 30.0
    """How long a contender may take over one row."""
    rested: bool = False
    """Lets the card rest before each sample, instead of warming it up."""

    def keeps(self, peer: str, peers: int) -> bool:
        slow = peer == "flex" or (peer == "fa2" and peers > 1)
        return peer not in self.without and not (self.quick and slow)


class Graph:
    """Calls that are captured one after another."""

    def __init__(self, calls: Sequence[Call]) -> None:
        for call in calls:
            call()
        self.calls = len(calls)
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            for call in calls[:-1]:
                call()
            self.last_result = calls[-1]()

    def replayed_result(self) -> Tensor:
        self.last_result.fill_(torch.nan if self.last_result.is_floating_point() else -2)
        self.graph.replay()
        return self.last_result

    def microseconds(self) -> float:
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        # The first replay keeps the GPU busy while the second is enqueued.
        self.graph.replay()
        start.record()
        self.graph.replay()
        stop.record()
        stop.synchronize()
        return float(start.elapsed_time(stop)) * 1e3 / self.calls


def medians(graphs: Mapping[str, Graph], repeats: int, rested: bool) -> dict[str, float]:
    """The graphs take turns in shuffled order, so that none has the cooler card to itself."""
    samples: dict[str, list[float]] = {name: [] for name in graphs}
    order, names = random.Random(0), list(graphs)
    warm_at = time.monotonic() + WARM_UP_SECONDS
    while not rested and time.monotonic() < warm_at:
        for graph in graphs.values():
            graph.microseconds()
    for _ in range(repeats):
        order.shuffle(names)
        for name in names:
            if rested:
                time.sleep(REST_SECONDS)
            samples[name].append(graphs[name].microseconds())
    return {name: statistics.median(times) for name, times in samples.items()}


def card(rested: bool) -> Card:
    """The GPU, with the speed of a large product and of a large read on it."""
    if not torch.cuda.is_available():
        raise RuntimeError("the benchmark needs a CUDA GPU, and torch sees none")
    size = 8192
    with torch.device("cuda"):
        a, b, memory = normal(size, size), normal(size, size), torch.randn(1 << 29)
    times = medians({"matmul": Graph([lambda: a @ b.T] * 3), "read": Graph([memory.sum] * 3)}, 7, rested)
    software = f"torch {torch.__version__}, cuDNN {torch.backends.cudnn.version()}"
    name = torch.cuda.get_device_name()
    return Card(name, software, 2 * size**3 / times["matmul"] / 1e6, memory.nbytes / times["read"] / 1e3)


def untimed(row: Row) -> Timed:
    batch = len(getattr(row.work, "kv_lens", ()))
    return Timed(row.group, row.work.name, row.work.flops, row.work.bytes, batch=batch)


def measure(row: Row, contenders: Mapping[str, Contender], settings: Settings, announce: Announce) -> Timed:
    """Each call of a graph has inputs of its own, so that none finds them in L2. Only right results are timed."""
    work, timed = row.work, untimed(row)
    announce("inputs", PEER_SECONDS)
    l2_bytes = max(L2_BYTES, torch.cuda.get_device_properties().L2_cache_size)
    torch.manual_seed(0)
    with torch.device("cuda"):
        inputs = [work.inputs() for _ in range(min(32, max(3, 3 * l2_bytes // work.bytes)))]
    error_of = work.checker(inputs[-1]) or Expected(work, inputs[-1]).error
    calls = [{name: contender(work, x) for name, contender in contenders.items()} | work.peers(x) for x in inputs]
    peers = [name for name in calls[0] if name not in contenders]
    graphs, writers = {}, [_writer(x) for x in inputs] * DECODE_ROUNDS if work.is_decode else []
    if writers:
        graphs[WRITER] = Graph(writers)
        calls = [
            {name: _after(write, call) for name, call in each.items()}
            for write, each in zip(writers, calls * DECODE_ROUNDS, strict=True)
        ]
    for name in [*contenders, *(peer for peer in peers if settings.keeps(peer, len(peers)))]:
        announce(name, settings.seconds if name in contenders else PEER_SECONDS)
        try:
            graph = Graph([each[name] for each in calls])
            if name not in UNCHECKED:
                timed.errors[name] = _checked(error_of, graph.replayed_result(), _tolerance(work, name in contenders))
            graphs[name] = graph
        except Exception as error:
            # After a fault in a kernel this raises too, and the row is over.
            torch.cuda.synchronize()
            timed.failures[name] = describe(error)
    announce("timing", settings.seconds + settings.repeats * len(graphs))
    times = medians(graphs, settings.repeats, settings.rested)
    timed.writer = times.pop(WRITER, 0.0)
    for name, median in times.items():
        (timed.ours if name in contenders else timed.peers)[name] = median - timed.writer
    return timed


def _writer(x: Inputs) -> Call:
    """An ordinary kernel that writes q, as a model's projection or RoPE does. No call can start under it."""
    source = x["q"].clone()
    return lambda: torch.mul(source, 1, out=x["q"])


def _after(first: Call, second: Call) -> Call:
    return lambda: (first(), second())[1]


def _tolerance(work: Workload, ours: bool) -> float:
    """A peer only has to show that it solves the same problem."""
    if not ours:
        return 10 * TOLERANCE[torch.bfloat16]
    return TOLERANCE[torch.float8_e4m3fn if work.has_fp8_products else torch.bfloat16]


def _checked(error_of: Callable[[Tensor], float], out: Tensor, tolerance: float) -> float:
    error = error_of(out)
    if error > tolerance:
        raise ArithmeticError(f"a row is off by {error:.1e}, and {tolerance:.0e} is allowed")
    return error


def describe(error: BaseException) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0][:200]
