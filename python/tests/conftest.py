"""Tests run on the GPU where there is one, and else on the simulator. `FMHA_SIMULATOR` chooses a simulator anyway."""

import pytest
import torch

import fmha
from support import ON_GPU, SIMULATOR


def pytest_report_header():
    return f"fmha runs on {torch.cuda.get_device_name() if ON_GPU else SIMULATOR}"


@pytest.fixture(autouse=True)
def _seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad(), fmha.simulator(SIMULATOR):
        yield
