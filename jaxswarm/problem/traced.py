"""The user's functions, traced afresh at each call so that no closure is ever stale."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxswarm.core.evaluation import Evaluation
from jaxswarm.problem.arguments import Arguments
from jaxswarm.problem.constraints import (
    Constraint,
    constraint_fields,
    form_of,
    parts_of,
    real_values,
)
from jaxswarm.problem.fingerprint import has_derivative_rules
from jaxswarm.problem.functions import Functions, as_array, as_scalar, key_from
from jaxswarm.problem.jaxprs import uses, work_of
from jaxswarm.problem.layout import is_traced, join
from jaxswarm.problem.output import Output
from jaxswarm.problem.program import Program
from jaxswarm.problem.slopes import differentiate
from jaxswarm.problem.tables import is_table
from jaxswarm.problem.tracing import call_traced, trace_repeatably

_KEY = 2**31  # Where a row holds the words of a key: after every index of `args`.
_POLICY_WORK, _POLICY_WORK_PER_COORDINATE = 2000, 50


class TracedObjective(struct.PyTreeNode):
    """Programs as static fields, and everything that they read as leaves."""

    plain: Program = struct.field(pytree_node=False)
    plain_constants: Any
    data: dict[int, Array]
    differentiated: Program | None = struct.field(pytree_node=False, default=None)
    differentiated_constants: Any = None
    takes_key: bool = struct.field(pytree_node=False, default=False)

    @property
    def programs(self) -> list[Program]:
        return [self.plain, *filter(None, [self.differentiated])]

    @property
    def row_shapes(self) -> dict[int, Any]:
        """Shapes for the `row` of `evaluate`."""
        shapes = self.plain.jaxpr.invars[len(self.plain_constants) + 1 + len(self.data) :]
        shapes = shapes[:-1] if self.takes_key else shapes
        return {i: jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for i, v in enumerate(shapes)}

    @property
    def shapes(self) -> Evaluation:
        return self.plain.outputs.unflatten([var.aval for var in self.plain.jaxpr.outvars])

    @property
    def must_branch(self) -> bool:
        """Whether computing the objective at a barred point, only to discard it, could show."""
        could_show = self.plain.is_foreign or uses(self.plain.jaxpr, {"while"})
        return self.shapes.barred is not None and could_show

    def work(self, n_points: int) -> int:
        """Roughly how many numbers a step computes, the policy's own among them."""
        dimension = self.plain.jaxpr.invars[len(self.plain_constants)].aval.size
        own = _POLICY_WORK + _POLICY_WORK_PER_COORDINATE * dimension * n_points
        return own + max(n_points * work_of(self.plain.jaxpr), work_of(self.programs[-1].jaxpr))

    def evaluate(
        self, row: dict[int, Array], points: Array, wants_gradient: Any, keys: Any = None
    ) -> Evaluation:
        """Evaluates every column, or the first with its slopes. `keys` has two words each."""
        if self.takes_key and keys is None:
            keys = jnp.zeros((2, points.shape[1]), jnp.uint32)
        if self.plain.is_foreign:  # As one call, which lanes then leave whole to `jax.vmap`.
            static = (3,) if isinstance(wants_gradient, bool) else ()
            return jax.jit(_evaluate, static_argnums=static)(
                self, row, points, wants_gradient, keys
            )
        return _evaluate(self, row, points, wants_gradient, keys)

    @property
    def without_slopes(self) -> TracedObjective:
        return self.replace(differentiated=None, differentiated_constants=None)

    def with_slopes(self, wanted: frozenset[str], insist: bool) -> TracedObjective:
        """Raises ValueError if JAX cannot take them."""
        # A custom rule may close over data that the program's key cannot see.
        fresh = has_derivative_rules(self.plain.jaxpr) or is_traced(self.plain_constants)
        trace = differentiate.__wrapped__ if fresh else differentiate
        program, constants = trace(self.plain, len(self.plain_constants), wanted, insist)
        return self.replace(differentiated=program, differentiated_constants=constants)


def _evaluate(
    objective: TracedObjective, row: Any, points: Array, wants: Any, keys: Any
) -> Evaluation:
    constants, data, program = objective.plain_constants, objective.data, objective.differentiated

    def keyed(words: Any) -> Any:
        return row if words is None else row | {_KEY: words}

    def at(x: Array, words: Any) -> Evaluation:
        return objective.plain(constants, x, data, keyed(words))

    def all_points() -> Evaluation:
        if objective.must_branch:
            evaluation = jax.tree.map(
                lambda a: jnp.moveaxis(a, 0, -1),
                lax.map(lambda each: at(*each), jax.tree.map(jnp.transpose, (points, keys))),
            )
        else:
            evaluation = jax.vmap(at, 1, -1)(points, keys)
        if program is None:
            return evaluation
        like = program.outputs.unflatten([var.aval for var in program.jaxpr.outvars]).slopes
        return evaluation.replace(slopes=jax.tree.map(lambda a: jnp.zeros(a.shape, a.dtype), like))

    def first_point() -> Evaluation:
        assert program is not None
        one = program(
            [*objective.differentiated_constants, *constants],
            points[:, 0],
            data,
            keyed(None if keys is None else keys[:, 0]),
        )
        repeat = functools.partial(jnp.repeat, repeats=points.shape[1], axis=-1)
        repeated = jax.tree.map(lambda leaf: repeat(leaf[..., None]), one.replace(slopes=None))
        return repeated.replace(slopes=one.slopes)

    if program is None or isinstance(wants, bool):
        return first_point() if wants is True else all_points()
    return lax.cond(wants, first_point, all_points)


