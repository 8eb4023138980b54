"""A bounded cache of compiled programs.

JAX's own cache keeps thousands of programs for as long as their function lives. Here each
signature gets a `jit` of its own, so that dropping an entry frees its program.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

CACHED_PROGRAMS = 64


# XLA hands small sums and products to its YNN library, whose calls cost more than they save.
_WITHOUT_YNN = {"xla_cpu_experimental_ynn_fusion_type": ""}


@functools.lru_cache(maxsize=CACHED_PROGRAMS)
def _jitted(
    function: Callable[..., Any], options: tuple[Any, ...], alone: bool, signature: Hashable
) -> Any:
    def program(*inputs: Any) -> Any:
        # The user's functions were traced under the user's settings; these apply to ours.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*inputs, **dict(options))

    program.__name__ = function.__name__
    import json
    import os

    return jax.jit(
        program,
        compiler_options=json.loads(os.environ["XO"])
        if "XO" in os.environ and alone
        else _WITHOUT_YNN
        if alone
        else None,
    )


def program_for(
    function: Callable[..., Any], *inputs: Any, alone: bool = False, **options: Hashable
) -> Any:
    """`function` compiled for inputs like these, with `options` as static keywords.

    A program that runs `alone`, never inside another, can have the compiler set for it.
    """
    leaves, structure = jax.tree.flatten(inputs)
    shapes = tuple((np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)
    signature: Any = structure, shapes
    return _jitted(function, tuple(options.items()), alone, signature)


def run_compiled(function: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    return program_for(function, *inputs, **options)(*inputs)
