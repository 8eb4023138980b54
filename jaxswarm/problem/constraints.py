"""Every form of constraint as signed inequalities, feasible at 0 or below, and equalities."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxswarm.problem.layout import Layout, as_numbers, is_traced, join

EQUALITY_TOLERANCE = 1e-4
TOLERANCE_SAMPLES = 8
_ROUNDINGS = 4


@dataclasses.dataclass(frozen=True)
class Constraint:
    """Limits on `function(x, *args)`, on `function(x)`, or on `matrix @ x`."""

    lower: np.ndarray
    upper: np.ndarray
    function: Callable[..., Any] | None = None
    takes_args: bool = False
    matrix: np.ndarray | None = None
    guards: np.ndarray | None = None  # Which values must hold before the objective is called.
    is_listed: bool = False  # Whether the user gave it in a list.

    @property
    def has_equality(self) -> bool:
        return bool((self.lower == self.upper).any())

    def limits(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper limit of each of `count` values."""
        if self.lower.size not in (1, count):
            raise ValueError(
                f"constraints: a function returned {count} values for {self.lower.size} pairs of "
                "limits"
            )
        return np.broadcast_to(self.lower, count), np.broadcast_to(self.upper, count)


class Outline(NamedTuple):
    """The structure of the constraints' values, and which of them each signed one comes from."""

    layout: Layout
    origins: bytes  # Of int32, so that a hash is quick.

    @property
    def origin_indices(self) -> np.ndarray:
        return np.frombuffer(self.origins, np.int32)


def constraint_fields(
    constraints: Sequence[Constraint], values: Sequence[Any], forms: Sequence[Any]
) -> dict[str, Any]:
    """The fields of an `Evaluation`, from each constraint's form and values along a last axis."""
    if not constraints:
        return {}
    inequalities, equalities = signed(constraints, values)
    origins: list[list[np.ndarray]] = [[], []]
    first, breaches = 0, []
    for constraint, value in zip(constraints, values, strict=True):
        lower, upper = constraint.limits(value.shape[-1])
        equal, index = lower == upper, first + np.arange(value.shape[-1], dtype=np.int32)
        origins[0] += [index[~equal & (upper < np.inf)], index[~equal & (lower > -np.inf)]]
        origins[1].append(index[equal])
        first += len(index)
        if constraint.guards is not None:
            holds = (lower.astype(value.dtype) <= value) & (value <= upper.astype(value.dtype))
            breaches.append(constraint.guards & ~equal & ~holds)
    layout = Layout.of(list(forms) if constraints[0].is_listed else forms[0])
    return {
        "inequalities": inequalities.T,
        "equalities": None if equalities is None else equalities.T,
        "constraints": join(list(values)).T,
        "barred": join(breaches).any(-1).astype(inequalities.dtype) if breaches else None,
        "outline": Outline(layout, np.concatenate([*origins[0], *origins[1]]).tobytes()),
    }


def form_of(output: Any) -> Any:
    """What a constraint returned, as a blank array or a dict of them, ordered as `parts_of`."""

    def blank(part: Any) -> np.ndarray:
        shapes = list(map(np.shape, parts_of(part)))
        return np.zeros(shapes[0] if len(shapes) == 1 else sum(map(math.prod, shapes)), bool)

    return (
        {key: blank(part) for key, part in output.items()}
        if type(output) is dict and output
        else blank(output)
    )


def signed(constraints: Sequence[Constraint], values: Sequence[Any]) -> tuple[Any, Any]:
    """The inequalities and the equalities along the last axis, or None where there are none."""
    inequalities, equalities = [], []
    for constraint, value in zip(constraints, values, strict=True):
        lower, upper = constraint.limits(value.shape[-1])
        equal = lower == upper
        inequalities.append(_excess(value, upper, ~equal & (upper < np.inf)))
        inequalities.append(-_excess(value, lower, ~equal & (lower > -np.inf)))
        equalities.append(_excess(value, upper, equal))
    has_equality = any(constraint.has_equality for constraint in constraints)
    return join(inequalities) if constraints else None, join(equalities) if has_equality else None


def _excess(values: Any, limits: np.ndarray, chosen: np.ndarray) -> Any:
    if not chosen.any():
        return values[..., :0]
    with np.errstate(over="ignore", under="ignore"):
        limits = limits[chosen].astype(values.dtype).reshape(*[1] * (values.ndim - 1), -1)
    return (values if chosen.all() else values[..., np.flatnonzero(chosen)]) - limits


