"""Turns the state of a search into its result."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxswarm.core.evaluation import Evaluation
from jaxswarm.core.policy import Policy
from jaxswarm.core.score import select, take
from jaxswarm.problem.layout import is_traced
from jaxswarm.problem.variables import Codec
from jaxswarm.running.loop import view
from jaxswarm.running.records import Evaluations, Notes, Record, in_words, stacked
from jaxswarm.running.result import LocalMinima, Result, Status, Timeline
from jaxswarm.running.state import Run, Setup, Tally


def conclude(setup: Setup, run: Run) -> Result:
    """The result so far."""
    tally, best = run.tally, run.tally.best
    x, fun_stderr = tally.best_x, None
    if (fresh := tally.confirmation) is not None:
        x, best = select(fresh.count > 0, (fresh.x, fresh.mean), (x, best))
        fun_stderr = fresh.stderr
        if tally.constraints is not None:  # Those kept are the luckiest point's.
            tally = tally.replace(
                constraints=jnp.where((x == tally.best_x).all(), tally.constraints, jnp.nan)
            )
    elif "repeats" in setup.shows:  # A Python search may yet find noise.
        fun_stderr = jnp.zeros_like(best.value)
    violation = jnp.zeros_like(best.value) if best.violation is None else best.violation
    failure = jnp.where(
        best.standing == jnp.inf, int(Status.NO_FINITE_VALUE), int(Status.INFEASIBLE)
    )
    ran_out = jnp.isin(
        tally.status, np.int32([Status.MAX_EVALS, Status.PATIENCE, Status.EXHAUSTED])
    )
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
        x=setup.layout.unflatten(
            jnp.where((tally.nfev > 0) | (best.standing < jnp.inf), x[:, 0], jnp.nan)
        ),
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
        fun_stderr=fun_stderr,
        extra=tally.extra,
        evaluations=None if tally.record is None else _evaluations(setup, tally.record, tally.nfev),
    )


def _evaluations(setup: Setup, record: Record, nfev: Array) -> Evaluations:
    extra = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, -1, 0), record.extra)
    used = lax.iota(jnp.int32, setup.record_size) < setup.n_known + nfev
    return Evaluations(
        setup.layout.unflatten(record.x.T),
        record.fun,
        record.violation,
        record.move,
        None,
        extra,
        used,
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
    # A hair lower, the best point comes first even among minima of the very same value.
    limits = jnp.finfo(best.value.dtype)
    hair = 2 * limits.eps * jnp.minimum(abs(best.value), limits.max) + limits.tiny
    minima = minima.including(search.best_x, best.replace(value=best.value - hair), search.box, 1)
    x, score = minima.in_order(setup.n_minima)
    x = setup.box.snap(x if setup.chart is None else setup.chart.outward(x))
    is_best = (lax.iota(jnp.int32, setup.n_minima) == 0) & (best.value < jnp.inf)
    x, values = select(is_best, (run.tally.best_x, best.value), (x, score.value))
    x = jnp.where(values < jnp.inf, x, jnp.nan)
    return LocalMinima(setup.layout.unflatten(x.T), values)


def presented(
    result: Result, policy: Policy, codec: Codec | None, notes: Sequence[Notes] = ()
) -> Result:
    """The result as the user gets it: with labels, names and Python's extras, and no padding."""
    shape, concrete = np.shape(result.fun), not is_traced(result)
    parts: dict[str, Any] = {"minima": result.minima, "evaluations": result.evaluations}
    for name, part in parts.items():
        if part is None:
            continue
        if concrete and not shape:
            used = part.used if isinstance(part, Evaluations) else np.isfinite(part.fun)
            part = jax.tree.map(lambda leaf, used=used: leaf[: int(used.sum())], part)
        if concrete and isinstance(part, Evaluations):
            part = in_words(part, policy.choices, notes)
        parts[name] = part if codec is None else part.replace(x=codec.decoded(part.x))
    if notes:
        result = result.replace(
            extra=stacked([own.extra for own in notes], shape) if shape else notes[0].extra,
            failure=next((own.failure for own in notes if own.failure), ""),
        )
    return result.replace(x=result.x if codec is None else codec.decoded(result.x), **parts)
