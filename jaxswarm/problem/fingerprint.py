"""A key that is equal for two jaxprs only if they compute the same thing.

The identity of a function says nothing of the data that it closes over, and the text of a jaxpr
leaves out the constants of nested `jit`s, so the key walks the structure and hashes those.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import types
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np
from jax.extend import core

from jaxswarm.problem.jaxprs import CALLBACKS, equations
from jaxswarm.problem.layout import is_key

# Derivative rules are new objects at each trace and never run: a gradient is traced separately.
_DERIVATIVE_RULES = {"jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd", "out_trees"}
_UNRUN = {"custom_jvp_call": _DERIVATIVE_RULES, "custom_vjp_call": _DERIVATIVE_RULES}
_UNRUN |= {"reduce": {"computation"}, "remat2": {"policy"}}
# These hold Python functions that run when the program is batched or lowered.
_LATE_BOUND = {"custom_vmap_call", "call_hi_primitive"}


def fingerprint(jaxpr: Any) -> Hashable:
    """The key of a jaxpr whose own constants are passed in as arguments."""
    if any(equation.primitive.name in _LATE_BOUND for equation in equations(jaxpr)):
        text = lowered_text(jaxpr)
        if "callback" not in text:  # The text does not say which function a callback calls.
            return text_digest(text)
    return _structure(jaxpr)


def lowered_text(jaxpr: Any) -> str:
    """Its StableHLO under `vmap`, which is the same in every process."""
    inputs = [jax.ShapeDtypeStruct((2, *var.aval.shape), var.aval.dtype) for var in jaxpr.invars]
    batched = jax.vmap(lambda *arrays: jax.core.eval_jaxpr(jaxpr, [], *arrays))
    return jax.jit(batched, keep_unused=True).lower(*inputs).as_text()


def text_digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()


def array_digest(array: Any) -> str:
    """A hash of an array's type, shape and contents."""
    array = np.asarray(jax.random.key_data(array) if is_key(array) else array)
    return f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"


def has_derivative_rules(jaxpr: Any) -> bool:
    """Whether its gradient depends on more than its key."""
    return any(
        each.primitive.name in _LATE_BOUND or each.primitive.name in _UNRUN
        for each in equations(jaxpr)
    )


def _structure(jaxpr: Any) -> Hashable:
    numbers = {var: i for i, var in enumerate([*jaxpr.constvars, *jaxpr.invars])}

    def atom(var: Any) -> Hashable:
        return (var.aval, _key(var.val)) if isinstance(var, core.Literal) else numbers[var]

    parts: list[Hashable] = [tuple(var.aval for var in numbers), _key(getattr(jaxpr, "consts", ()))]
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        key = _callback_key if name in CALLBACKS else _key
        unrun = _UNRUN.get(name, ())
        settings = tuple((k, key(value)) for k, value in equation.params.items() if k not in unrun)
        operands = tuple(map(atom, equation.invars))
        parts.append((equation.primitive, settings, repr(equation.ctx), operands))
        for var in equation.outvars:
            numbers[var] = len(numbers)
    return (*parts, tuple(map(atom, jaxpr.outvars)))


def _key(value: Any) -> Hashable:
    if isinstance(value, core.Jaxpr):
        return _structure(value)
    if isinstance(value, core.ClosedJaxpr):
        return _structure(value.jaxpr), _key(value.consts)
    if isinstance(value, list | tuple):
        return tuple(map(_key, value))
    if isinstance(value, jax.core.Tracer):
        return object()
    if isinstance(value, float | complex):
        return repr(value)  # Tells -0.0 from 0.0, and makes NaN equal to itself.
    if hasattr(value, "__array__"):
        return array_digest(value)
    return value if isinstance(value, Hashable) else object()


def _callback_key(value: Any) -> Hashable:
    return _Callback(value) if callable(value) else _key(value)


@dataclasses.dataclass(frozen=True, eq=False)
class _Callback:
    """Equal to another that runs the same code on the very same objects, as of now."""

    function: Any

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Callback) and _same_call(self.function, other.function, 8)


def _same_call(one: Any, other: Any, depth: int) -> bool:
    if one is other:
        return True
    if type(one) is not type(other) or depth == 0:
        return False
    if isinstance(one, int | float | str | jax.tree_util.PyTreeDef):
        return bool(one == other) and repr(one) == repr(other)
    ours, theirs = _parts(one), _parts(other)
    if ours is None or theirs is None or len(ours) != len(theirs):
        return False
    return all(_same_call(a, b, depth - 1) for a, b in zip(ours, theirs, strict=True))


def _parts(value: Any) -> list[Any] | None:
    """What an immutable wrapper is made of. Anything else is the same only by identity."""
    if isinstance(value, types.FunctionType):
        keywords = tuple((value.__kwdefaults__ or {}).items())
        code = [value.__code__, value.__globals__, value.__defaults__, keywords]
        return [*code, *(value.__closure__ or ())]
    if isinstance(value, types.CellType):
        return None if value == types.CellType() else [value.cell_contents]
    if isinstance(value, types.MethodType):
        return [value.__func__, value.__self__]
    if isinstance(value, functools.partial):
        return [value.func, value.args, tuple(value.keywords.items())]
    if type(value).__name__ == "_FlatCallback":  # JAX's wrapper.
        return [value.callback_func, value.in_tree]
    return list(value) if type(value) is tuple else None
