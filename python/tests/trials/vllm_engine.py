"""Runs vLLM's engine with its own attention and with fmha's: compares their greedy tokens, then their throughput.

All engines start side by side, and are timed one at a time. It fails if tokens differ other than at a near-tie.
"""

import argparse
import collections
import itertools
import json
import math
import multiprocessing
import os
import random
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

BACKENDS = {"stock": None, "fmha": "CUSTOM"}
GRAPHS = {"mode": 0, "cudagraph_mode": "FULL", "cudagraph_capture_sizes": [1, 2, 4, 8, 16, 24, 32, 48, 64]}
ATTENTION_KERNELS = re.compile(r"^sm\d+_|flash::|flash_fwd|get_mla_metadata")
GREEDY_TOKENS = 48
# Long prompts are prefilled in chunks beside decodes. The short ones together fit a graph.
GREEDY_PROMPTS = [[7000, 3, 40, 129, 5000, 300, 17, 1000, 6000, 64, 2000, 500], [21, 2, 9, 13]]

RANDOM = {"vocab_size": 32000, "max_position_embeddings": 32768, "dtype": "bfloat16"}
# The layers of Llama-3-8B, and the attention of DeepSeek-V2-Lite.
LLAMA = RANDOM | {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "num_hidden_layers": 4, "hidden_size": 4096,
    "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
}  # fmt: skip
DEEPSEEK = RANDOM | {
    "architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2", "num_hidden_layers": 8,
    "first_k_dense_replace": 8, "hidden_size": 2048, "intermediate_size": 4096, "num_attention_heads": 16,
    "num_key_value_heads": 16, "q_lora_rank": None, "kv_lora_rank": 512, "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64, "v_head_dim": 128,
}  # fmt: skip
SMALL = LLAMA | {"num_hidden_layers": 2, "hidden_size": 2048, "intermediate_size": 1024}
WINDOWS = SMALL | {
    "num_hidden_layers": 4, "layer_types": 2 * ["sliding_attention", "full_attention"], "sliding_window": 100,
}  # fmt: skip


class Case(NamedTuple):
    config: dict | None
    """Of a model with random weights. Without it, the model is `--model`."""
    cache_gib: float
    fp8: bool = False
    timed: bool = True
    old_runner: bool = False
    compiled: bool = False
    """As vLLM runs by default: compiled, with piecewise graphs too, and the engine in a process of its own."""

    @property
    def near_tie(self):
        """In nats. A bf16 logit of 16 to 32 moves in steps of 1/8, and vLLM's FP8 attention rounds q as well."""
        return 1.0 if self.fp8 else 0.25


CASES = {
    "model": Case(None, 4),
    "model-fp8": Case(None, 2, fp8=True),
    "gqa": Case(LLAMA, 3),
    "gqa-fp8": Case(LLAMA, 1.5, fp8=True),
    "mla": Case(DEEPSEEK, 2),
    "mla-fp8": Case(DEEPSEEK, 1, fp8=True),
    "windows": Case(WINDOWS, 0.5, timed=False, old_runner=True),
    "compiled": Case(SMALL, 0.5, timed=False, compiled=True),
}


def register_random_weights():
    """vLLM's dummy weights are so small that attention is uniform, and wrong attention would give the same tokens."""
    import torch
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

    @register_model_loader("random")
    class RandomWeights(DummyModelLoader):
        @torch.no_grad()
        def load_weights(self, model, model_config):
            torch.manual_seed(0)
            for name, weight in model.named_parameters():
                if weight.dim() == 2:
                    weight.normal_(0, weight.shape[1] ** -0.5)
                elif "norm" in name:
                    weight.fill_(1)


def prepare_layers(model):
    """Sets FP8 scales other than 1, and names the classes that compute attention."""
    layers = [layer for layer in model.modules() if hasattr(layer, "impl")]
    for layer in layers:
        layer._k_scale.fill_(0.5)
        layer._v_scale.fill_(0.5 if layer.attn_backend.is_mla() else 2)
    parts = [part for layer in layers for part in (layer.impl, getattr(layer, "prefill_backend", None)) if part]
    return sorted({type(part).__name__ for part in parts})


