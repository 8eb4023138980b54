"""Every form of constraint as `lower <= values(x) <= upper`, and one violation for all."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

EQUALITY_TOLERANCE = 1e-4


@dataclasses.dataclass(frozen=True)
class Constraint:
    """Limits on `function(x, *args)`, on `function(x)`, or on `matrix @ x`."""

    lower: np.ndarray
    upper: np.ndarray
    function: Callable[..., Any] | None = None
    takes_args: bool = False
    matrix: np.ndarray | None = None

    @property
    def has_equality(self) -> bool:
        return bool((self.lower == self.upper).any())

    def violation(self, values: Any, xp: Any) -> Any:
        """The summed distance of the last axis from its limits. NaN stays NaN."""
        if self.lower.size not in (1, values.shape[-1]):
            raise ValueError(
                f"constraints: a function returned {values.shape[-1]} values for "
                f"{self.lower.size} pairs of limits"
            )
        equal = self.lower == self.upper
        rounding = 4 * np.finfo(values.dtype).eps * abs(np.where(equal, self.lower, 0))
        tolerance = np.where(equal, np.maximum(EQUALITY_TOLERANCE, rounding), 0)
        with np.errstate(over="ignore", under="ignore"):
            limits = np.array([self.lower - tolerance, self.upper + tolerance], values.dtype)
        lower, upper = limits.reshape(2, *[1] * (values.ndim - 1), -1)
        nearest = xp.clip(values, lower, upper)
        return xp.where(values == nearest, 0, abs(values - nearest)).sum(-1)


AT_MOST_ZERO = Constraint(np.array([-np.inf]), np.array([0.0]), takes_args=True)


def read_constraints(constraints: Any, dimension: int) -> tuple[Constraint, ...]:
    """A function, one of SciPy's constraint objects, or a sequence of them."""
    if constraints is None:
        return ()
    several = constraints if isinstance(constraints, list | tuple) else [constraints]
    return tuple(_read(constraint, dimension) for constraint in several)


def _read(constraint: Any, dimension: int) -> Constraint:
    if callable(constraint):
        return dataclasses.replace(AT_MOST_ZERO, function=constraint)
    if not (hasattr(constraint, "A") or hasattr(constraint, "fun")):
        raise TypeError(
            "constraints must be functions whose entries are <= 0 where feasible, or SciPy's "
            f"LinearConstraint or NonlinearConstraint; got {type(constraint).__name__}"
        )
    if np.any(constraint.keep_feasible):
        raise ValueError("constraints: keep_feasible cannot be honoured; only bounds always hold")
    lower, upper = np.broadcast_arrays(np.ravel(constraint.lb), np.ravel(constraint.ub))
    lower, upper = lower.astype(float), upper.astype(float)
    if not (lower <= upper).all():
        raise ValueError(f"constraints: need lb <= ub, but got lb={lower} and ub={upper}")
    if hasattr(constraint, "fun"):
        return Constraint(lower, upper, function=constraint.fun)
    matrix = constraint.A.toarray() if hasattr(constraint.A, "toarray") else constraint.A
    if matrix.shape[1] != dimension:
        raise ValueError(
            f"constraints: the matrix has {matrix.shape[1]} columns for {dimension} variables"
        )
    return Constraint(lower, upper, matrix=np.asarray(matrix, float))


def parts_of(output: Any) -> list[Any]:
    """A constraint function may return an array, or a list or dict of arrays of any shapes."""
    return jax.tree.leaves(output, is_leaf=lambda part: part is None) or [np.zeros(0)]


def real_values(values: Any, name: str) -> Any:
    """Refuses output that has no order. Booleans would silently invert a constraint."""
    if values.dtype.kind in "cOUSmM" or (name == "constraints" and values.dtype.kind == "b"):
        kind = "None or other objects" if values.dtype.kind == "O" else f"{values.dtype} values"
        raise TypeError(f"{name} must return real numbers, not {kind}")
    return values
