"""Switches JAX's x64 setting without letting a NumPy array keep its other width.

JAX remembers its conversion of a NumPy array for as long as any trace holds the converted copy,
and hands that copy out under either setting. Data that a function closes over would then arrive
rounded to float32 in a search, and as float64 in the user's own calls afterwards.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxswarm.problem.jaxprs import numbers_in

_forgotten = weakref.WeakValueDictionary[int, Any]()
_other_references: list[int | None] = [None]


@contextlib.contextmanager
def x64_switched(on: bool) -> Iterator[None]:
    if jax.config.jax_enable_x64 == on:  # type: ignore[attr-defined]
        yield
        return
    _forget_all()
    try:
        with jax.enable_x64(on):
            yield
    finally:
        _forget_all()


def forget(array: np.ndarray) -> None:
    """If this is one of JAX's copies, tells JAX's table that it is gone."""
    if type(array) is _converted_type():
        for reference in weakref.getweakrefs(array):
            if type(reference.__callback__).__module__ == "nanobind":
                reference.__callback__(reference)
        _forgotten[id(array)] = array


@functools.cache
def _converted_type() -> type:
    return type(next(numbers_in(jax.make_jaxpr(lambda: jax.lax.neg(np.zeros(2, np.float32)))())))


def _forget_all() -> None:
    # Each copy refers to its class, so a count shows whether the search of the heap is needed.
    kind = _converted_type()
    if sys.getrefcount(kind) - len(_forgotten) != _other_references[0]:
        for each in gc.get_referrers(kind):
            forget(each)
        _other_references[0] = sys.getrefcount(kind) - len(_forgotten)
