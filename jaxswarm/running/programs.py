"""A bounded cache of compiled programs.

JAX's own cache keeps thousands of programs for as long as their function lives. Here each
signature gets a `jit` of its own, so that dropping an entry frees its program.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import numpy as np

CACHED_PROGRAMS = 64


@functools.lru_cache(maxsize=CACHED_PROGRAMS)
def _jitted(function: Callable[..., Any], options: tuple[Any, ...], signature: Hashable) -> Any:
    def program(*inputs: Any) -> Any:
        # The user's functions were traced under the user's settings; these apply to ours.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*inputs, **dict(options))

    program.__name__ = function.__name__
    return jax.jit(program)


def program_for(function: Callable[..., Any], *inputs: Any, **options: Hashable) -> Any:
    """`function` compiled for inputs like these, with `options` as static keywords."""
    leaves, structure = jax.tree.flatten(inputs)
    shapes = tuple((np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)
    signature: Any = structure, shapes
    return _jitted(function, tuple(options.items()), signature)


def run_compiled(function: Callable[..., Any], *inputs: Any, **options: Hashable) -> Any:
    return program_for(function, *inputs, **options)(*inputs)


def working_dtype() -> np.dtype:
    """float64 or float32, as JAX's x64 setting has it."""
    return jax.dtypes.canonicalize_dtype(np.float64)


def is_staging() -> bool:
    """Whether an enclosing `jit`, `scan` or the like is recording what runs."""
    return isinstance(jax.lax.stop_gradient(np.zeros((), np.float32)), jax.core.Tracer)


def host_device() -> Any:
    return jax.local_devices(backend="cpu")[0]


@contextlib.contextmanager
def float64_on_cpu() -> Iterator[None]:
    """Holds for this thread alone. Never call the user's functions inside it."""
    with jax.enable_x64(True), jax.default_device(host_device()):
        yield
