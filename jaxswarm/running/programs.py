"""A bounded cache of compiled programs.

JAX's own cache keeps thousands of programs for as long as their function lives. Here each
signature gets a `jit` of its own, so that dropping an entry frees its program.
"""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxswarm.problem.precision import default_device

CACHED_PROGRAMS = 64
# Linux allows a process 65,530 mappings by default, and XLA crashes past that. The default policy's
# program may take thousands, so the cache is emptied at this many.
MOST_MAPPINGS = 55_000
_MAPPINGS = Path("/proc/self/maps")


# XLA hands sums to its YNN library, whose calls cost more than they save at a search's sizes.
_CPU_SETTINGS = {
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
    "xla_cpu_prefer_vector_width": 512,
}


_compiled = weakref.WeakKeyDictionary[Any, dict[Hashable, Any]]()


@functools.lru_cache(maxsize=CACHED_PROGRAMS)
def _jitted(
    function: Callable[..., Any],
    options: tuple[Any, ...],
    tuned: bool,
    donated: Any,
    signature: Hashable,
) -> Any:
    if sys.platform == "linux" and _MAPPINGS.read_bytes().count(b"\n") > MOST_MAPPINGS:
        _jitted.cache_clear()
        gc.collect()

    def program(*inputs: Any) -> Any:
        # The user's functions were traced under the user's settings; these apply to ours.
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            return function(*inputs, **dict(options))

    program.__name__ = function.__name__
    return jax.jit(
        program, donate_argnums=donated, compiler_options=_CPU_SETTINGS if tuned else None
    )


def program_for(
    function: Callable[..., Any],
    *inputs: Any,
    alone: bool = False,
    donated: int | None = None,
    **options: Hashable,
) -> Any:
    """`function` compiled for inputs like these, with `options` as static keywords.

    A program that runs `alone`, never inside another, can have the compiler set for it.
    It may overwrite the input at the position `donated`.
    """
    leaves, structure = jax.tree.flatten(inputs)
    shapes = tuple((np.shape(leaf), getattr(leaf, "dtype", type(leaf))) for leaf in leaves)
    signature: Any = structure, shapes
    tuned = alone and default_device().platform == "cpu"
    return _jitted(function, tuple(options.items()), tuned, donated, signature)


def compiled_for(program: Any, place: Hashable, *inputs: Any) -> Any:
    """A program from `program_for`, compiled now, under the settings of this thread.

    Other threads, which lack those settings, can then call it. `place` names the inputs' device.
    """
    kept = _compiled.setdefault(program, {})
    if place not in kept:
        kept[place] = program.lower(*inputs).compile()
    return kept[place]


def run_compiled(function: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
    return program_for(function, *inputs, **options)(*inputs)
