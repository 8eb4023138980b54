"""Enters evaluations in a search's tally, archive and record, whoever proposed their points."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxswarm.core.archive import Archive
from jaxswarm.core.evaluation import Evaluation, Sizes
from jaxswarm.core.score import Score, select, take
from jaxswarm.running.records import KNOWN, Record
from jaxswarm.running.state import History, Run, Setup, Tally

_MOST_MASKED = 32  # Up to this length, a mask over all pairs or entries beats a loop or a scatter.
_MOST_ARCHIVED = 24  # Constraints. Of more, the archive keeps the largest alone.


def book(
    setup: Setup, run: Run, points: Array, live: Array, evaluation: Evaluation, move: Any
) -> tuple[Run, Score]:
    """The search with these points, and their scores. Those that were `free` cost no budget."""
    tally, points = run.tally, setup.box.snap(points)
    if (
        tally.scales is not None
    ):  # They are set by the first points that count, so scores stay comparable.
        measure = functools.partial(_scales, evaluation, live, setup.tolerance)
        unset = (tally.best.violation == jnp.inf) | (tally.nfev == 0)
        tally = tally.replace(scales=lax.cond(unset, measure, lambda: run.tally.scales))
    score, archive = evaluation.score(setup.tolerance, live, tally.scales), run.archive
    charged = live if evaluation.free is None else live & (evaluation.free == 0)
    if archive is not None:
        constraints = None if archive.constraints is None else _archived(setup, evaluation, tally)
        archive = archive.add(setup.inward(points), score, charged, constraints)
    if tally.record is not None:
        violation = evaluation.violation(setup.tolerance)
        violation = jnp.zeros_like(score.value) if violation is None else violation
        places = jnp.where(
            charged, setup.n_known + tally.nfev + count_before(charged), setup.record_size
        )
        new = Record(
            points,
            evaluation.value,
            violation,
            jnp.full(live.shape, move, jnp.int32),
            evaluation.extra,
        )
        tally = tally.replace(record=tally.record.written(places, new))
    return run.replace(
        tally=_tallied(tally, points, live, charged, evaluation, score), archive=archive
    ), score


def with_known(setup: Setup, tally: Tally, archive: Archive | None) -> tuple[Tally, Archive | None]:
    """A new search's tally and archive, with the points that the user knew."""
    if setup.known is None:
        return tally, archive
    (points, given), every = setup.known, jnp.ones(setup.n_known, bool)
    violation = jnp.zeros_like(given.value) if given.violation is None else given.violation
    if given.violation is None and setup.constrained:
        raise ValueError(
            "known needs violations where fun returns constraints: pass an earlier result's "
            "evaluations"
        )
    score = Evaluation(
        given.value, inequalities=violation[None] if setup.constrained else None
    ).score(None, every)
    if not setup.constrained:  # A Python objective has yet to show its own constraints.
        score = select(violation == 0, score, score.worst())
    winner = score.argbest()
    tally = tally.replace(best_x=take(jnp.asarray(points), winner[None]), best=score.take(winner))
    if archive is not None:
        # All that is known of their constraints is whether they hold.
        sides = archive.constraints
        sides = (
            None if sides is None else jnp.where(violation > 0, 1, -jnp.ones_like(sides[:, :1]) / 2)
        )
        archive = archive.add(setup.inward(points), score, every, sides)
    if tally.record is not None:
        extra = jax.tree.map(lambda leaf: leaf[..., : setup.n_known], tally.record.extra)
        new = Record(
            points, given.value, violation, jnp.full(setup.n_known, KNOWN, jnp.int32), extra
        )
        tally = tally.replace(record=tally.record.written(lax.iota(jnp.int32, setup.n_known), new))
    return tally, archive


def n_archived(sizes: Sizes) -> int:
    count = sizes.inequalities + 2 * sizes.equalities
    return count if count <= _MOST_ARCHIVED else 1


