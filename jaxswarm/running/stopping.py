"""Whether a search may begin, and whether it should stop."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxswarm.core.score import Score
from jaxswarm.problem.precision import precision_faults
from jaxswarm.running.result import Status
from jaxswarm.running.state import Setup, Tally

_MOST_IDLE_STEPS = 300  # In a row, that propose no point which costs a call.


def is_reached(setup: Setup, score: Score) -> Array:
    reached = (score.value <= setup.target) & (score.value < jnp.inf)
    return reached if score.violation is None else reached & (score.violation == 0)


def status_of(setup: Setup, tally: Tally, memory: Any) -> Array:
    reached = is_reached(setup, tally.best)
    stalled = tally.nfev - tally.improved_at >= setup.patience
    if (confirmation := tally.confirmation) is not None:
        confirmed = (confirmation.tried >= setup.confirming_evals) & (confirmation.count > 0)
        reached = confirmed & is_reached(setup, confirmation.mean)
        stalled = confirmed & (tally.nfev - tally.improved_at >= setup.patience)
    if setup.x0 is not None:
        all_tried = tally.n_proposed >= setup.x0.shape[1]
        reached, stalled = reached & all_tried, stalled & all_tried
    minima = setup.policy.minima(memory)
    agreed = (
        minima is not None
        and setup.agreement is not None
        and minima.are_agreed(tally.best, setup.agreement)
    )
    status = jnp.int32(Status.RUNNING)
    for reason, holds in (
        (Status.EXHAUSTED, tally.idle is not None and tally.idle >= _MOST_IDLE_STEPS),
        (Status.PATIENCE, stalled),
        (Status.AGREEMENT, agreed),
        (Status.MAX_EVALS, tally.nfev >= setup.max_evals),
        (Status.TARGET, reached),
        (Status.REFUSED, setup.policy.refuses(memory)),
    ):
        status = jnp.where(holds, int(reason), status)
    return status


def is_valid(setup: Setup) -> Array:
    box = setup.box
    whole = jnp.zeros(box.least.shape, bool) if box.integral is None else box.integral
    overflows, inexact, coarse = precision_faults(
        box.least, box.most, whole, box.dtype, setup.is_open
    )
    valid = ((box.least <= box.most) & ~(overflows | inexact | coarse)).all() & setup.valid
    if setup.x0 is not None:
        valid &= (box.snap(jnp.clip(setup.x0, box.least, box.most)) == setup.x0).all()
    if setup.chart is not None:
        valid &= jnp.isfinite(setup.chart.inner.width).all()
    return valid & (setup.max_evals > 0) & (setup.patience > 0) & ~jnp.isnan(setup.target)
