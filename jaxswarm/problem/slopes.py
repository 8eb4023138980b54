"""Differentiates a program, in reverse or forward mode."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxswarm.core.evaluation import Evaluation, Slopes
from jaxswarm.problem.jaxprs import peak_bytes, uses
from jaxswarm.problem.program import Program

_FIELDS = {
    "gradient": ("value",),
    "residual slopes": ("residuals",),
    "constraint slopes": ("inequalities", "equalities"),
}
# Forward mode costs an evaluation for each variable, and reverse mode stores every step of a loop.
_MOST_FORWARD = 32
_MOST_FORWARD_THROUGH_LOOPS = 8
_MOST_STORED_BYTES = 2**27


@functools.lru_cache(maxsize=64)
def differentiate(
    plain: Program, n_constants: int, wanted: frozenset[str], insist: bool
) -> tuple[Program, list[Any]]:
    """The program with its slopes. Tracing that costs more than all else in a small call.

    Unless told to `insist`, it gives up where the slopes would cost more than finite differences.
    """
    avals = [var.aval for var in plain.jaxpr.invars]
    like = [jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals]
    names = [name for slope in sorted(wanted) for name in _FIELDS[slope]]
    shapes = plain.outputs.unflatten([var.aval for var in plain.jaxpr.outvars])
    names = [name for name in names if getattr(shapes, name) is not None]
    dimension = like[n_constants].shape[0]
    n_outputs = sum(math.prod(getattr(shapes, name).shape) for name in names)

    def with_slopes(jacobian: Callable[..., Any], *leaves: Array) -> Evaluation:
        def at(x: Array) -> tuple[dict[str, Array], Evaluation]:
            inputs = *leaves[:n_constants], x, *leaves[n_constants + 1 :]
            evaluation = plain.outputs.unflatten(jax.core.eval_jaxpr(plain.jaxpr, [], *inputs))
            return {name: getattr(evaluation, name) for name in names}, evaluation

        slopes, evaluation = jacobian(at, leaves[n_constants])
        slopes = {
            name: slope.reshape(dimension, slope.size // dimension)
            for name, slope in slopes.items()
        }
        return evaluation.replace(slopes=Slopes(**slopes))

    looping = uses(plain.jaxpr, {"scan", "while"})
    modes: list[Any] = [_reverse, _forward] if insist or dimension <= _MOST_FORWARD else [_reverse]
    if dimension < n_outputs or (looping and dimension <= _MOST_FORWARD_THROUGH_LOOPS):
        modes = [_forward, _reverse]
    if "value" in names and len(names) > 1 and not looping:
        modes.insert(0, functools.partial(_value_apart, modes[0]))
    traced, failure = [], ValueError("its derivative would store too many steps of a loop")
    for mode in modes:
        try:
            traced.append(Program.trace(functools.partial(with_slopes, mode), *like))
        except (TypeError, ValueError, NotImplementedError) as error:
            failure = ValueError(str(error))
            continue
        stored = peak_bytes(traced[-1][0].jaxpr) - peak_bytes(plain.jaxpr) * 4 * _MOST_FORWARD
        if stored <= _MOST_STORED_BYTES:
            return traced[-1]
    if not (insist and traced):
        raise failure
    return traced[-1]


def _value_apart(
    mode: Callable[..., Any], function: Callable[..., Any], x: Array
) -> tuple[Any, Any]:
    """One reverse pass for the objective, which is often far dearer than its many constraints."""

    def part(is_value: bool, x: Array) -> tuple[Any, Any]:
        outputs, evaluation = function(x)
        return {
            k: v for k, v in outputs.items() if (k == "value") == is_value
        }, evaluation if is_value else None

    slopes, evaluation = _reverse(functools.partial(part, True), x)
    return slopes | mode(functools.partial(part, False), x)[0], evaluation


def _reverse(function: Callable[..., Any], x: Array) -> tuple[Any, Any]:
    outputs, pull_back, evaluation = jax.vjp(function, x, has_aux=True)
    if outputs.keys() == {"value"}:
        return {"value": pull_back({"value": jnp.ones_like(outputs["value"])})[0]}, evaluation
    slopes = jax.jacrev(lambda x: function(x)[0])(x)
    return jax.tree.map(lambda slope: slope.T, slopes), evaluation


def _forward(function: Callable[..., Any], x: Array) -> tuple[Any, Any]:
    def along(index: Array) -> tuple[Any, Any]:
        direction = (lax.iota(jnp.int32, x.size) == index).astype(x.dtype)
        return jax.jvp(function, (x,), (direction,), has_aux=True)[1:]

    indices = lax.iota(jnp.int32, x.size)
    if x.size <= _MOST_FORWARD:
        return jax.vmap(along, out_axes=(0, None))(indices)
    return lax.map(lambda i: along(i)[0], indices, batch_size=_MOST_FORWARD), function(x)[1]
