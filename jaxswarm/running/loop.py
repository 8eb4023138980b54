"""The one loop. Every driver, and training too, is made of these pure functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxswarm.core.policy import Decision, Feedback, Search
from jaxswarm.core.score import Score, select, take
from jaxswarm.core.stream import Stream
from jaxswarm.problem.bounds import precision_faults
from jaxswarm.problem.traced import Evaluation
from jaxswarm.running.result import Result, Status, Timeline
from jaxswarm.running.state import Batch, History, Run, Setup, Tally

Evaluate = Callable[[Array, Array], Evaluation]

# With equalities, a violation typical of the first swarm is forgiven at first. The slack falls as
# this power of what is left of this share of the budget (Takahama and Sakai's epsilon level).
_SLACK_POWER, _SLACK_SHARE = 6, 0.7


def start(setup: Setup, row: Any = 0, run: Any = 0, earlier: Tally | None = None) -> Run:
    """The search with this place in a batch. With `earlier`, a new swarm carries it on."""
    box, zero = setup.box, jnp.zeros((), jnp.int32)
    infinity = jnp.full((), jnp.inf, box.dtype)
    tally = Tally(
        best_x=box.least,
        best=Score(infinity, infinity if setup.constrained else None),
        steps=zero,
        nfev=zero,
        njev=zero,
        n_nonfinite=zero,
        improved_at=zero,
        status=zero,
        first_violation=jnp.zeros_like(infinity) if setup.has_equality else None,
        history=History.blank(setup.history_size, box.dtype) if setup.history_size else None,
    )
    if earlier is not None:
        tally = select(earlier.nfev > 0, earlier, tally)
    stream = Stream.from_words(*setup.seed).fold(row, run)
    search = _view(setup, stream.fold(tally.steps, 1), tally)
    return reopen(setup, Run(stream, tally, _strongly_typed(setup.policy.init(search))))


def reopen(setup: Setup, run: Run) -> Run:
    """Judges afresh whether the search goes on, as its limits may have changed."""
    status = _status(setup, run.tally, run.memory)
    status = jnp.where(_is_valid(setup), status, int(Status.INVALID_INPUT))
    return run.replace(tally=run.tally.replace(status=status))


def propose(setup: Setup, run: Run) -> Batch:
    """Asks the policy, and holds its answer to the bounds, `x0` and the budget."""
    tally, count = run.tally, setup.policy.n_points
    proposal = setup.policy.ask(run.memory, _view(setup, run.stream.fold(tally.steps), tally))
    chex.assert_shape(
        proposal.points,
        (setup.box.dimension, count),
        custom_message="policy.ask must return points of shape (dimension, n_points)",
        exception_type=ValueError,
    )
    points = setup.box.confine(proposal.points.astype(setup.box.dtype))
    column = lax.iota(jnp.int32, count)
    wants_gradient = jnp.logical_and(proposal.wants_gradient, setup.has_gradient)
    live = proposal.live
    if setup.x0 is not None:
        starts = setup.x0.shape[1]
        given = column < starts - tally.nfev
        points = jnp.where(given, take(setup.x0, jnp.where(given, tally.nfev + column, 0)), points)
        live = None if live is None else live | given
        wants_gradient &= tally.nfev >= starts
    left = jnp.where(tally.status == 0, setup.max_evals - tally.nfev, 0)
    if live is None:
        live = column < left
    else:
        # Every step spends something, so that no policy can stall the loop. The very first
        # column stands as `x` until a value is finite, so it must be evaluated.
        live |= (column == 0) & (wants_gradient | ~live.any() | (tally.nfev == 0))
        live &= ((column[:, None] < column) & live[:, None]).sum(0, dtype=jnp.int32) < left
    if setup.has_gradient:
        live &= ~wants_gradient | (column == 0)
    return Batch(points, live, wants_gradient)


def absorb(
    setup: Setup, run: Run, batch: Batch, evaluation: Evaluation
) -> tuple[Run, Decision | None]:
    """Books the values of a batch and tells the policy."""
    usable = batch.live & jnp.isfinite(evaluation.value)
    if evaluation.violation is not None:
        usable &= jnp.isfinite(evaluation.violation)
    score = Score(evaluation.value, evaluation.violation)
    score = select(usable, score, score.worst())
    tally = _book(setup, run.tally, batch, score)
    feedback = Feedback(batch.points, batch.live, score, evaluation.gradient, evaluation.features)
    search = _view(setup, run.stream.fold(run.tally.steps), tally)
    memory, decision = setup.policy.tell(run.memory, feedback, search)
    tally = tally.replace(status=_status(setup, tally, memory))
    if tally.history is not None:
        nit, choice = setup.policy.iterations(memory, tally.steps), setup.policy.choice(run.memory)
        tally = tally.replace(history=_record(setup, tally, nit, choice))
    return Run(run.stream, tally, _strongly_typed(memory)), decision


def step(setup: Setup, run: Run, evaluate: Evaluate) -> tuple[Run, Decision | None]:
    """Ask, evaluate, tell."""
    batch = propose(setup, run)
    return absorb(setup, run, batch, evaluate(setup.box.snap(batch.points), batch.wants_gradient))


def advance(setup: Setup, run: Run, evaluate: Evaluate, until_step: Any = None) -> Run:
    """Steps until the search stops, or has taken `until_step` steps in all."""

    def goes_on(run: Run) -> Array:
        running = run.tally.status == 0
        return running if until_step is None else running & (run.tally.steps < until_step)

    return lax.while_loop(goes_on, lambda run: step(setup, run, evaluate)[0], run)


def conclude(setup: Setup, run: Run) -> Result:
    """The result so far."""
    tally, best = run.tally, run.tally.best
    violation = jnp.zeros_like(best.value) if best.violation is None else best.violation
    failure = jnp.where(best.value == jnp.inf, int(Status.NO_FINITE_VALUE), int(Status.INFEASIBLE))
    ran_out = (tally.status == int(Status.MAX_EVALS)) | (tally.status == int(Status.PATIENCE))
    failed = ran_out & ((best.value == jnp.inf) | (violation > 0))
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
        nit=setup.policy.iterations(run.memory, tally.steps),
        status=jnp.where(failed, failure, tally.status).astype(jnp.int32),
        violation=violation,
        n_nonfinite=tally.n_nonfinite,
        history=history,
        timeline=timeline,
    )


def _view(setup: Setup, stream: Stream, tally: Tally) -> Search:
    search = Search(
        box=setup.box,
        stream=stream,
        best_x=tally.best_x,
        best=tally.best,
        nfev=tally.nfev,
        max_evals=setup.max_evals,
        has_gradient=setup.has_gradient,
    )
    if tally.first_violation is None:
        return search
    left = jnp.maximum(1 - search.progress / _SLACK_SHARE, 0)
    return search.replace(slack=tally.first_violation * left**_SLACK_POWER)


def _typical(violation: Array) -> Array:
    """The geometric mean of the violations, which a few huge ones cannot sway; 0 if none."""
    counts = (violation > 0) & (violation < jnp.inf)
    mean = jnp.log(jnp.where(counts, violation, 1)).sum() / counts.sum(dtype=violation.dtype)
    return jnp.where(counts.any(), jnp.exp(mean), 0)


def _book(setup: Setup, tally: Tally, batch: Batch, score: Score) -> Tally:
    winner = score.argbest()
    champion = score.take(winner)
    improved = champion.beats(tally.best)
    spent = batch.live.sum(dtype=jnp.int32)
    failures = (batch.live & (score.value == jnp.inf)).sum(dtype=jnp.int32)
    point = setup.box.snap(lax.dynamic_slice_in_dim(batch.points, winner, 1, 1))
    first_violation = tally.first_violation
    if first_violation is not None and score.violation is not None:
        first_violation = jnp.where(first_violation > 0, first_violation, _typical(score.violation))
    return tally.replace(
        best_x=jnp.where(improved | (tally.nfev == 0), point, tally.best_x),
        best=select(improved, champion, tally.best),
        steps=tally.steps + 1,
        nfev=tally.nfev + spent,
        njev=tally.njev + batch.wants_gradient.astype(jnp.int32),
        n_nonfinite=tally.n_nonfinite + failures,
        improved_at=jnp.where(improved, tally.nfev + spent, tally.improved_at),
        first_violation=first_violation,
    )


def _record(setup: Setup, tally: Tally, nit: Array, choice: Array | int) -> History:
    best, slot = tally.best, (tally.nfev - 1) // setup.history_stride
    value = best.value
    if best.violation is not None:
        value = jnp.where(best.violation == 0, value, jnp.inf)
    return jax.tree.map(
        lambda old, new: lax.dynamic_update_index_in_dim(old, jnp.asarray(new, old.dtype), slot, 0),
        tally.history,
        History(value, nit, jnp.asarray(choice)),
    )


def _status(setup: Setup, tally: Tally, memory: Any) -> Array:
    reached = (tally.best.value <= setup.target) & (tally.best.value < jnp.inf)
    if tally.best.violation is not None:
        reached &= tally.best.violation == 0
    stalled = tally.nfev - tally.improved_at >= setup.patience
    if setup.x0 is not None:
        all_tried = tally.nfev >= setup.x0.shape[1]
        reached, stalled = reached & all_tried, stalled & all_tried
    status = jnp.int32(Status.RUNNING)
    for reason, holds in (
        (Status.PATIENCE, stalled),
        (Status.MAX_EVALS, tally.nfev >= setup.max_evals),
        (Status.TARGET, reached),
        (Status.REFUSED, setup.policy.refuses(memory)),
    ):
        status = jnp.where(holds, int(reason), status)
    return status


def _is_valid(setup: Setup) -> Array:
    box = setup.box
    whole = jnp.zeros(box.least.shape, bool) if box.integral is None else box.integral
    overflows, inexact, coarse = precision_faults(box.least, box.most, whole, box.dtype)
    valid = ((box.least <= box.most) & ~(overflows | inexact | coarse)).all() & setup.valid
    if setup.x0 is not None:
        valid &= (box.snap(jnp.clip(setup.x0, box.least, box.most)) == setup.x0).all()
    return valid & (setup.max_evals > 0) & (setup.patience > 0) & ~jnp.isnan(setup.target)


def _strongly_typed(tree: Any) -> Any:
    # A Python number in a policy's memory would otherwise compile the loop a second time.
    return jax.tree.map(lambda leaf: jnp.asarray(leaf, jnp.result_type(leaf)), tree)
