"""How each array operation runs with the lanes as a further last axis.

A rule returns None for a case that it leaves to `jax.vmap`.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxswarm.problem.jaxprs import bind

if TYPE_CHECKING:
    from jaxswarm.running.lanes import Lanes, Value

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
_FOLDS = {
    "reduce_sum": lax.add,
    "reduce_prod": lax.mul,
    "reduce_min": lax.min,
    "reduce_max": lax.max,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}
_MOST_UNROLLED, _PARTS = 16, 8  # A longer sum is first folded into an eighth of its length.
# An older XLA fuses through barriers, which makes a folded sum of cosines eight times as slow.
_FOLDS_SUMS = jax.__version_info__ >= (0, 12)
REUSES = 4  # From this many uses on, a value is worth storing.


def _elementwise(lanes: Lanes, equation: Any, inputs: list[Value]) -> list[Any]:
    shape = (*equation.outvars[0].aval.shape, lanes.width)
    takes_scalars = equation.primitive.name not in ("select_n", "clamp", "add_any")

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
    if lanes.on_cpu and value.mapped and np.prod(shape) >= REUSES * array.size:
        array = lax.optimization_barrier(array)
    return lax.broadcast_in_dim(array, shape, axes)


def _axis_blind(lanes: Lanes, equation: Any, inputs: list[Value]) -> list[Any]:
    return bind(equation, *map(lanes.spread, inputs))


def _fold(lanes: Lanes, equation: Any, inputs: list[Value]) -> list[Any]:
    """Short reductions as chains of slices, which XLA vectorises along the lanes."""
    array, axes = inputs[0].array, sorted(equation.params["axes"], reverse=True)
    left_to_xla = equation.primitive.name == "reduce_sum" and not _FOLDS_SUMS
    if not lanes.on_cpu or array.size == 0 or left_to_xla:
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
    return [_repeated(lanes, inputs[0], (*shape, lanes.width), (*axes, len(shape)))]


def _reshape(lanes: Lanes, equation: Any, inputs: list[Value]) -> list[Any] | None:
    if equation.params["dimensions"] is not None:
        return None
    array, shape = inputs[0].array, (*equation.params["new_sizes"], lanes.width)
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
    return [lax.slice(inputs[0].array, (*start, 0), (*stop, lanes.width), strides)]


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
    full, placed, terms = (length, *out.aval.shape, lanes.width), 1 + len(batched[0]), []
    for value, shape, (inner,), batch in zip(inputs, shapes, summed, batched, strict=True):
        free = [axis for axis in range(len(shape)) if axis != inner and axis not in batch]
        order = (inner, *batch, *free, *[len(shape)] * value.mapped)
        axes = (*range(1 + len(batch)), *range(placed, placed + len(free)))
        placed += len(free)
        array = lax.optimization_barrier(lax.transpose(value.array, order))
        terms.append(lax.broadcast_in_dim(array, full, (*axes, *[len(full) - 1] * value.mapped)))
    return [_folded(lax.mul(*terms), 0, lax.add)]


ARRAY_RULES: dict[str, Any] = {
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
}