def equality_tolerances(
    constraints: Sequence[Constraint], samples: Sequence[Any], given: float | None, xp: Any
) -> Any:
    """A column with each equality's tolerance, from its values at some points across the box.

    Unless given it is 1e-4, or 1e-4 of the values' range if that is less, but not below rounding.
    """
    tolerances = []
    for constraint, values in zip(constraints, samples, strict=True):
        lower, upper = constraint.limits(values.shape[-1])
        rounding = _ROUNDINGS * float(np.finfo(values.dtype).eps)
        finite = xp.isfinite(values)
        highest = xp.where(finite, values, -np.inf).max(0)
        lowest = xp.where(finite, values, np.inf).min(0)
        size = xp.where(finite, abs(values), 0).max(0)
        relative = xp.maximum(EQUALITY_TOLERANCE * (highest - lowest), rounding * size)
        # Samples that are all alike or all failures say nothing of the scale.
        tolerance = xp.where(highest > lowest, relative, np.inf).clip(max=EQUALITY_TOLERANCE)
        tolerance = xp.maximum(tolerance, rounding * abs(np.where(lower == upper, lower, 0)))
        tolerance = tolerance if given is None else xp.full_like(tolerance, given)
        tolerances.append(tolerance[np.flatnonzero(lower == upper)].astype(values.dtype))
    return xp.concatenate(tolerances)[:, None]


def read_tolerance(given: Any) -> Any:
    if given is None:
        return None
    tolerance = as_numbers(given, "equality_tolerance")
    if tolerance.ndim or not (is_traced(tolerance) or 0 <= tolerance < np.inf):
        raise ValueError(f"equality_tolerance must be one number, 0 or more, not {given}")
    return tolerance


def read_constraints(constraints: Any, dimension: int) -> tuple[Constraint, ...]:
    """A function, one of SciPy's constraint objects, or a sequence of them."""
    if constraints is None:
        return ()
    if not isinstance(constraints, list | tuple):
        return (_read(constraints, dimension),)
    return tuple(
        dataclasses.replace(_read(each, dimension), is_listed=True) for each in constraints
    )


def _read(constraint: Any, dimension: int) -> Constraint:
    if callable(constraint):
        return Constraint(np.array([-np.inf]), np.array([0.0]), constraint, takes_args=True)
    if not (hasattr(constraint, "A") or hasattr(constraint, "fun")):
        hint = ". SciPy's 'ineq' has the opposite sign" if isinstance(constraint, dict) else ""
        raise TypeError(
            "constraints must be functions whose entries are <= 0 where feasible, or SciPy's "
            f"LinearConstraint or NonlinearConstraint; got {type(constraint).__name__}{hint}"
        )
    guards = (
        np.ravel(constraint.keep_feasible).astype(bool)
        if np.any(constraint.keep_feasible)
        else None
    )
    lower, upper = np.broadcast_arrays(np.ravel(constraint.lb), np.ravel(constraint.ub))
    lower, upper = lower.astype(float), upper.astype(float)
    if not (lower <= upper).all():
        raise ValueError(f"constraints: need lb <= ub, but got lb={lower} and ub={upper}")
    if hasattr(constraint, "fun"):
        return Constraint(lower, upper, function=constraint.fun, guards=guards)
    matrix = constraint.A.toarray() if hasattr(constraint.A, "toarray") else constraint.A
    if matrix.shape[1] != dimension:
        raise ValueError(
            f"constraints: the matrix has {matrix.shape[1]} columns for {dimension} variables"
        )
    return Constraint(lower, upper, matrix=np.asarray(matrix, float), guards=guards)


def parts_of(output: Any) -> list[Any]:
    """A constraint function may return an array, or a list or dict of arrays of any shapes."""
    return jax.tree.leaves(output, is_leaf=lambda part: part is None) or [np.zeros(0)]


def real_values(values: Any, name: str) -> Any:
    """Refuses output that has no order. Booleans would silently invert a constraint."""
    if values.dtype.kind in "cOUSmM" or (name == "constraints" and values.dtype.kind == "b"):
        kind = "None or other objects" if values.dtype.kind == "O" else f"{values.dtype} values"
        raise TypeError(f"{name} must return real numbers, not {kind}")
    return values
