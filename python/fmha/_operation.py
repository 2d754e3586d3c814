"""The way from a call to a launch: straight through a cached plan, or through a custom op while torch traces."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _native
from ._devices import device_for, selected_simulator
from ._options import Options

Tensors = dict[str, Tensor | None]
Launch = Callable[[Tensors], None]

# Two builds that are imported under different names keep their ops apart.
NAMESPACE = __name__.rpartition(".")[0].replace(".", "_")
NO_GRADIENTS = "fmha is for inference and has no backward pass: call it under torch.no_grad() or torch.inference_mode()"

_SCHEMA_TYPES: dict[object, str] = {bool: "bool", int | None: "SymInt?", float | None: "float?", str | None: "str?"}


class Operation:
    """One of the library's operations, and the custom op `torch.ops.fmha.<name>`, which fills the tensors it is given.

    `reads` and `writes` name the tensors, as the library does. The first is never absent.
    """

    def __init__(self, name: str, reads: str, writes: str, options: type[Options]) -> None:
        self.name = name
        self.tensor_names = (*reads.split(), *writes.split())
        arguments = [
            *(f"Tensor? {tensor}" for tensor in reads.split()),
            *(f"Tensor(a{index}!)? {tensor}" for index, tensor in enumerate(writes.split())),
            *(f"{_SCHEMA_TYPES[kind]} {option}" for option, kind in options.__annotations__.items()),
        ]

        def run(*values: Any) -> None:
            tensors = dict(zip(self.tensor_names, values, strict=False))
            self._planned(tensors, options(*values[len(tensors) :]))(tensors)

        schema = f"({', '.join(arguments)}) -> ()"
        self.op = torch.library.custom_op(f"{NAMESPACE}::{name}", run, mutates_args=writes.split(), schema=schema)
        self.op.register_fake(lambda *_: None)

    def prepare(self, tensors: Tensors, options: Options) -> Launch:
        """Checks a call before its results are allocated. The answer takes the same tensors, with the results added."""
        # A tracer would not see a launch that goes round the dispatcher.
        traced = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()
        for name, tensor in tensors.items():
            if tensor is None:
                continue
            if type(tensor) is not Tensor:
                require_tensor(name, tensor)
                # Fake and other wrapped tensors have no memory until the dispatcher has unwrapped them.
                traced = traced or type(tensor) is not torch.nn.Parameter
            if tensor.requires_grad and torch.is_grad_enabled():
                raise RuntimeError(f"`{name}` requires gradients, but {NO_GRADIENTS}")
        if traced:
            return lambda tensors: self.op(*[tensors.get(name) for name in self.tensor_names], *options)
        return self._planned(tensors, options)

    def _planned(self, tensors: Tensors, options: Options) -> Launch:
        specs = [(name, t.device, t.dtype, t.shape) for name, t in tensors.items() if t is not None]
        return _plan(self.name, options, selected_simulator.get(), *specs)


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"`{name}` must be a torch.Tensor, not {type(value).__name__}")


@functools.lru_cache(maxsize=4096)
def _plan(
    operation: str, options: Options, simulator: str | None, *specs: tuple[str, torch.device, torch.dtype, torch.Size]
) -> Launch:
    """The key holds all that is checked here, so a call that finds its plan is as valid as the one that made it."""
    if not specs:
        raise TypeError(f"{operation} was given no tensors")
    for name, value in zip(options._fields, options, strict=True):
        if isinstance(value, Tensor):
            raise TypeError(f"`{name}` must be a Python number: reading it from a tensor would synchronise")
    first, device, *_ = specs[0]
    for name, other, *_ in specs:
        if other != device:
            raise ValueError(f"tensor `{name}` is on {other}, but `{first}` is on {device}")
    shapes = [(name, str(dtype), shape) for name, _, dtype, shape in specs]
    plan = device_for(device, simulator).plan(operation, shapes, options)
    return _on_gpu(plan, device) if device.type == "cuda" else functools.partial(plan.run, 0)


def _on_gpu(plan: _native.Plan, device: torch.device) -> Launch:
    workspace_bytes, index = plan.workspace_bytes, device.index
    # `torch.cuda.current_stream` builds an object, which takes as long as the launch.
    current_stream = torch._C._cuda_getCurrentRawStream

    def launch(tensors: Tensors) -> None:
        if workspace_bytes:
            tensors["workspace"] = torch.empty(workspace_bytes, dtype=torch.uint8, device=device)
        plan.run(current_stream(index), tensors)

    return launch
