"""All that the user's functions show at some points, and the score that is derived from it."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxswarm.core.score import Score, select


class Sizes(NamedTuple):
    """How many of each a problem has; 0 too while that is not known."""

    residuals: int = 0
    inequalities: int = 0
    equalities: int = 0
    outline: Any = None  # How the user wrote the constraints.


class Slopes(struct.PyTreeNode):
    """Derivatives at the first point, with a row for each variable. None where not asked for."""

    value: Any = None  # (dimension, 1)
    residuals: Any = None  # (dimension, residuals)
    inequalities: Any = None
    equalities: Any = None


class Evaluation(struct.PyTreeNode):
    """Points lie along the last axis. What the problem does not have is None."""

    value: Any  # (points,)
    residuals: Any = None  # (residuals, points); their squares sum to the value.
    inequalities: Any = None  # (inequalities, points); feasible at 0 or below.
    equalities: Any = None  # (equalities, points); feasible within their tolerance of 0.
    features: Any = None  # (features, dimension, points)
    slopes: Slopes | None = None
    constraints: Any = None  # (values, points), as the user's functions gave them.
    barred: Any = None  # (points,); 1 where `keep_feasible` kept the objective from being called.
    free: Any = None  # (points,); 1 where no call was made, so that the budget is not charged.
    extra: Any = None  # What a compiled `Output` carries, with the points last.
    outline: Any = struct.field(pytree_node=False, default=None)

    @property
    def sizes(self) -> Sizes:
        parts = self.residuals, self.inequalities, self.equalities
        return Sizes._make(
            [*(0 if part is None else part.shape[0] for part in parts), self.outline]
        )

    @property
    def signed(self) -> Any:
        """The inequalities, and then the equalities."""
        parts = [part for part in (self.inequalities, self.equalities) if part is not None]
        return parts[0] if len(parts) == 1 else jnp.concatenate(parts)

    def excesses(self, tolerance: Any, xp: Any = jnp) -> Any:
        """max(g, 0), and then max(|h| - tolerance, 0). NaN stays NaN."""
        parts = [] if self.inequalities is None else [self.inequalities]
        if self.equalities is not None:
            parts.append(abs(self.equalities) - tolerance)
        return xp.maximum(xp.concatenate(parts), 0) if parts else None

    def violation(self, tolerance: Any, xp: Any = jnp) -> Any:
        """The sum of the excesses, in the constraints' own units, or None."""
        excesses = self.excesses(tolerance, xp)
        return None if excesses is None else excesses.sum(0)

    def score(self, tolerance: Any, live: Array, scales: Array | None = None) -> Score:
        """How the points rank: last if they were not evaluated, or anything is not finite.

        `scales` is a column of each constraint's typical size, by which its excess is divided.
        """
        value, violation = self.value, self.violation(tolerance)
        usable = jnp.isfinite(value)
        if violation is not None:
            if self.barred is not None:
                value = jnp.where(self.barred > 0, jnp.inf, value)
                usable = usable | (self.barred > 0)
            usable &= jnp.isfinite(violation)
        if violation is not None and scales is not None:
            limits, scaled = jnp.finfo(value.dtype), (self.excesses(tolerance) / scales).sum(0)
            violation = jnp.where(violation > 0, scaled.clip(limits.tiny, limits.max), 0)
        score = Score(value, violation)
        return select(usable & live, score, score.worst())