def _archived(setup: Setup, evaluation: Evaluation, tally: Tally) -> Array:
    """The constraints as scaled inequalities, two for an equality."""
    assert tally.scales is not None
    scales, count = tally.scales, setup.sizes.inequalities
    sides = [evaluation.inequalities / scales[:count]]
    if evaluation.equalities is not None:
        sides += [
            (sign * evaluation.equalities - setup.tolerance) / scales[count:] for sign in (1, -1)
        ]
    rows = jnp.concatenate(sides)
    return rows if len(rows) == n_archived(setup.sizes) else rows.max(0, keepdims=True)


def count_before(live: Array) -> Array:
    if len(live) > _MOST_MASKED:
        return jnp.cumsum(live, dtype=jnp.int32) - live
    column = lax.iota(jnp.int32, len(live))
    return ((column[:, None] < column) & live[:, None]).sum(0, dtype=jnp.int32)


def _typical(violation: Array) -> Array:
    """The geometric mean of the violations, which a few huge ones cannot sway; 0 if none."""
    counts = (violation > 0) & (violation < jnp.inf)
    mean = jnp.log(jnp.where(counts, violation, 1)).sum() / counts.sum(dtype=violation.dtype)
    return jnp.where(counts.any(), jnp.exp(mean), 0)


def _scales(evaluation: Evaluation, live: Array, tolerance: Array | None) -> Array:
    """Each constraint's typical size, so that its units do not matter; 1 if that is not known."""
    if evaluation.equalities is not None:
        evaluation = evaluation.replace(equalities=abs(evaluation.equalities) + tolerance)
    sizes = jax.vmap(_typical)(jnp.where(live, abs(evaluation.signed), 0))[:, None]
    return jnp.where(sizes > 0, sizes, 1)


def _tallied(
    tally: Tally, points: Array, live: Array, charged: Array, evaluation: Evaluation, score: Score
) -> Tally:
    winner = score.argbest()
    champion = score.take(winner)
    improved = champion.beats(tally.best)
    first = (tally.nfev == 0) & (tally.best.standing == jnp.inf)
    spent = charged.sum(dtype=jnp.int32)
    best = select(improved, champion, tally.best)
    worse, first_violation = best.beats(score), tally.first_violation
    if first_violation is not None and score.violation is not None:
        first_violation = jnp.where(first_violation > 0, first_violation, _typical(score.violation))
    if tally.constraints is not None:
        found = take(jnp.concatenate([evaluation.constraints, evaluation.signed]), winner)
        tally = tally.replace(constraints=jnp.where(improved, found, tally.constraints))
    extra = jax.tree.map(lambda leaf: take(leaf, winner), evaluation.extra)
    return tally.replace(
        best_x=jnp.where(improved | first, take(points, winner[None]), tally.best_x),
        best=best,
        nfev=tally.nfev + spent,
        n_nonfinite=tally.n_nonfinite
        + (charged & (score.standing == jnp.inf)).sum(dtype=jnp.int32),
        improved_at=jnp.where(improved, tally.nfev + spent, tally.improved_at),
        varied=tally.varied | (improved & ~first) | (live & worse).any(),
        first_violation=first_violation,
        extra=select(improved, extra, tally.extra),
        aside=None if tally.aside is None else tally.aside + spent,
        idle=None if tally.idle is None else jnp.where(spent > 0, 0, tally.idle + 1),
    )


def with_history(setup: Setup, tally: Tally, nit: Array, choice: Array | int) -> Tally:
    slot = jnp.clip((tally.nfev - 1) // setup.history_stride, 0, setup.history_size - 1)
    value = tally.best.feasible_value

    def put(old: Array, new: Array) -> Array:
        new = jnp.asarray(new, old.dtype)
        if len(old) <= _MOST_MASKED:
            return jnp.where(lax.iota(jnp.int32, len(old)) == slot, new, old)
        return old.at[slot].set(new, mode="promise_in_bounds", wrap_negative_indices=False)

    return tally.replace(
        history=jax.tree.map(put, tally.history, History(value, nit, jnp.asarray(choice)))
    )