def start(case, backend, model, folder):
    os.environ |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "VLLM_USE_FLASHINFER_SAMPLER": "0"}
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(case.compiled))
    os.environ["VLLM_USE_V2_MODEL_RUNNER"] = str(int(not case.old_runner))
    # For `apply_model`, which sends a function to the engine.
    os.environ["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
    from vllm import LLM
    from vllm.v1.worker import gpu_worker

    if not case.compiled:
        # This would compile every kernel for sampling ahead, and greedy decoding needs few of them.
        gpu_worker.warmup_kernels = lambda *_: None
    options, graphs = {"model": model}, {"cudagraph_capture_sizes": [4, 16, 64]} if case.compiled else GRAPHS
    if case.config is None and backend is None:
        # vLLM captures with one query a sequence, for which FlashAttention-3 drops the causal mask at 64 channels.
        graphs = GRAPHS | {"cudagraph_mode": "FULL_DECODE_ONLY"}
    if case.config is not None:
        register_random_weights()
        Path(folder, "config.json").write_text(json.dumps(case.config))
        options = {"model": folder, "load_format": "random", "skip_tokenizer_init": True}
    return LLM(
        **options, attention_backend=backend, kv_cache_dtype="fp8" if case.fp8 else "auto",
        compilation_config=graphs,
        max_num_seqs=64, max_num_batched_tokens=8192, enable_prefix_caching=False,
        # With the cache's size given, vLLM does not measure the memory, which the other engines would disturb.
        kv_cache_memory_bytes=int(case.cache_gib * 2**30), gpu_memory_utilization=0.02,
    )  # fmt: skip


def prompts(engine, case, lengths):
    """Passages of Python's manual for a real model, and else random tokens."""
    rng = random.Random(0)
    if case.config is None:
        text = engine.get_tokenizer().encode(" ".join(" ".join(topics.values())[:150_000].split()))
    else:
        text = rng.choices(range(case.config["vocab_size"]), k=65536)
    starts = [rng.randrange(len(text) - length) for length in lengths]
    return [{"prompt_token_ids": text[at : at + length]} for at, length in zip(starts, lengths, strict=True)]


def greedy(engine, case):
    """For each prompt and step: the token, and the log-probabilities of the likeliest ones."""
    from vllm import SamplingParams

    sampling = SamplingParams(temperature=0, max_tokens=GREEDY_TOKENS, ignore_eos=True, logprobs=10, detokenize=False)
    batches = [engine.generate(prompts(engine, case, lengths), sampling, use_tqdm=False) for lengths in GREEDY_PROMPTS]
    return [
        [(token, {t: it.logprob for t, it in top.items()}) for token, top in zip(o.token_ids, o.logprobs, strict=True)]
        for o in (request.outputs[0] for batch in batches for request in batch)
    ]


def skewed_load(engine, case):
    """96 requests whose prompts and answers have log-normal lengths."""
    from vllm import SamplingParams

    rng, longest = random.Random(1), engine.model_config.max_model_len - 384
    lengths = [min(math.ceil(600 * rng.lognormvariate(0, 1.4)), longest) for _ in range(96)]
    answers = [min(math.ceil(128 * rng.lognormvariate(0, 0.6)), 384) for _ in lengths]
    sampling = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True, detokenize=False) for n in answers]
    return prompts(engine, case, lengths), sampling


def throughput(engine, load):
    began = time.perf_counter()
    done = engine.generate(*load, use_tqdm=False)
    seconds = time.perf_counter() - began
    read, written = sum(len(it.prompt_token_ids) for it in done), sum(len(it.outputs[0].token_ids) for it in done)
    return f"{read} tokens in and {written} out in {seconds:.3f} s: {written / seconds:.0f} out a second"


def kernels(engine, load):
    """A small model's steps can wait for the host, which hides the kernels from `throughput`."""
    from torch.profiler import DeviceType, ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as recorded:
        engine.generate(*load, use_tqdm=False)
    events = [it for it in recorded.profiler.kineto_results.events() if it.device_type() == DeviceType.CUDA]
    times, busy_until = collections.Counter(), 0
    for start, end, name in sorted((it.start_ns(), it.end_ns(), it.name()) for it in events):
        # Under programmatic dependent launch a kernel starts early and waits, which does not count.
        times[name] += max(end - max(start, busy_until), 0) / 1e6
        busy_until = max(busy_until, end)
    attention = sum(ms for name, ms in times.items() if ATTENTION_KERNELS.search(name))
    longest = "".join(f"\n{ms:8.1f} {name[:80]}" for name, ms in times.most_common(10))
    return f"the GPU is busy for {times.total():.0f} ms, and {attention:.0f} ms in attention{longest}"


