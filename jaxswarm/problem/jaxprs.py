"""Reads and rewrites jaxprs, nested ones included."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax.extend import core

CALLBACKS = frozenset({"pure_callback", "io_callback", "debug_callback"})
_OWN_PRIMITIVES = {"random_wrap", "random_unwrap", "platform_index", "empty"} | {
    value.name
    for module in (core.primitives, jax.lax, jax.lax.linalg)
    for value in vars(module).values()
    if isinstance(value, core.Primitive)
}
_ASSUMED_ITERATIONS = 32  # Of a loop that ends on a condition.


def bind(equation: Any, *arrays: Any) -> list[Any]:
    """An equation's results for these operands."""
    primitive = equation.primitive
    results = primitive.bind(*arrays, **primitive.get_bind_params(equation.params))
    return list(results) if primitive.multiple_results else [results]


def inner_jaxprs(equation: Any) -> list[Any]:
    return list(core.jaxprs_in_params(equation.params))


def equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in inner_jaxprs(equation):
            yield from equations(inner)


def uses(jaxpr: Any, names: frozenset[str] | set[str]) -> bool:
    """Whether any of these primitives occurs in it."""
    return any(equation.primitive.name in names for equation in equations(jaxpr))


def is_foreign(equation: Any) -> bool:
    """Whether it is or holds a callback or another library's primitive, with rules of its own."""
    if equation.primitive.name not in _OWN_PRIMITIVES or equation.effects:
        return True
    return any(is_foreign(each) for inner in inner_jaxprs(equation) for each in inner.eqns)


def _size(atom: Any) -> int:
    return math.prod(getattr(atom.aval, "shape", ()))


def _bytes(atom: Any) -> int:
    return _size(atom) * getattr(getattr(atom.aval, "dtype", None), "itemsize", 0)


def work_of(jaxpr: Any) -> int:
    """Roughly how many numbers it computes."""
    total = 0
    for equation in jaxpr.eqns:
        name, own = equation.primitive.name, sum(map(_size, equation.outvars))
        if name == "dot_general":
            (summed, _), _ = equation.params["dimension_numbers"]
            own *= math.prod(equation.invars[0].aval.shape[axis] for axis in summed)
        repeats = _ASSUMED_ITERATIONS if name == "while" else equation.params.get("length", 1)
        total += repeats * sum(map(work_of, inner_jaxprs(equation))) or own
    return total


def peak_bytes(jaxpr: Any) -> int:
    """The most memory that its results hold at once, were nothing fused."""
    reads = [(i, atom) for i, each in enumerate(jaxpr.eqns) for atom in each.invars]
    reads += [(len(jaxpr.eqns), atom) for atom in jaxpr.outvars]
    last_read = {atom: i for i, atom in reads if isinstance(atom, core.Var)}
    held = peak = 0
    freed = [0] * (len(jaxpr.eqns) + 1)
    for i, equation in enumerate(jaxpr.eqns):
        inner = max(map(peak_bytes, inner_jaxprs(equation)), default=0)
        for var in equation.outvars:
            held += _bytes(var)
            freed[last_read.get(var, i)] += _bytes(var)
        peak = max(peak, held + inner)
        held -= freed[i]
    return peak


def numbers_in(jaxpr: Any) -> Iterator[Any]:
    """Every literal and constant of a closed jaxpr."""
    found: list[Any] = []

    def note(node: Any) -> Any:
        if isinstance(node, core.Literal):
            found.append(node.val)
        elif isinstance(node, np.ndarray | jax.Array):
            found.append(node)
        return node

    rewritten(jaxpr, note)
    return iter(found)


def rewritten(node: Any, change: Callable[[Any], Any]) -> Any:
    """A jaxpr after `change` to each equation, literal, constant and parameter, inner ones first.

    A part that is unchanged stays the same object, for the sake of JAX's caches.
    """

    def fields(*names: str) -> Any:
        old = {name: getattr(node, name) for name in names}
        new = rewritten(old, change)
        return node if new is old else node.replace(**new)

    if isinstance(node, core.Jaxpr):
        # From jax 0.12 on, every jaxpr carries its constants.
        return fields("eqns", "outvars", *["consts"] * hasattr(node, "consts"))
    if isinstance(node, core.ClosedJaxpr):
        return fields("jaxpr", "consts")
    if isinstance(node, core.JaxprEqn):
        return change(fields("invars", "params"))
    if type(node) is dict:
        old = list(node.values())
        new = rewritten(old, change)
        return node if new is old else dict(zip(node, new, strict=True))
    if type(node) in (list, tuple):
        new = type(node)(rewritten(item, change) for item in node)
        return node if all(a is b for a, b in zip(new, node, strict=True)) else new
    return change(node)
