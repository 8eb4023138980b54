"""The user's functions, traced afresh at each call so that no closure is ever stale."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxswarm.problem.arguments import Arguments
from jaxswarm.problem.constraints import Constraint, real_values, traced_violation
from jaxswarm.problem.fingerprint import fingerprint
from jaxswarm.problem.layout import Layout


class Evaluation(NamedTuple):
    """What came of a proposal, with particles along the last axis."""

    value: Any
    violation: Any = None
    features: Any = None
    gradient: Any = None


@dataclasses.dataclass(frozen=True)
class Functions:
    """What the user gave to be called at a point."""

    fun: Callable[..., Any]
    constraints: Sequence[Constraint]
    features: Callable[..., Any] | None
    n_features: int
    layout: Layout

    def shaped_features(self, features: Any, xp: Any) -> Any:
        """One point's features as (n_features, dimension)."""
        shape = (self.n_features, self.layout.dimension)
        try:
            return xp.broadcast_to(real_values(xp.asarray(features), "features"), shape)
        except ValueError:
            raise ValueError(
                f"features must return an array that broadcasts to (n_features, dimension) = "
                f"{shape}, not {xp.shape(features)}"
            ) from None


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr that compares by what it computes."""

    key: Hashable
    jaxpr: Any = dataclasses.field(compare=False)
    outputs: Any

    def __call__(self, constants: Any, *inputs: Any) -> Any:
        flat = jax.core.eval_jaxpr(self.jaxpr, constants, *jax.tree.leaves(inputs))
        return self.outputs.unflatten(flat)


class TracedObjective(struct.PyTreeNode):
    """Programs as static fields, and everything that they read as leaves."""

    plain: Program = struct.field(pytree_node=False)
    differentiated: Program | None = struct.field(pytree_node=False)
    plain_constants: Any
    differentiated_constants: Any
    data: dict[int, Array]

    @property
    def footprint(self) -> int:
        """Roughly how many numbers the evaluation of one point holds at once."""
        results = (var for equation in self.plain.jaxpr.eqns for var in equation.outvars)
        return 4 * max((math.prod(getattr(v.aval, "shape", ())) for v in results), default=1)

    def evaluate(self, row: dict[int, Array], points: Array, wants_gradient: Any) -> Evaluation:
        """Evaluates every column, or the first alone with its gradient."""

        def all_points() -> Evaluation:
            at = jax.vmap(self.plain, (None, 1, None, None), -1)
            return at(self.plain_constants, points, self.data, row)

        if self.differentiated is None:
            return all_points()

        def first_point() -> Evaluation:
            assert self.differentiated is not None
            one, gradient = self.differentiated(
                self.differentiated_constants, points[:, 0], self.data, row
            )
            repeated = jax.tree.map(lambda a: jnp.repeat(a[..., None], points.shape[1], -1), one)
            return repeated._replace(gradient=gradient[:, None])

        return lax.cond(
            wants_gradient,
            first_point,
            lambda: all_points()._replace(gradient=jnp.zeros_like(points[:, :1])),
        )


def trace_objective(
    functions: Functions, arguments: Arguments, dtype: np.dtype, gradient: bool | str
) -> TracedObjective:
    """Traces the functions at one point. `gradient` is True, False or "auto"."""

    def at_point(flat: Array, data: dict[int, Array], row: dict[int, Array]) -> Evaluation:
        x, args = functions.layout.unflatten(flat), arguments.rebuild(data | row)
        violation = features = None
        value = _scalar(functions.fun(x, *args)).astype(dtype)
        if functions.constraints:
            violation = traced_violation(functions.constraints, flat, x, args)
        if functions.features is not None:
            features = functions.shaped_features(functions.features(x, *args), jnp).astype(dtype)
        return Evaluation(value, violation, features)

    def with_gradient(flat: Array, *rest: Any) -> tuple[Evaluation, Array]:
        def value_first(flat: Array) -> tuple[Array, Evaluation]:
            evaluation = plain(constants, flat, *rest)
            return evaluation.value, evaluation

        slope, evaluation = jax.grad(value_first, has_aux=True)(flat)
        return evaluation, slope

    row = {
        i: jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype) for i, rows in arguments.rows.items()
    }
    inputs = (jax.ShapeDtypeStruct((functions.layout.dimension,), dtype), arguments.data, row)
    try:
        plain, constants = _trace(at_point, inputs)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError, TypeError, ValueError) as error:
        if not _is_about_tracing(error):
            raise
        raise TypeError(
            "JAX cannot trace fun, constraints or features: write them with jax.numpy and no "
            f"Python branch on x or args, or pass jit=False. {str(error).splitlines()[0]}"
        ) from error
    differentiated, more_constants = None, None
    if gradient:
        try:
            differentiated, more_constants = _trace(with_gradient, inputs)
        except (TypeError, ValueError, NotImplementedError) as error:
            if gradient is True:
                raise TypeError(
                    f"gradient=True, but JAX cannot differentiate fun; pass 'auto'. {error}"
                ) from error
    return TracedObjective(plain, differentiated, constants, more_constants, arguments.data)


def _trace(function: Callable[..., Any], inputs: tuple[Any, ...]) -> tuple[Program, list[Any]]:
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*inputs)
    program = Program(fingerprint(closed.jaxpr), closed.jaxpr, jax.tree.structure(shapes))
    return program, list(closed.consts)


def _is_about_tracing(error: BaseException) -> bool:
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return True
    # NumPy and compiled extensions wrap JAX's error, or only name the tracer in their own.
    if error.__cause__ is not None and _is_about_tracing(error.__cause__):
        return True
    return any(word in str(error) for word in ("Tracer", "JAX arrays are immutable"))


def _scalar(value: Any) -> Array:
    if not hasattr(value, "dtype") and not isinstance(value, int | float | complex):
        raise TypeError(f"fun must return a scalar, not {type(value).__name__}")
    array = real_values(jnp.asarray(value), "fun")
    if array.size != 1:
        raise ValueError(f"fun must return a scalar, not shape {array.shape}; sum or average it")
    return array.reshape(())
