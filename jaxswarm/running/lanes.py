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

_ELEMENTWISE = frozenset({
    "abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "atanh",
    "cbrt", "ceil", "clamp", "complex", "conj", "convert_element_type", "copy", "cos", "cosh",
    "div", "eq", "erf", "erf_inv", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt", "imag",
    "integer_pow", "is_finite", "le", "lgamma", "log", "log1p", "logistic", "lt", "max", "min",
    "mul", "ne", "neg", "not", "or", "pow", "real", "rem", "round", "rsqrt", "select_n",
    "shift_left", "shift_right_arithmetic", "shift_right_logical", "sign", "sin", "sinh", "sqrt",
    "square", "stop_gradient", "sub", "tan", "tanh", "xor",
})  # fmt: skip
# A further last axis leaves the parameters of these valid.
_AXIS_BLIND = frozenset({
    "argmax", "argmin", "concatenate", "cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum",
    "rev", "sort", "split", "squeeze", "stack", "unstack",
})  # fmt: skip
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}
_CONTROL = ("cond", "while", "scan")
_FOLDS = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_min": lax.min,
    "reduce_max": lax.max,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
_CHEAP_BRANCH = 64  # Numbers computed in a lane, below which skipping a branch saves nothing.
_MOST_UNROLLED, _PARTS = 16, 8  # A longer sum is first folded into an eighth of its length.
_REUSES = 4  # From this many uses on, a value is worth storing.


class Value(NamedTuple):
    array: Any
    mapped: bool


class Lanes(NamedTuple):
    """Evaluates jaxprs on `count` lanes.

    Attributes:
        active: Which lanes count, or None for all. The results of the others are unspecified.
        on_cpu: Whether to skip branches and unroll sums. An accelerator would wait for the host
            at each branch.
    """

    count: int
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
        return lax.broadcast_in_dim(value.array, (*shape, self.count), tuple(range(len(shape))))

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
        arrays = rule and rule(self, equation, inputs)
        return [Value(a, True) for a in (_safely(equation, inputs) if arrays is None else arrays)]


def pick(chosen: Any, new: Any, old: Any) -> Any:
    """`new` in the chosen lanes, and `old` in the others."""
    if new is old:
        return old
    if new.size >= _REUSES * chosen.size and new.dtype.kind == "f":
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


def _elementwise(lanes: Lanes, equation: Any, inputs: list[Value]) -> list[Any]:
    shape = (*equation.outvars[0].aval.shape, lanes.count)
    takes_scalars = equation.primitive.name not in ("select_n", "clamp")

    def full(value: Value) -> Any:
        own = np.shape(value.array)
        if own == shape or (not own and takes_scalars):
            return value.array
        axes = (*range(len(own) - value.mapped), *[len(shape) - 1] * value.mapped)
        return _repeated(lanes, value, shape, axes)

    return bind(equation, *map(full, inputs))


def _repeated(lanes: Lanes, value: Value, shape: tuple[int, ...], axes: tuple[int, ...]) -> Any:
    """A broadcast. Without the barrier XLA would compute the value again for each repeat."""
    array = value.array
    if lanes.on_cpu and value.mapped and np.prod(shape) >= _REUSES * array.size:
        array = lax.optimization_barrier(array)
    return lax.broadcast_in_dim(array, shape, axes)


def _axis_blind(lanes: Lanes, equation: Any, inputs: list[Value]) -> list[Any]:
    return bind(equation, *map(lanes.spread, inputs))


def _fold(lanes: Lanes, equation: Any, inputs: list[Value]) -> list[Any]:
    """Short reductions as chains of slices, which XLA vectorises along the lanes."""
    array, axes = inputs[0].array, sorted(equation.params["axes"], reverse=True)
    if not lanes.on_cpu or array.size == 0:
        return bind(equation, array)
    combine = _FOLDS[equation.primitive.name]
    for axis in axes:
        array = _folded(array, axis, combine)
    return [array]


@functools.partial(jax.jit, static_argnums=(1, 2))
def _folded(array: Any, axis: int, combine: Any) -> Any:
    length, terms = array.shape[axis], []
    size = length // _PARTS if length > _MOST_UNROLLED else 0
    if size:
        parts = [
            lax.slice_in_dim(array, i * size, (i + 1) * size, axis=axis) for i in range(_PARTS)
        ]
        terms.append(
            _folded(lax.optimization_barrier(functools.reduce(combine, parts)), axis, combine)
        )
    terms += [
        lax.index_in_dim(array, i, axis, keepdims=False) for i in range(size * _PARTS, length)
    ]
    return functools.reduce(combine, terms)


