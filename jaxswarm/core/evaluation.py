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

    @property
    def sizes(self) -> Sizes:
        parts = self.residuals, self.inequalities, self.equalities
        return Sizes(*(0 if part is None else part.shape[0] for part in parts))

    def violation(self, tolerance: Any, xp: Any = jnp) -> Any:
        """sum max(g, 0) + sum max(|h| - tolerance, 0), or None. NaN stays NaN."""
        excesses = [] if self.inequalities is None else [self.inequalities]
        if self.equalities is not None:
            excesses.append(abs(self.equalities) - tolerance)
        return sum(xp.maximum(excess, 0).sum(0) for excess in excesses) if excesses else None

    def score(self, tolerance: Any, live: Array) -> Score:
        """How the points rank: last if they were not evaluated, or anything is not finite."""
        score = Score(self.value, self.violation(tolerance))
        usable = live & jnp.isfinite(score.value)
        if score.violation is not None:
            usable &= jnp.isfinite(score.violation)
        return select(usable, score, score.worst())
