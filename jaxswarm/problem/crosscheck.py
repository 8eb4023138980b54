"""Compares a compiled objective with a direct call, wherever JAX has rules of its own.

JAX clamps an index that is out of range, has integers of a fixed size, and knows nothing of
pandas' labels and missing values. Each can change an answer without an error.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxswarm.core.evaluation import Evaluation
from jaxswarm.problem.arguments import Arguments
from jaxswarm.problem.conversions import forget_all
from jaxswarm.problem.functions import Functions, key_from
from jaxswarm.problem.jaxprs import equations, uses
from jaxswarm.problem.precision import FLOAT64_REMEDY
from jaxswarm.problem.python import PythonObjective
from jaxswarm.problem.traced import TracedObjective

POINTS = 3
_INDEXING = {"gather", "dynamic_slice"}
_PRODUCTS = {"mul", "integer_pow", "square", "reduce_prod", "cumprod", "dot_general", "shift_left"}
_SUMS = {"reduce_sum", "cumsum"}
_AGREEMENT = {4: 1e-3, 8: 1e-5}  # By the bytes of a float, relative to the largest value.


def crosscheck(
    functions: Functions,
    arguments: Arguments,
    objective: TracedObjective,
    points_of: Callable[[int], np.ndarray],
    evaluate: Callable[[np.ndarray, int], Evaluation],
) -> None:
    """Raises ValueError if they differ at a row's points, where `evaluate` runs its program."""
    if functions.takes_key:
        keyed = functools.partial(functions.fun, key=key_from(np.zeros(2, np.uint32)))
        functions = dataclasses.replace(functions, fun=keyed)
    jaxpr, cause, points = objective.plain.jaxpr, None, points_of(0)
    if uses(jaxpr, _INDEXING):
        _check_indices(functions, arguments.of_row(0), points[:, 0])
    if any(map(_has_own_arithmetic, arguments.leaves)):
        cause = (
            "JAX knows nothing of labels, units or missing values, and its std and var divide by "
            "n. Align the data, drop what is missing, and pass plain arrays"
        )
    elif _integers_may_overflow(arguments, jaxpr) and not objective.plain.is_foreign:
        cause = "JAX's integers overflow, and have no negative powers. Pass them as floats"
        cause += f", or {FLOAT64_REMEDY}" * (points.dtype == np.float32)
    for row in _telling_rows(arguments) if cause else ():
        points = points_of(row)
        direct = _direct(functions, arguments.of_row(row), points.T.astype(float))
        pairs = zip(
            jax.tree.leaves(evaluate(points, row).replace(extra=None)),
            jax.tree.leaves(direct),
            strict=False,
        )
        for compiled, expected in pairs:
            wrong = _differs(np.asarray(compiled), expected)
            if wrong.sum(-1).max(initial=0) > POINTS / 2:
                raise ValueError(
                    f"compiled with these args, fun or a constraint gives {compiled[wrong][0]} "
                    f"where a direct call gives {expected[wrong][0]}. {cause}; or pass jit=False"
                )


def _has_own_arithmetic(leaf: Any) -> bool:
    plain = type(leaf) in (np.ndarray, np.memmap) or isinstance(leaf, jax.Array | np.generic | type)
    return hasattr(leaf, "__array__") and not plain


def _integers_may_overflow(arguments: Arguments, jaxpr: Any) -> bool:
    arrays = (arguments.data | arguments.rows).items()
    own = [a for i, a in arrays if not isinstance(arguments.leaves[i], jax.Array)]
    return any(array.dtype.kind in "iu" for array in own) and any(
        equation.primitive.name in _PRODUCTS | _SUMS and equation.outvars[0].aval.dtype.kind in "iu"
        for equation in equations(jaxpr)
    )


def _telling_rows(arguments: Arguments) -> set[int]:
    """The first, and those with the extreme integers."""
    integers = [rows for rows in arguments.rows.values() if rows.dtype.kind in "iu" and rows.size]
    extremes = [(rows.argmax(), rows.argmin(), rows[0].size) for rows in integers]
    return {0} | {int(index // size) for *indices, size in extremes for index in indices}


def _differs(compiled: np.ndarray, direct: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        finite = np.isfinite(direct.astype(compiled.dtype))
        size = np.where(finite, abs(direct), 0).max(-1, keepdims=True)
        return finite & ~(abs(compiled - direct) <= _AGREEMENT[compiled.itemsize] * size)


@contextlib.contextmanager
def _directly() -> Any:
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        yield
    forget_all()


def _direct(functions: Functions, args: Any, points: np.ndarray) -> Evaluation | None:
    """None if the functions work only when traced, as `jnp.exp` of a Series does."""

    def on_jax_arrays(x: Any, *args: Any) -> Any:
        return functions.fun(jax.tree.map(jnp.asarray, x), *args)

    for each in (functions, dataclasses.replace(functions, fun=on_jax_arrays)):
        with _directly(), contextlib.suppress(Exception):
            return PythonObjective(each).evaluate(points, args, {})
    return None


def _check_indices(functions: Functions, args: Any, point: np.ndarray) -> None:
    called = [(functions.fun, args), (functions.features, args)]
    called += [(c.function, args if c.takes_args else ()) for c in functions.constraints]

    def call_all() -> None:
        for function, given in called:
            try:
                function and function(functions.point(point.copy()), *given)
            except Exception as error:
                if isinstance(error, IndexError) and "out of bounds" in str(error):
                    raise ValueError(
                        f"fun or a constraint reads past the end of an array, which JAX would let "
                        f"pass: {error}. Are the bounds or args too short?"
                    ) from error

    with _directly():
        jax.eval_shape(call_all)  # NumPy checks its indices, and JAX computes nothing.
