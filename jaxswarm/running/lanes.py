"""A `vmap` that keeps the mapped axis last at every operation, in a CPU's vector lanes.

`jax.vmap` moves the axis to the front as it goes, which leaves each small array of a search to be
vectorised on its own. Here a value is an array and whether it has the lanes as a last axis. An
operation without a rule of its own takes `jax.vmap`'s, and failing that runs lane by lane.

Loops and branches know which lanes are active, so that an idle lane costs no iteration, and a
branch that no active lane takes is skipped.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from jaxswarm.problem.jaxprs import bind, is_foreign, work_of
from jaxswarm.running.lane_rules import ARRAY_RULES, REUSES

_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_CONTROL = ("cond", "while", "scan")
_CHEAP_BRANCH = 64  # Numbers computed in a lane, below which skipping a branch saves nothing.


class Value(NamedTuple):
    array: Any
    mapped: bool


class Lanes(NamedTuple):
    """Evaluates jaxprs on `width` lanes.

    Attributes:
        active: Which lanes count, or None for all. The results of the others are unspecified.
        on_cpu: Whether to skip branches and unroll sums. An accelerator would wait for the host
            at each branch.
    """

    width: int
    active: Any = None
    on_cpu: bool = True

    def map(self, function: Callable[..., Any], *inputs: Any) -> Any:
        """`function` of pytrees whose leaves have the lanes last, as its results then do."""
        one = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape[:-1], a.dtype), inputs)
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*one)
        outputs = self.call(closed, [Value(leaf, True) for leaf in jax.tree.leaves(inputs)])
        return jax.tree.unflatten(jax.tree.structure(shapes), map(self.spread, outputs))

    def call(self, closed: Any, inputs: Sequence[Value]) -> list[Value]:
        jaxpr = closed.jaxpr
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known |= {v: Value(c, False) for v, c in zip(jaxpr.constvars, closed.consts, strict=False)}

        def read(atom: Any) -> Value:
            return Value(atom.val, False) if isinstance(atom, core.Literal) else known[atom]

        for equation in jaxpr.eqns:
            with equation.ctx.manager:
                outputs = self._apply(equation, [read(atom) for atom in equation.invars])
            known.update(zip(equation.outvars, outputs, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    def spread(self, value: Value) -> Any:
        """The array, with the lanes if it lacked them."""
        if value.mapped:
            return value.array
        shape = np.shape(value.array)
        return lax.broadcast_in_dim(value.array, (*shape, self.width), tuple(range(len(shape))))

    def among(self, chosen: Any) -> Lanes:
        return self._replace(active=chosen if self.active is None else self.active & chosen)

    def _apply(self, equation: Any, inputs: list[Value]) -> list[Value]:
        name, params = equation.primitive.name, equation.params
        if not any(value.mapped for value in inputs):
            return [Value(array, False) for array in bind(equation, *(v.array for v in inputs))]
        if name == "jit" and is_foreign(equation):
            return [Value(array, True) for array in _safely(equation, inputs)]
        if name in _CALLS:
            return self.call(params[_CALLS[name]], inputs)
        if name == "optimization_barrier":
            arrays = bind(equation, *(value.array for value in inputs))
            return [Value(a, value.mapped) for a, value in zip(arrays, inputs, strict=True)]
        rule = _RULES.get(name)
        atoms = [*equation.invars, *equation.outvars]
        if name not in _CONTROL and not all(map(_is_plain, atoms)):
            rule = None
        ruled = rule(self, equation, inputs) if rule else None
        return [Value(a, True) for a in (_safely(equation, inputs) if ruled is None else ruled)]


def pick(chosen: Any, new: Any, old: Any) -> Any:
    """`new` in the chosen lanes, and `old` in the others."""
    if new is old:
        return old
    if new.size >= REUSES * chosen.size and new.dtype.kind == "f":
        # On a CPU this is faster than a select, which becomes a masked store.
        words = np.dtype(f"i{new.dtype.itemsize}")
        mask = lax.optimization_barrier(-chosen.astype(words))
        a, b = (lax.bitcast_convert_type(each, words) for each in (new, old))
        mask = lax.broadcast_in_dim(mask, new.shape, (new.ndim - 1,))
        return lax.bitcast_convert_type(b ^ ((a ^ b) & mask), new.dtype)
    return lax.select(lax.broadcast_in_dim(chosen, new.shape, (new.ndim - 1,)), new, old)


def _is_plain(atom: Any) -> bool:
    return isinstance(getattr(atom.aval, "dtype", None), np.dtype)


def _safely(equation: Any, inputs: list[Value]) -> list[Any]:
    arrays = [value.array for value in inputs]
    try:
        axes = [-1 if value.mapped else None for value in inputs]
        return jax.vmap(functools.partial(bind, equation), axes, -1)(*arrays)
    except NotImplementedError:

        def one(mapped: dict[int, Any]) -> list[Any]:
            return bind(equation, *(mapped.get(i, array) for i, array in enumerate(arrays)))

        rows = {
            i: jnp.moveaxis(value.array, -1, 0) for i, value in enumerate(inputs) if value.mapped
        }
        return [jnp.moveaxis(array, 0, -1) for array in lax.map(one, rows)]


def _cond(lanes: Lanes, equation: Any, inputs: list[Value]) -> list[Any] | None:
    (index, own_index), *operands = inputs
    branches = equation.params["branches"]
    if equation.params.get("branches_platforms") is not None:
        return None

    def outputs(lanes: Lanes, branch: Any) -> list[Any]:
        return [lanes.spread(value) for value in lanes.call(branch, operands)]

    if not own_index:
        return lax.switch(index, [functools.partial(outputs, lanes, each) for each in branches])
    results: Any = None
    for work, number in sorted((work_of(each), i) for i, each in enumerate(branches)):
        taking = lanes.among(jnp.clip(index, 0, len(branches) - 1) == number)

        def taken(old: Any, taking: Lanes = taking, branch: Any = branches[number]) -> list[Any]:
            new = outputs(taking, branch)
            return (
                new if old is None else list(map(functools.partial(pick, taking.active), new, old))
            )

        if work <= _CHEAP_BRANCH or not lanes.on_cpu:
            results = taken(results)
        elif results is None:
            shapes = [((*var.aval.shape, lanes.width), var.aval.dtype) for var in equation.outvars]
            blank = [jnp.zeros(*shape) for shape in shapes]
            results = lax.cond(taking.active.any(), lambda: taken(None), lambda blank=blank: blank)
        else:
            results = lax.cond(taking.active.any(), taken, lambda old: old, results)
    return results


def _while(lanes: Lanes, equation: Any, inputs: list[Value]) -> list[Any] | None:
    params = equation.params
    if params["cond_jaxpr"].out_avals[0].shape:  # `jax.vmap` has given it a test for each element.
        return None
    ends = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    of_test, of_body, state = inputs[: ends[0]], inputs[ends[0] : ends[1]], inputs[ends[1] :]

    def going(lanes: Lanes, arrays: list[Any]) -> tuple[Any, list[Any]]:
        (test,) = lanes.call(params["cond_jaxpr"], [*of_test, *(Value(a, True) for a in arrays)])
        return lanes.among(lanes.spread(test)).active, arrays

    def step(carry: tuple[Any, list[Any]]) -> tuple[Any, list[Any]]:
        active, old = carry
        inner = lanes._replace(active=active)
        new = inner.call(params["body_jaxpr"], [*of_body, *(Value(a, True) for a in old)])
        return going(
            inner, [pick(active, inner.spread(n), o) for n, o in zip(new, old, strict=True)]
        )

    first = going(lanes, list(map(lanes.spread, state)))
    return lax.while_loop(lambda carry: carry[0].any(), step, first)[1]


def _scan(lanes: Lanes, equation: Any, inputs: list[Value]) -> list[Any] | None:
    params = equation.params
    if "ft_in" in params:  # From jax 0.11 on.
        fixed, carried, _ = map(len, params["ft_in"].unpack())
    else:
        fixed, carried = params["num_consts"], params["num_carry"]
    consts, state, rows = inputs[:fixed], inputs[fixed : fixed + carried], inputs[fixed + carried :]

    def step(arrays: list[Any], row: list[Any]) -> tuple[list[Any], list[Any]]:
        given = [Value(a, value.mapped) for a, value in zip(row, rows, strict=True)]
        results = lanes.call(params["jaxpr"], [*consts, *(Value(a, True) for a in arrays), *given])
        results = list(map(lanes.spread, results))
        return results[:carried], results[carried:]

    settings = {name: params[name] for name in ("length", "reverse", "unroll")}
    last, stacked = lax.scan(
        step, list(map(lanes.spread, state)), [v.array for v in rows], **settings
    )
    return [*last, *stacked]


_RULES: dict[str, Callable[[Lanes, Any, list[Value]], list[Any] | None]] = {
    **ARRAY_RULES,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
}
