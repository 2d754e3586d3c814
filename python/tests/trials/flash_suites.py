"""Runs a seeded sample of FlashAttention's own forward tests on `fmha.compat`, and counts the outcomes.

Their grids have 700,000 cases, so it draws from each test in turn until the time is up. It fails if a case does.
"""

import argparse
import collections
import contextlib
import functools
import importlib.util
import io
import itertools
import math
import multiprocessing
import random
import sys
import time
import traceback
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from fmha.compat import flash_attn, flash_attn_3, vllm_flash_attn

# Left out: tests of gradients alone, of private functions, of the fork's sparse functions and of a function that it has
# dropped, and FlashAttention-3's race test, which allocates 70 GB.
TESTS = {
    "FlashAttention-2": [
        f"test_flash_attn_{name}"
        for name in (
            *("qkvpacked", "varlen_qkvpacked", "output", "varlen_output", "causal", "varlen_causal", "splitkv"),
            *("kvcache", "race_condition", "kvcache_paged_block_table_bounds"),
        )
    ],
    "FlashAttention-3": [
        f"test_flash_attn_{name}"
        for name in ("output", "varlen_output", "kvcache", "cluster", "combine", "varlen_combine_linearize")
    ],
    "vLLM's fork": ["test_varlen_with_paged_kv"],
}
MOST_CASES = collections.defaultdict(lambda: 20_000, test_flash_attn_race_condition=16, test_flash_attn_combine=200)
OUTCOMES = ("passed", "refused", "failed", "skipped")


def module_at(name, path):
    spec = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def suites(upstream, fork):
    """Their test modules, with fmha under the names that they import."""
    unused = ["flash_attn.ops.triton.rotary", "torch.testing._internal.optests.generate_tests"]
    sys.modules |= {name: mock.Mock() for name in unused} | {
        "flash_attn": flash_attn,
        "flash_attn.flash_attn_interface": SimpleNamespace(_get_block_size_n=None, USE_TRITON_ROCM=False),
        "flash_attn_interface": flash_attn_3,
        "vllm_flash_attn.flash_attn_interface": SimpleNamespace(**vars(vllm_flash_attn), flash_attn_with_kvcache=None),
    }
    module_at("flash_attn.bert_padding", upstream / "flash_attn/bert_padding.py")
    rotary = module_at("flash_attn.layers.rotary", upstream / "flash_attn/layers/rotary.py")

    def rotated(x, cos, sin, seqlen_offsets, interleaved):
        """Their reference in torch, since Triton would spend the time on compiling."""
        rows = seqlen_offsets[:, None] + torch.arange(x.shape[1], device=x.device)
        return rotary.apply_rotary_emb_torch(x.float(), cos[rows].float(), sin[rows].float(), interleaved).to(x.dtype)

    rotary.apply_rotary_emb = rotated
    # There is no backward pass. All gradients are 0, so that only the checks of results can fail.
    torch.autograd.grad = lambda _, inputs, *__: [
        torch.zeros_like(x) for x in ([inputs] if isinstance(inputs, torch.Tensor) else inputs)
    ]
    sys.path.append(str(upstream / "hopper"))
    with mock.patch.dict("os.environ", FLASH_ATTENTION_DISABLE_BACKWARD="TRUE"):
        paths = ["tests/test_flash_attn.py", "hopper/test_flash_attn.py"]
        paths = [*(upstream / path for path in paths), fork / "tests/test_vllm_flash_attn.py"]
        return {suite: module_at(f"suite_{i}", path) for i, (suite, path) in enumerate(zip(TESTS, paths, strict=True))}


def sample(suite, test, seed):
    """Distinct cases of the test's grid, each as `(suite, test, size of the grid, number of the case)`."""
    size = math.prod(len(mark.args[1]) for mark in axes(test))
    numbers = random.Random(seed).sample(range(size), min(size, MOST_CASES[test.__name__]))
    return [(suite, test, size, number) for number in numbers]


def axes(test):
    return [mark for mark in test.pytestmark if mark.name == "parametrize"]


def arguments_of(test, number):
    arguments = {}
    for mark in axes(test):
        names, values = mark.args[0].split(","), mark.args[1]
        number, index = divmod(number, len(values))
        arguments |= zip(names, values[index] if len(names) > 1 else [values[index]], strict=True)
    return arguments


def outcome(test, arguments):
    try:
        with torch.no_grad(), contextlib.redirect_stdout(io.StringIO()) as printed:
            test(**arguments)
    except pytest.skip.Exception:
        return "skipped", ""
    except NotImplementedError as error:
        return "refused", str(error)
    except (Exception, pytest.fail.Exception) as error:
        place = traceback.extract_tb(error.__traceback__)[1]
        return "failed", f"{arguments}\n    {place.line}\n    {error!r}\n    {printed.getvalue().splitlines()[-6:]}"
    finally:
        torch.set_default_device(None)
        if torch.cuda.memory_reserved() > 2**32:
            torch.cuda.empty_cache()
    return "passed", ""


def work(options, deadline, worker):
    torch.set_num_threads(1)
    modules = suites(options.upstream, options.fork)
    samples = [sample(suite, getattr(modules[suite], name), options.seed) for suite in TESTS for name in TESTS[suite]]
    cases = [
        case for turn in itertools.zip_longest(*(it[worker :: options.workers] for it in samples)) for case in turn
    ]
    return [
        (suite, test.__name__, size, *outcome(test, arguments_of(test, number)))
        for suite, test, size, number in itertools.takewhile(lambda _: time.time() < deadline, filter(None, cases))
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream", type=Path, help="a checkout of Dao-AILab/flash-attention")
    parser.add_argument("fork", type=Path, help="a checkout of vllm-project/flash-attention")
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--workers", type=int, default=8, help="processes, each of which may take 8 GB of the GPU")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with multiprocessing.get_context("fork").Pool(options.workers) as pool:
        parts = pool.map(functools.partial(work, options, time.time() + options.seconds), range(options.workers), 1)
    results = [result for part in parts for result in part]

    for suite, test, _, kind, why in results:
        if kind == "failed":
            print(f"{suite}, {test}: {why}")
    for why, count in collections.Counter((it[0], it[4]) for it in results if it[3] == "refused").most_common():
        print(f"{count} refused in {': '.join(why)}")
    counts = collections.Counter(result[:4] for result in results)
    print("suite", "test", "grid", *OUTCOMES, sep=" | ")
    for row in sorted({result[:3] for result in results}):
        print(*row, *(counts[*row, kind] for kind in OUTCOMES), sep=" | ")
    return int(any(result[3] == "failed" for result in results))


if __name__ == "__main__":
    sys.exit(main())
