"""DeepGEMM's FP8 scores, followed by SGLang's exact top-k. `visible` is the keys that each `[batch, token]` sees."""

import functools
import hashlib
import importlib.util
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .peers import is_installed
from .workload import Call, Inputs

SGLANG_SETTINGS = {"CUDA_ARCH": 900, "TOPK_MODE": 1, "TOPK_V2_MAX_C8_OCC2": 30, "TOPK_V2_MAX_C16_OCC1": 7}
"""The exact mode on Hopper, with the clusters of 8 and of 16 CTAs that 132 SMs hold at once."""


def are_installed() -> bool:
    return all(map(is_installed, ("deep_gemm", "sglang", "tvm_ffi")))


def prefill(x: Inputs, visible: Tensor, length: int, topk: int) -> Call:
    """One sequence. DeepGEMM takes its keys gathered, which is not timed."""
    page_size, [ends] = x["k"].shape[1], visible
    codes, scales = x["k"].flatten(1)[x["page_table"][0].long()].split([128 * page_size, 4 * page_size], 1)
    keys = codes.reshape(-1, 128).view(torch.float8_e4m3fn), scales.flatten().view(torch.float32)
    starts, out = torch.zeros_like(ends), visible.new_empty(len(ends), topk)

    def call() -> Tensor:
        from deep_gemm import fp8_fp4_mqa_logits

        scores = fp8_fp4_mqa_logits((x["q"][0], None), keys, x["weights"][0], starts, ends, max_seqlen_k=length)
        _sglang().transform_ragged(scores, ends, None, starts, out)
        return out[None]

    return call


def decode(x: Inputs, visible: Tensor, length: int, topk: int) -> Call:
    page_size, ends = x["k"].shape[1], visible.flatten()
    out, weights = ends.new_empty(len(ends), topk), x["weights"].flatten(0, 1)

    @functools.cache
    def schedules() -> tuple[Tensor, Tensor]:
        """The first call makes them, outside the timed graph, as a server does once for all its layers."""
        from deep_gemm import get_num_sms, get_paged_mqa_logits_metadata

        of_topk = ends.new_zeros(len(ends) + 1, 2)
        _sglang().plan(ends, of_topk, -1)
        return get_paged_mqa_logits_metadata(visible, page_size, get_num_sms()), of_topk

    def call() -> Tensor:
        from deep_gemm import fp8_fp4_paged_mqa_logits

        of_scores, of_topk = schedules()
        scores = fp8_fp4_paged_mqa_logits((x["q"], None), x["k"], weights, visible, x["page_table"], of_scores, length)
        _sglang().transform_paged(scores, ends, None, out, page_size, of_topk, None)
        return out.view(*visible.shape, topk)

    return call


def _folder(package: str) -> Path:
    """Importing SGLang would start a server's worth of packages."""
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.submodule_search_locations:
        raise ModuleNotFoundError(package)
    return Path(spec.submodule_search_locations[0])


@functools.cache
def _sglang() -> Any:
    from tvm_ffi import load_module

    return load_module(str(_sglang_library()))


def _sglang_library() -> Path:
    """SGLang ships its top-k as a header, which nvcc compiles behind TVM's foreign function interface.

    That takes a minute or more, so the library is kept in the user's cache.
    """
    tvm, kernels = _folder("tvm_ffi"), _folder("sglang") / "kernels" / "jit"
    headers = [f"tvm/ffi/{name}.h" for name in ("container/tensor", "dtype", "error", "extra/c_env_api", "function")]
    includes = "".join(f"#include <{header}>\n" for header in [*headers, "deepseek_v4/topk_v2.cuh"])
    exports = "".join(
        f"TVM_FFI_DLL_EXPORT_TYPED_FUNC({name}, (TopKKernel<true>::{name}));\n"
        for name in ("plan", "transform_paged", "transform_ragged")
    )
    source = f"{includes}namespace sglang {{\n{exports}}}\n"
    flags = ["--shared", "--compiler-options=-fPIC", "-O3", "--std=c++20", "--expt-relaxed-constexpr"]
    flags += ["--generate-code=arch=compute_90a,code=sm_90a", "--ptxas-options=--split-compile=0"]
    flags += [f"-DSGL_{name}={value}" for name, value in SGLANG_SETTINGS.items()]

    included = [*kernels.glob("include/**/*.*h"), *kernels.glob("csrc/deepseek_v4/*.*h"), *tvm.glob("include/**/*.h")]
    digest = hashlib.sha256(repr([source, flags, sorted(path.read_bytes() for path in included)]).encode())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "fmha")
    library = cache / f"sglang_topk_{digest.hexdigest()[:16]}.so"
    if not library.exists():
        cache.mkdir(parents=True, exist_ok=True)
        flags += [f"-I{path}" for path in (kernels / "include", kernels / "csrc", tvm / "include")]
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            Path(folder, "topk.cu").write_text(source)
            command = ["nvcc", "topk.cu", "--output-file=topk.so", *flags, f"-L{tvm / 'lib'}", "-ltvm_ffi"]
            subprocess.run(command, check=True, capture_output=True, cwd=folder)
            Path(folder, "topk.so").replace(library)
    return library