def trace_objective(functions: Functions, arguments: Arguments, dtype: np.dtype) -> TracedObjective:
    """Traces the functions at one point."""

    def at_point(by_name: bool, flat: Array, data: Any, row: Any) -> Evaluation:
        row = dict(row)
        named = {"key": key_from(row.pop(_KEY))} if functions.takes_key else {}
        x, args = functions.point(flat), arguments.rebuild(data | row, by_name)
        values, forms = constraint_values(functions.constraints, flat, x, args)
        barred = constraint_fields(functions.constraints, values, forms).get("barred")

        def objective() -> tuple[Evaluation, Any]:
            output = Output.of(
                call_traced("fun", functools.partial(functions.fun, **named), x, args)
            )
            evaluation = Evaluation(None, extra=_as_arrays(output.extra))
            if functions.loss is None:
                evaluation = evaluation.replace(value=jnp.asarray(as_scalar(output.value), dtype))
            else:
                residuals = functions.loss.residuals(output.value, dtype, jnp)
                evaluation = evaluation.replace(
                    value=(residuals * residuals).sum(), residuals=residuals
                )
            if functions.features is not None:
                features = call_traced("features", functions.features, x, args)
                evaluation = evaluation.replace(
                    features=functions.shaped_features(features, jnp).astype(dtype)
                )
            if output.constraints is None:
                return evaluation, None
            own_forms[:] = [form_of(output.constraints)]
            return evaluation, _as_vector(output.constraints, dtype)

        own_forms: list[Any] = []
        if barred is None:
            evaluation, own = objective()
        else:
            blank, nothing = jax.tree.map(
                lambda a: jnp.zeros(a.shape, a.dtype), jax.eval_shape(objective)
            )
            evaluation, own = lax.cond(
                barred > 0, lambda: (blank.replace(value=blank.value + jnp.nan), nothing), objective
            )
        if own is None:
            return evaluation.replace(**constraint_fields(functions.constraints, values, forms))
        return evaluation.replace(
            **constraint_fields(functions.with_own_constraints, [*values, own], forms + own_forms)
        )

    row = {
        i: jax.ShapeDtypeStruct(rows.shape[1:], rows.dtype) for i, rows in arguments.rows.items()
    }
    row |= {_KEY: jax.ShapeDtypeStruct((2,), np.uint32)} if functions.takes_key else {}
    inputs = jax.ShapeDtypeStruct((functions.layout.dimension,), dtype), arguments.data, row
    try:
        plain, constants = trace_repeatably(functools.partial(at_point, False), *inputs)
    except (TypeError, AttributeError, IndexError):
        # No traced value can be both a vector and a mapping, so a frame's row is tried as each.
        if not any(is_table(arguments.leaves[index]) for index in arguments.rows):
            raise
        plain, constants = trace_repeatably(functools.partial(at_point, True), *inputs)
    return TracedObjective(plain, constants, arguments.data, takes_key=functions.takes_key)


def trace_equalities(functions: Functions, points: Array) -> tuple[Program, list[Any]]:
    """The program that gives, for columns like `points`, each constraint that has an equality."""

    def at_point(flat: Array) -> list[Array]:
        x = functions.point(flat)
        return constraint_values(functions.with_equalities, flat, x, ())[0]

    return Program.trace(jax.vmap(at_point, 1), points)


def constraint_values(
    constraints: Sequence[Constraint], flat: Array, x: Any, args: Any
) -> tuple[list[Array], list[Any]]:
    """Each constraint's values as a vector, and the form that they came in."""
    values, forms = [], []
    for constraint in constraints:
        if constraint.function is None:
            output = jnp.matmul(
                jnp.asarray(constraint.matrix, flat.dtype), flat, precision="highest"
            )
        else:
            output = call_traced(
                "constraints", constraint.function, x, args if constraint.takes_args else ()
            )
        values.append(_as_vector(output, flat.dtype))
        forms.append(form_of(output))
    return values, forms


def _as_vector(output: Any, dtype: np.dtype) -> Array:
    parts = [real_values(as_array(part), "constraints") for part in parts_of(output)]
    return jnp.asarray(join([part.ravel().astype(dtype) for part in parts]))


def _as_arrays(extra: Any) -> Any:
    try:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), extra)
    except (TypeError, ValueError):
        raise TypeError(
            "a compiled Output's extra must hold numbers and arrays; pass jit=False"
        ) from None