def _broadcast(lanes: Lanes, equation: Any, inputs: list[Value]) -> list[Any]:
    shape, axes = equation.params["shape"], equation.params["broadcast_dimensions"]
    return [_repeated(lanes, inputs[0], (*shape, lanes.count), (*axes, len(shape)))]


def _reshape(lanes: Lanes, equation: Any, inputs: list[Value]) -> list[Any] | None:
    if equation.params["dimensions"] is not None:
        return None
    array, shape = inputs[0].array, (*equation.params["new_sizes"], lanes.count)
    if lanes.on_cpu and [n for n in shape if n > 1] != [n for n in array.shape if n > 1]:
        # Fused with its neighbours, it would divide to find the index of every element.
        return [lax.optimization_barrier(lax.reshape(lax.optimization_barrier(array), shape))]
    return [lax.reshape(array, shape)]


def _transpose(lanes: Lanes, equation: Any, inputs: list[Value]) -> list[Any]:
    order = equation.params["permutation"]
    return [lax.transpose(inputs[0].array, (*order, len(order)))]


def _slice(lanes: Lanes, equation: Any, inputs: list[Value]) -> list[Any]:
    start, stop, strides = map(equation.params.get, ("start_indices", "limit_indices", "strides"))
    strides = strides and (*strides, 1)
    return [lax.slice(inputs[0].array, (*start, 0), (*stop, lanes.count), strides)]


def _tile(lanes: Lanes, equation: Any, inputs: list[Value]) -> list[Any]:
    return [jnp.tile(inputs[0].array, (*equation.params["reps"], 1))]


def _pad(lanes: Lanes, equation: Any, inputs: list[Value]) -> list[Any] | None:
    (array, _), (filler, own_filler) = inputs
    widths = (*equation.params["padding_config"], (0, 0, 0))
    return None if own_filler else [lax.pad(array, filler, widths)]


def _dot(lanes: Lanes, equation: Any, inputs: list[Value]) -> list[Any] | None:
    """A product of two small matrices of each lane, multiplied out along the lanes."""
    (summed, batched), (out,) = equation.params["dimension_numbers"], equation.outvars
    shapes = [atom.aval.shape for atom in equation.invars]
    alike = all(atom.aval.dtype == out.aval.dtype for atom in equation.invars)
    if not (lanes.on_cpu and alike and len(summed[0]) == 1 and out.aval.dtype.kind == "f"):
        return None
    length = shapes[0][summed[0][0]]
    if length == 0 or (not all(v.mapped for v in inputs) and length > _MOST_UNROLLED):
        return None
    full, placed, terms = (length, *out.aval.shape, lanes.count), 1 + len(batched[0]), []
    for value, shape, (inner,), batch in zip(inputs, shapes, summed, batched, strict=True):
        free = [axis for axis in range(len(shape)) if axis != inner and axis not in batch]
        order = (inner, *batch, *free, *[len(shape)] * value.mapped)
        axes = (*range(1 + len(batch)), *range(placed, placed + len(free)))
        placed += len(free)
        array = lax.optimization_barrier(lax.transpose(value.array, order))
        terms.append(lax.broadcast_in_dim(array, full, (*axes, *[len(full) - 1] * value.mapped)))
    return [_folded(lax.mul(*terms), 0, lax.add)]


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
            shapes = [((*var.aval.shape, lanes.count), var.aval.dtype) for var in equation.outvars]
            blank = [jnp.zeros(*shape) for shape in shapes]
            results = lax.cond(taking.active.any(), lambda: taken(None), lambda blank=blank: blank)
        else:
            results = lax.cond(taking.active.any(), taken, lambda old: old, results)
    return results


def _while(lanes: Lanes, equation: Any, inputs: list[Value]) -> list[Any]:
    params = equation.params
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
    **dict.fromkeys(_ELEMENTWISE, _elementwise),
    **dict.fromkeys(_AXIS_BLIND, _axis_blind),
    **dict.fromkeys(_FOLDS, _fold),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "tile": _tile,
    "pad": _pad,
    "dot_general": _dot,
    "cond": _cond,
    "while": _while,
    "scan": _scan,
}
