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
_accounted_for = [-1]


@contextlib.contextmanager
def x64_switched(on: bool, before: bool = True, after: bool = True) -> Iterator[None]:
    """Forgets all conversions `before` and `after`, which can take a search of the whole heap.

    Work that runs none of the user's Python needs neither.
    """
    if jax.config.jax_enable_x64 == on:  # type: ignore[attr-defined]
        yield
        return
    if before:
        forget_all()
    unexplained = _references() - _accounted_for[0]
    try:
        with jax.enable_x64(on):
            yield
    except (TypeError, ValueError):  # A trace that failed halfway.
        after = True
        raise
    finally:
        if after:
            forget_all()
        else:
            _accounted_for[0] = _references() - unexplained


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


def forget_all() -> None:
    if _references() != _accounted_for[0]:
        for each in gc.get_referrers(_converted_type()):
            forget(each)
        _accounted_for[0] = _references()


def _references() -> int:
    """Each copy refers to its class, so this changes when there is one that is not forgotten."""
    return sys.getrefcount(_converted_type()) - len(_forgotten)
