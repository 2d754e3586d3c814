"""Which of the library's devices serves a torch device."""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from . import _native

SIMULATORS = ("sim80", "sim90", "sim100")

selected_simulator = ContextVar("simulator", default=os.environ.get("FMHA_SIMULATOR") or None)


@contextmanager
def simulator(name: str = "sim90") -> Iterator[None]:
    """Runs calls on CPU tensors through the shipped kernels, on a simulated GPU: `sim80`, `sim90` or `sim100`.

    This is for tests, and very slow. The environment variable `FMHA_SIMULATOR`, read at import, selects one for the
    whole process.
    """
    token = selected_simulator.set(_checked(name))
    try:
        yield
    finally:
        selected_simulator.reset(token)


def device_for(device: torch.device, simulator: str | None) -> _native.Device:
    if device.type == "cuda":
        return _open(f"cuda:{device.index}")
    if device.type == "cpu" and simulator is not None:
        return _open(_checked(simulator))
    raise ValueError(
        f"fmha takes CUDA tensors, and these are on {device}; to test on CPU tensors, call inside `fmha.simulator()`"
    )


def _checked(name: str) -> str:
    if name not in SIMULATORS:
        raise ValueError(f"the simulators are {', '.join(SIMULATORS)}, not {name!r}")
    return name


@functools.cache
def _open(name: str) -> _native.Device:
    return _native.Device(name)
