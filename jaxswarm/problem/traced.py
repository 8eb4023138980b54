"""The user's functions, traced afresh at each call so that no closure is ever stale."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxswarm.problem.arguments import Arguments
from jaxswarm.problem.constraints import Constraint, parts_of, real_values
from jaxswarm.problem.detach import detach
from jaxswarm.problem.fingerprint import fingerprint, has_derivative_rules
from jaxswarm.problem.layout import Layout, is_traced, join

_SIGNS_OF_TRACING = ("Tracer", "JAX arrays are immutable", "non-tuple sequence")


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
        flat = jax.core.eval_jaxpr(self.jaxpr, [], *constants, *jax.tree.leaves(inputs))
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
        value = _scalar(_call("fun", functions.fun, x, args)).astype(dtype)
        if functions.constraints:
            violation = _violation(functions.constraints, flat, x, args)
        if functions.features is not None:
            features = _call("features", functions.features, x, args)
            features = functions.shaped_features(features, jnp).astype(dtype)
        return Evaluation(value, violation, features)

    row = {
        i: jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype) for i, rows in arguments.rows.items()
    }
    inputs = (jax.ShapeDtypeStruct((functions.layout.dimension,), dtype), arguments.data, row)
    plain, constants = _trace(at_point, inputs)
    differentiated, more_constants = None, None
    if gradient:
        try:
            # A custom rule may close over data that the program's key cannot see.
            fresh = has_derivative_rules(plain.jaxpr) or is_traced(constants)
            differentiate = _differentiate.__wrapped__ if fresh else _differentiate
            differentiated, own_constants = differentiate(plain, len(constants))
            more_constants = [*own_constants, *constants]
        except (TypeError, ValueError, NotImplementedError) as error:
            if gradient is True:
                raise TypeError(
                    f"gradient=True, but JAX cannot differentiate fun; pass 'auto'. {error}"
                ) from error
    return TracedObjective(plain, differentiated, constants, more_constants, arguments.data)


@functools.lru_cache(maxsize=64)
def _differentiate(plain: Program, n_constants: int) -> tuple[Program, list[Any]]:
    """The program with its gradient. Tracing that costs more than all else in a small call."""

    def value_first(*leaves: Array) -> tuple[Array, Evaluation]:
        evaluation = plain([], *leaves)
        return evaluation.value, evaluation

    def with_gradient(*leaves: Array) -> tuple[Evaluation, Array]:
        return jax.grad(value_first, n_constants, has_aux=True)(*leaves)[::-1]

    avals = (var.aval for var in plain.jaxpr.invars)
    like = (jax.ShapeDtypeStruct(a.shape, a.dtype, weak_type=a.weak_type) for a in avals)
    return _trace(with_gradient, tuple(like))


def _trace(function: Callable[..., Any], inputs: tuple[Any, ...]) -> tuple[Program, list[Any]]:
    closed, shapes = jax.make_jaxpr(function, return_shape=True)(*inputs)
    jaxpr, constants = detach(closed)
    return Program(fingerprint(jaxpr), jaxpr, jax.tree.structure(shapes)), constants


def _violation(constraints: Sequence[Constraint], flat: Array, x: Any, args: Any) -> Array:
    total = jnp.zeros((), flat.dtype)
    for constraint in constraints:
        if constraint.function is None:
            matrix = jnp.asarray(constraint.matrix, flat.dtype)
            values = jnp.matmul(matrix, flat, precision="highest")
        else:
            given = args if constraint.takes_args else ()
            output = _call("constraints", constraint.function, x, given)
            parts = [_as_array(part).ravel() for part in parts_of(output)]
            values = join([real_values(part, "constraints").astype(flat.dtype) for part in parts])
        total += constraint.violation(values.ravel(), jnp)
    return total


def _call(name: str, function: Callable[..., Any], x: Any, args: Any) -> Any:
    """Calls one of the user's functions on tracers, and names the remedy if that fails."""
    remedy = (
        "write it with jax.numpy, with no Python branch or shape that depends on x or args, or "
        "pass jit=False"
    )
    try:
        return function(x, *args)
    except Exception as error:
        if _is_about_tracing(error):
            cause = str(error).partition("\n")[0]
            raise TypeError(f"JAX cannot trace {name}: {remedy}. {cause}") from error
        error.add_note(f"JAX was tracing {name}. If it works on NumPy arrays, {remedy}.")
        raise


def _is_about_tracing(error: BaseException) -> bool:
    if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
        return True
    # NumPy and compiled extensions wrap JAX's error, or only name the tracer in their own.
    if error.__cause__ is not None and _is_about_tracing(error.__cause__):
        return True
    return any(sign in str(error) for sign in _SIGNS_OF_TRACING)


def _as_array(output: Any) -> Any:
    return jnp.asarray(output) if is_traced(output) else np.asarray(output)


def _scalar(value: Any) -> Array:
    if not hasattr(value, "dtype") and not isinstance(value, int | float | complex):
        raise TypeError(f"fun must return a scalar, not {type(value).__name__}")
    array = jnp.asarray(real_values(_as_array(value), "fun"))
    if array.size != 1:
        raise ValueError(f"fun must return a scalar, not shape {array.shape}; sum or average it")
    return array.reshape(())
