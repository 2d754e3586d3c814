"""The way from a call to a launch: straight through a cached plan, or through a custom op while torch traces."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from . import _native
from ._devices import current_stream, device_for, selected_simulator

Tensors = dict[str, Tensor | None]
Options = dict[str, Any]
Launch = Callable[[Tensors], None]

# Two builds that are imported under different names keep their ops apart.
NAMESPACE = __name__.rpartition(".")[0].replace(".", "_")
NO_GRADIENTS = "fmha is for inference and has no backward pass: call it under torch.no_grad() or torch.inference_mode()"

TENSOR = Tensor | None
_SCHEMA_TYPES: dict[object, str] = {
    TENSOR: "Tensor?",
    bool: "bool",
    int | None: "SymInt?",
    float | None: "float?",
    str | None: "str?",
}


class Planned(NamedTuple):
    launch: Launch
    """It allocates a workspace, unless one is among the tensors."""
    workspace_bytes: int
    key: dict[str, object]
    """What it was made for: each option that is set, and each tensor's type and shape, by name."""


def default_of(kind: object) -> bool | None:
    return False if kind is bool else None


class Operation:
    """One of the library's operations, and the custom op `torch.ops.fmha.<name>`, which fills the tensors it is given.

    Args:
        name: The library's name for it.
        required: The op's first arguments, which programs pass by position, so that this list never changes. They are
            tensors unless `kinds` says otherwise, and the first is never None.
        writes: The tensors that it writes. They must be required, as the dispatcher drops trailing defaults.
        kinds: The types of arguments. Those that are not required follow the others, with defaults.
        op: The custom op's name, if that is another.
    """

    def __init__(self, name: str, required: str, writes: str, kinds: Mapping[str, object], op: str = "") -> None:
        self.name = name
        self.written = writes.split()
        kinds = {**dict.fromkeys(required.split(), TENSOR), **kinds}
        self.defaults = {argument: default_of(kind) for argument, kind in kinds.items()}
        self.tensor_names = {argument for argument, kind in kinds.items() if kind == TENSOR}

        def declaration(argument: str) -> str:
            if argument in self.written:
                kind = f"Tensor(a{self.written.index(argument)}!)?"
            else:
                kind = _SCHEMA_TYPES[kinds[argument]]
            return f"{kind} {argument}" + ("" if argument in required.split() else f"={self.defaults[argument]}")

        def run(*values: Any) -> None:
            tensors, options = self.separate(dict(zip(kinds, values, strict=False)))
            self.planned(tensors, options).launch(tensors)

        schema = f"({', '.join(map(declaration, kinds))}) -> ()"
        self.op = torch.library.custom_op(f"{NAMESPACE}::{op or name}", run, mutates_args=self.written, schema=schema)
        self.op.register_fake(lambda *_: None)

    def separate(self, arguments: Mapping[str, Any]) -> tuple[Tensors, Options]:
        """The tensors among `arguments`, and the others. Any that is None is left out."""
        tensors: Tensors = {}
        options: Options = {}
        for name, value in arguments.items():
            if value is not None:
                (tensors if name in self.tensor_names else options)[name] = value
        return tensors, options

    def prepare(self, tensors: Tensors, options: Options) -> Launch:
        """Checks a call before its results are allocated. The answer takes the same tensors, with the results added."""
        if needs_dispatcher(tensors):
            given = {**self.defaults, **_numbers(options)}
            return lambda tensors: self.op(*[tensors.get(name, value) for name, value in given.items()])
        return self.planned(tensors, options).launch

    def planned(self, tensors: Tensors, options: Options) -> Planned:
        specs = [(name, t.device, t.dtype, t.shape) for name, t in tensors.items() if t is not None]
        if not specs:
            raise TypeError(f"{self.name} was given no tensors")
        device = device_for(specs[0][1], selected_simulator.get())
        try:
            return _plan(self, tuple(options.items()), device, *specs)
        except _TensorOptionError:
            numbers = _numbers(options)
        return _plan(self, tuple(numbers.items()), device, *specs)


class _TensorOptionError(Exception):
    """A tensor can change, so no plan is kept under one. Only a call that finds no plan pays for the look."""


def needs_dispatcher(tensors: Tensors) -> bool:
    """Whether a call must go through its custom op. It also refuses what is no tensor, or has gradients."""
    # A tracer would not see a launch that goes round the dispatcher.
    traced = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() > 0 or torch._C._is_tracing()
    for name, tensor in tensors.items():
        if tensor is None:
            continue
        if type(tensor) is not Tensor:
            require_tensor(name, tensor)
            # Fake and other wrapped tensors have no memory until the dispatcher has unwrapped them.
            traced = traced or type(tensor) is not torch.nn.Parameter
        if tensor.requires_grad or forward_ad._current_level >= 0:
            refuse_gradients(name, tensor)
    return traced


def require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"`{name}` must be a torch.Tensor, not {type(value).__name__}")


def refuse_gradients(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(f"`{name}` requires gradients, but {NO_GRADIENTS}")
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise RuntimeError(f"`{name}` has a tangent, but fmha is for inference and has no forward-mode derivative")


def _numbers(options: Options) -> Options:
    """The options, with each CPU tensor replaced by its number."""
    return {name: _number(name, value) if isinstance(value, Tensor) else value for name, value in options.items()}


def _number(name: str, tensor: Tensor) -> float:
    if not tensor.is_cpu:
        raise TypeError(f"`{name}` must be a Python number: reading it from {tensor.device} would synchronise")
    if tensor.numel() != 1:
        raise TypeError(f"`{name}` must be one number, not a tensor of shape {list(tensor.shape)}")
    refuse_gradients(name, tensor)
    return tensor.item()


@functools.lru_cache(maxsize=4096)
def _plan(
    operation: Operation,
    options: tuple[tuple[str, object], ...],
    native: _native.Device,
    *specs: tuple[str, torch.device, torch.dtype, torch.Size],
) -> Planned:
    """The key holds all that is checked here, so a call that finds its plan is as valid as the one that made it."""
    if any(isinstance(value, Tensor) for _, value in options):
        raise _TensorOptionError
    first, device, *_ = specs[0]
    for name, other, *_ in specs:
        if other != device:
            raise ValueError(f"tensor `{name}` is on {other}, but `{first}` is on {device}")
    shapes = [(name, str(dtype), shape) for name, _, dtype, shape in specs]
    plan = native.plan(operation.name, shapes, {name: value for name, value in options if value is not None})
    # A simulator has a workspace of its own, and no streams.
    index, workspace_bytes = (device.index, plan.workspace_bytes) if device.type == "cuda" else (None, 0)
    # Results that are allocated later are new, so autograd has not saved them.
    overwritten = [name for name, *_ in specs if name in operation.written]

    def launch(tensors: Tensors) -> None:
        if workspace_bytes and "workspace" not in tensors:
            tensors["workspace"] = torch.empty(workspace_bytes, dtype=torch.uint8, device=device)
        plan.run(0 if index is None else current_stream(index), tensors)
        if overwritten:
            increment_version([tensor for name in overwritten if (tensor := tensors[name]) is not None])

    key = {name: value for name, value in options if value is not None and value is not False}
    key |= {name: (dtype, list(shape)) for name, dtype, shape in shapes} | {"device": native}
    return Planned(launch, plan.workspace_bytes, key)
