"""Turns the state of a search into its result."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxswarm.core.evaluation import Evaluation
from jaxswarm.core.score import select, take
from jaxswarm.running.loop import view
from jaxswarm.running.result import LocalMinima, Result, Status, Timeline
from jaxswarm.running.state import Run, Setup, Tally


def conclude(setup: Setup, run: Run) -> Result:
    """The result so far."""
    tally, best = run.tally, run.tally.best
    violation = jnp.zeros_like(best.value) if best.violation is None else best.violation
    failure = jnp.where(
        best.standing == jnp.inf, int(Status.NO_FINITE_VALUE), int(Status.INFEASIBLE)
    )
    ran_out = (tally.status == int(Status.MAX_EVALS)) | (tally.status == int(Status.PATIENCE))
    failed = ran_out & ((best.value == jnp.inf) | (violation > 0))
    flat = (
        ~tally.varied
        & (tally.nfev > 1)
        & (best.value < jnp.inf)
        & (setup.box.least < setup.box.most).any()
    )
    status = jnp.where(failed, failure, tally.status)
    if setup.chart is not None:
        escaped = setup.chart.has_escaped(tally.best_x) & (tally.status != 0) & ~failed
        status = jnp.where(
            escaped & (tally.status != int(Status.TARGET)), int(Status.UNBOUNDED), status
        )
    constraints = worst = None
    if tally.constraints is not None:
        constraints, worst, excess = _constraints(setup, tally)
        violation = jnp.where(jnp.isnan(excess), violation, excess)
    history = timeline = None
    if tally.history is not None:
        slot = lax.iota(jnp.int32, setup.history_size)
        latest = lax.cummax(jnp.where(tally.history.nit >= 0, slot, 0))
        filled = jax.tree.map(lambda column: take(column, latest), tally.history)
        stride = setup.history_stride
        grid = jnp.where(slot < setup.max_evals // stride, (slot + 1) * stride, setup.max_evals)
        history, timeline = filled.value, Timeline(grid, jnp.maximum(filled.nit, 0), filled.choice)
    return Result(
        x=setup.layout.unflatten(jnp.where(tally.nfev > 0, tally.best_x[:, 0], jnp.nan)),
        fun=best.value,
        nfev=tally.nfev,
        njev=tally.njev,
        nit=setup.policy.iterations(run.recalled, tally.steps),
        status=status.astype(jnp.int32),
        violation=violation,
        n_nonfinite=tally.n_nonfinite,
        flat=flat,
        history=history,
        timeline=timeline,
        minima=_local_minima(setup, run) if setup.n_minima else None,
        constraints=constraints,
        worst_constraint=worst,
    )


def _constraints(setup: Setup, tally: Tally) -> tuple[Any, Array, Array]:
    """At the best point: their values, the index of the worst or -1, and the violation unscaled."""
    assert tally.constraints is not None
    sizes, outline = setup.sizes, setup.sizes.outline
    values, *signed = jnp.split(
        tally.constraints[:, None], np.cumsum([outline.layout.dimension, sizes.inequalities])
    )
    excesses = Evaluation(None, None, signed[0], signed[1] if sizes.equalities else None).excesses(
        setup.tolerance
    )
    scaled = jnp.concatenate(
        [jnp.zeros(1, values.dtype), jnp.nan_to_num(excesses / tally.scales)[:, 0]]
    )
    worst = take(
        jnp.asarray(np.r_[-1, outline.origin_indices], jnp.int32), lax.argmax(scaled, 0, jnp.int32)
    )
    return outline.layout.unflatten(values[:, 0]), worst, excesses.sum()


def _local_minima(setup: Setup, run: Run) -> LocalMinima:
    minima, search = setup.policy.minima(run.recalled), view(setup, run, 0)
    assert minima is not None
    best = search.best
    if best.violation is not None:
        best = select(best.violation == 0, best, best.worst())
    x, score = minima.including(search.best_x, best, search.box, 1).in_order(setup.n_minima)
    x = setup.box.snap(x if setup.chart is None else setup.chart.outward(x))
    x = jnp.where(
        (lax.iota(jnp.int32, setup.n_minima) == 0) & (score.value == best.value),
        run.tally.best_x,
        x,
    )
    x = jnp.where(score.value < jnp.inf, x, jnp.nan)
    return LocalMinima(setup.layout.unflatten(x.T), score.value)
