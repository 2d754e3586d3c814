"""Runs rows in a child process, so that a kernel which faults or hangs costs its own row and no other."""

import multiprocessing
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import torch

from . import measure, report
from .contenders import Contender
from .measure import Settings
from .results import Card, Results, Timed
from .rows import Row


class Step(NamedTuple):
    """What the child is about to do, and the seconds after which it has hung."""

    name: str
    seconds: float


class StoppedError(RuntimeError):
    def __init__(self, step: str, reason: str) -> None:
        super().__init__(reason)
        self.step = step


def run(
    rows: Sequence[Row], contenders: Mapping[str, Contender], settings: Settings, json: Path | None = None
) -> Results:
    """Prints each row as it ends, and saves all so far to `json`. The caller must not have used CUDA yet."""
    results, start = Results(None, list(contenders), settings.repeats, rested=settings.rested), time.monotonic()

    def record(timed: Timed) -> None:
        results.rows.append(timed)
        print(f"[{len(results.rows):2}/{len(rows)} {time.monotonic() - start:3.0f}s] {report.line(timed)}", flush=True)
        if json is not None:
            results.save(json)

    while remaining := rows[len(results.rows) :]:
        try:
            for result in _from_child(remaining, contenders, settings, results.card is None):
                if isinstance(result, Timed):
                    record(result)
                else:
                    results.card = result
                    print(report.card_line(result), flush=True)
        except StoppedError as error:
            if results.card is None:
                raise
            timed = measure.untimed(rows[len(results.rows)])
            timed.failures[error.step] = str(error)
            record(timed)
    print(report.summary_lines(results), flush=True)
    return results


def _from_child(
    rows: Sequence[Row], contenders: Mapping[str, Contender], settings: Settings, with_card: bool
) -> Iterator[Card | Timed]:
    # A fork keeps the caller's contenders, which need not pickle, and torch's import, which is slow.
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(sender, rows, contenders, settings, with_card))
    with closing(sender):
        child.start()
    step = Step("start", measure.PEER_SECONDS)
    try:
        for _ in range(len(rows) + with_card):
            while isinstance(message := _receive(receiver, step), Step):
                step = message
            yield message
    finally:
        child.kill()
        child.join()
        receiver.close()


def _receive(receiver: Connection, step: Step) -> Step | Card | Timed:
    if not receiver.poll(step.seconds):
        raise StoppedError(step.name, f"no answer within {step.seconds:.0f} s")
    try:
        message: Step | Card | Timed | str = receiver.recv()
    except EOFError:
        message = "the process died"
    if isinstance(message, str):
        raise StoppedError(step.name, message)
    return message


def _child(
    sender: Connection, rows: Sequence[Row], contenders: Mapping[str, Contender], settings: Settings, with_card: bool
) -> None:
    # Otherwise FlexAttention starts a pool of compilers, which would outlive this process.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    try:
        if with_card:
            sender.send(measure.card(settings.rested))
        for row in rows:
            sender.send(measure.measure(row, contenders, settings, lambda *step: sender.send(Step(*step))))
            torch.cuda.empty_cache()
    except Exception as error:
        sender.send(measure.describe(error))
