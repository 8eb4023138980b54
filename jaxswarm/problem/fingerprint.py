"""A key that is equal for two jaxprs only if they compute the same thing.

The identity of a function says nothing of the data that it closes over, and the text of a jaxpr
leaves out the constants of nested `jit`s, so the key walks the structure and hashes those.
"""

from __future__ import annotations

import hashlib
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxswarm.problem.layout import is_key

# Derivative rules are new objects at each trace and never run: a gradient is traced separately.
_DERIVATIVE_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}


def fingerprint(jaxpr: Any) -> Hashable:
    """The key of a jaxpr whose own constants are passed in as arguments."""
    numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def atom(var: Any) -> Hashable:
        return (var.aval, _key(var.val)) if isinstance(var, core.Literal) else numbers[var]

    parts: list[Hashable] = [tuple(var.aval for var in numbers)]
    for equation in jaxpr.eqns:
        custom = equation.primitive.name in ("custom_jvp_call", "custom_vjp_call")
        settings = tuple(
            (name, _key(value))
            for name, value in equation.params.items()
            if not (custom and name in _DERIVATIVE_RULES)
        )
        parts.append((equation.primitive, settings, tuple(map(atom, equation.invars))))
        for var in equation.outvars:
            numbers[var] = len(numbers)
    return (*parts, tuple(map(atom, jaxpr.outvars)))


def has_derivative_rules(jaxpr: Any) -> bool:
    """Whether its gradient depends on more than its key."""
    return any(
        not _DERIVATIVE_RULES.isdisjoint(equation.params)
        or any(map(has_derivative_rules, core.jaxprs_in_params(equation.params)))
        for equation in jaxpr.eqns
    )


def _key(value: Any) -> Hashable:
    if isinstance(value, core.ClosedJaxpr):
        return fingerprint(value.jaxpr), _key(value.consts)
    if isinstance(value, core.Jaxpr):
        return fingerprint(value)
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, float | complex):
        return repr(value)  # Tells -0.0 from 0.0, and makes NaN equal to itself.
    if hasattr(value, "__array__"):
        return array_digest(value)
    return value if isinstance(value, Hashable) else object()


def array_digest(array: Any) -> str:
    """A hash of an array's type, shape and contents."""
    array = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