def serve(name, backend, model, log, pipe):
    """One engine. It sends its greedy tokens, and then takes each measurement that it is asked for."""
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream.fileno())
    case = CASES[name]
    with tempfile.TemporaryDirectory() as folder:
        engine = start(case, backend, model, folder)
        classes = engine.apply_model(prepare_layers)[0]
        graphs = engine.llm_engine.vllm_config.compilation_config.cudagraph_mode.name
        load = skewed_load(engine, case)
        pipe.send((f"{' and '.join(classes)}, {graphs} graphs", greedy(engine, case)))
        while (measure := pipe.recv()) is not None:
            pipe.send(measure(engine, load))


def agrees(name, stock, ours):
    """Follows each prompt to its first different token, after which the two engines have different contexts."""
    gaps, errors = [], []
    for their_steps, our_steps in zip(stock, ours, strict=True):
        for (token, top), (our_token, our_top) in zip(their_steps, our_steps, strict=True):
            if token != our_token:
                gaps.append(top[token] - top.get(our_token, -math.inf))
                break
            errors.append(abs(top[token] - our_top[token]))
    is_right = all(gap <= CASES[name].near_tie for gap in gaps)
    print(
        f"{name}: {'agrees' if is_right else 'DIFFERS'}. {len(stock) - len(gaps)} of {len(stock)} answers are equal;"
        f" the others part at gaps of {sorted(round(gap, 3) for gap in gaps)} nats. Before that, {len(errors)} tokens'"
        f" log-probabilities differ by {statistics.fmean(errors or [math.nan]):.4f} on average,"
        f" and {max(errors, default=math.nan):.3f} at most."
        f" {len({token for steps in stock for token, _ in steps})} different tokens occur."
    )
    return is_right


def answer(pipe, deadline):
    try:
        return pipe.recv() if pipe.poll(max(deadline - time.monotonic(), 0)) else None
    except EOFError:
        return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--logs", type=Path, default=Path("target/vllm"), help="the folder for each engine's log")
    parser.add_argument("--repeats", type=int, default=3, help="of the load")
    parser.add_argument("--profile", action="store_true", help="then list the kernels that the load spends most on")
    parser.add_argument("--seconds", type=float, default=600, help="when an engine counts as hung")
    options = parser.parse_args()
    options.logs.mkdir(parents=True, exist_ok=True)

    processes, pipes, began = {}, {}, time.monotonic()
    for name in options.cases:
        for label, backend in BACKENDS.items():
            pipes[name, label], theirs = multiprocessing.Pipe()
            arguments = (name, backend, options.model, options.logs / f"{name}-{label}.log", theirs)
            processes[name, label] = multiprocessing.get_context("spawn").Process(target=serve, args=arguments)
            processes[name, label].start()
            theirs.close()
    try:
        tokens, is_right = {}, True
        for (name, label), pipe in pipes.items():
            if (found := answer(pipe, began + options.seconds)) is None:
                print(f"{name}, {label}: no result; see {options.logs}")
                processes[name, label].terminate()
                is_right = False
                continue
            setting, tokens[name, label] = found
            print(f"{name}, {label}: {setting}, within {time.monotonic() - began:.0f} s")
            if label == "fmha" and (name, "stock") in tokens:
                is_right &= agrees(name, tokens[name, "stock"], tokens[name, label])
        measures = [throughput] * options.repeats + [kernels] * options.profile
        for name, measure, label in itertools.product(options.cases, measures, BACKENDS):
            if CASES[name].timed and (name, label) in tokens:
                pipes[name, label].send(measure)
                print(f"{name}, {label}: {pipes[name, label].recv()}")
        for key in tokens:
            pipes[key].send(None)
        for process in processes.values():
            process.join(30)
    finally:
        for process in processes.values():
            process.kill()
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
