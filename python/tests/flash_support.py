"""What the tests of the FlashAttention layers share."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support import DEVICE, floats


def angles(positions, rotary_dim):
    """`(cos, sin)`."""
    angle = 3 * floats(positions, rotary_dim // 2)
    return angle.cos().bfloat16(), angle.sin().bfloat16()


def rotated(x, tables, positions, interleaved):
    """`[tokens, heads, dim]` in f64, with each pair of channels multiplied as a complex number."""
    turns = torch.complex(*(table[list(positions), None].double() for table in tables))
    half, x = turns.shape[-1], x.double()
    first, second = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2)) if interleaved else (slice(half), slice(half, 2 * half))
    )
    pairs = torch.complex(x[..., first], x[..., second]) * turns
    x[..., first], x[..., second] = pairs.real, pairs.imag
    return x


def in_chunk(queries, keys, size):
    """`[queries, keys]`: which keys lie in each query's chunk."""
    positions = torch.arange(keys - queries, keys, device=DEVICE)[:, None]
    return torch.arange(keys, device=DEVICE) // size == positions // size


def alibi_bias(slopes, queries, keys):
    """The `bias` of `expected`, for slopes `[heads]` or `[batch, heads]`."""
    ahead = torch.arange(keys, device=DEVICE) - torch.arange(keys - queries, keys, device=DEVICE)[:, None, None]
    return -slopes.double()[..., None, :, None] * ahead.abs()


def assert_rounded(found, exact):
    torch.testing.assert_close(found.double(), exact, rtol=2**-8, atol=1e-6)


@contextlib.contextmanager
def no_copy_of(cache):
    """Fails if one of torch's operations reads the cache's memory into a new tensor, or any number on the host."""
    storage = cache.untyped_storage()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            reads = any(isinstance(x, torch.Tensor) and x.untyped_storage() is storage for x in tree_leaves(args))
            is_harmless = function.is_view or function.namespace == "fmha" or "new_" in function.name()
            assert is_harmless or not reads, function
            assert not {torch.Tag.data_dependent_output} & set(function.tags), function
            return function(*args, **(kwargs or {}))

    with Watch():
        yield
