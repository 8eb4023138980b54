"""Reads `known`: points whose values a search is given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from jaxswarm.core.score import Score
from jaxswarm.moves.model import ARCHIVE_SIZE
from jaxswarm.problem.layout import as_numbers, is_traced
from jaxswarm.problem.variables import Codec, read_points
from jaxswarm.running.records import Evaluations
from jaxswarm.running.state import Known, Setup

MOST_KNOWN = 1_000_000


def read_known(
    known: Any, setup: Setup, codec: Codec | None, violations_at: Callable[[np.ndarray], Any] | None
) -> Known | None:
    """Points outside the bounds are left out. `violations_at` calls the constraint functions."""
    if known is None:
        return None
    violation = None
    if isinstance(known, Evaluations):
        if np.ndim(known.fun) != 1:
            raise ValueError("known must be the evaluations of one search, not of a batch")
        known, violation = (known.x, known.fun), np.asarray(known.violation, float)
    if not isinstance(known, tuple) or len(known) != 2:
        raise TypeError("known must be an earlier result's evaluations, or (points, values)")
    if is_traced((known, setup.box)):
        raise TypeError(
            "known fixes the compiled program, so neither it nor the bounds can be traced"
        )
    box, values = setup.box, np.atleast_1d(as_numbers(known[1], "known"))
    if not values.size:
        return None
    points = read_points(known[0], setup.layout, codec, "known").T
    if values.shape != points.shape[1:] or len(values) > MOST_KNOWN:
        raise ValueError(
            f"known must have one value for each of up to {MOST_KNOWN:,} points, not "
            f"{values.shape} for {points.shape[1]}"
        )
    inside = box.allows(points).all(0)
    if not inside.any():
        raise ValueError("known has no point within the bounds")
    points, values = points[:, inside].astype(box.dtype), values[inside].astype(box.dtype)
    violation = None if violation is None else violation[inside]
    if violations_at is not None:  # They may have changed since.
        found = violations_at(points)
        violation = (
            found if violation is None else np.maximum(found, np.where(found > 0, 0, violation))
        )
    order = np.arange(len(values))
    if len(values) > ARCHIVE_SIZE:  # The archive keeps the last ones.
        order = np.argsort(-np.nan_to_num(values, nan=np.inf), kind="stable")
    score = Score(values, None if violation is None else violation.astype(box.dtype))  # type: ignore[arg-type]
    return Known(points[:, order], score[order])
