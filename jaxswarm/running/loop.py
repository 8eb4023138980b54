"""The one loop. Every driver, and training too, is made of these pure functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxswarm.core.archive import Archive
from jaxswarm.core.evaluation import Evaluation
from jaxswarm.core.policy import SLOPES, Decision, Feedback, Search
from jaxswarm.core.score import Score, select, take
from jaxswarm.core.stages import Stage, Staging
from jaxswarm.core.stream import Stream
from jaxswarm.problem.precision import precision_faults
from jaxswarm.running.projection import projected
from jaxswarm.running.result import Status
from jaxswarm.running.state import Batch, History, Run, Setup, Tally, stored

Evaluate = Callable[[Array, Array | bool], Evaluation]

# With equalities, a violation typical of the first swarm is forgiven at first. The slack falls as
# this power of what is left of this share of the budget (Takahama and Sakai's epsilon level).
_SLACK_POWER, _SLACK_SHARE = 6, 0.7
_MOST_MASKED = 32  # Up to this length, a mask over all pairs or entries beats a loop or a scatter.


def start(setup: Setup, row: Any = 0, run: Any = 0, earlier: Tally | None = None) -> Run:
    """The search with this place in a batch. With `earlier`, a new swarm carries it on."""
    box, zero = setup.box, jnp.zeros((), jnp.int32)
    infinity = jnp.full((), jnp.inf, box.dtype)
    tally = Tally(
        best_x=box.least if setup.x0 is None or not setup.is_open else setup.x0[:, :1],
        best=Score(infinity, infinity if setup.constrained else None),
        steps=zero,
        nfev=zero,
        njev=zero,
        n_nonfinite=zero,
        improved_at=zero,
        status=zero,
        varied=jnp.bool_(False),
        first_violation=jnp.zeros_like(infinity) if "equalities" in setup.shows else None,
        history=History.blank(setup.history_size, box.dtype) if setup.history_size else None,
    )
    if (outline := setup.sizes.outline) is not None:
        count = setup.sizes.inequalities + setup.sizes.equalities
        unknown = jnp.full(outline.layout.dimension + count, jnp.nan, box.dtype)
        tally = tally.replace(scales=jnp.ones((count, 1), box.dtype), constraints=unknown)
    if earlier is not None:
        tally = select(earlier.nfev > 0, earlier, tally)
    stream = Stream.from_words(*setup.seed).fold(row, run)
    search = view(setup, Run(stream, tally, None), tally.steps, 1)
    size = setup.policy.archive_size(search)
    archive = Archive.empty(size, search.box.least, tally.best) if size else None
    memory = setup.policy.init(search.replace(archive=archive))
    return reopen(setup, Run(stream, tally, stored(memory), archive))


def reopen(setup: Setup, run: Run) -> Run:
    """Judges afresh whether the search goes on, as its limits may have changed."""
    status = _status(setup, run.tally, run.recalled)
    status = jnp.where(_is_valid(setup), status, int(Status.INVALID_INPUT))
    return run.replace(tally=run.tally.replace(status=status))


def propose(setup: Setup, run: Run, stage: Stage | None = None) -> Batch:
    """Asks the policy, or one stage of it, and holds the answer to the bounds, `x0` and budget."""
    tally, ask = run.tally, stage.ask if stage and stage.ask else setup.policy.ask
    proposal = ask(run.recalled, view(setup, run, tally.steps))
    shape, whole = proposal.points.shape, (setup.box.dimension, setup.policy.n_points)
    if shape != whole and (stage is None or shape[:-1] != whole[:1] or shape[-1] > whole[1]):
        raise ValueError(
            f"policy.ask must return points of shape (dimension, n_points) = {whole}, not {shape}"
        )
    points, chart = proposal.points.astype(setup.box.dtype), setup.chart
    points = (
        setup.box.confine(points) if chart is None else chart.outward(chart.inner.confine(points))
    )
    if setup.planes is not None:
        project = functools.partial(projected, setup.planes, setup.box)
        points = lax.cond(proposal.senses, lambda points: points, project, points)
    column, live = lax.iota(jnp.int32, shape[1]), proposal.live
    wants_gradient = bool(setup.shows & SLOPES) and proposal.wants_gradient
    if setup.x0 is not None and (stage is None or stage.opens):
        starts = setup.x0.shape[1]
        given = column < starts - tally.nfev
        points = jnp.where(given, take(setup.x0, jnp.where(given, tally.nfev + column, 0)), points)
        live = None if live is None else live | given
        wants_gradient = wants_gradient is not False and wants_gradient & (tally.nfev >= starts)
    left = jnp.where(tally.status == 0, setup.max_evals - tally.nfev, 0)
    if live is None:
        live = column < left
    else:
        # Every step spends something, so that no policy can stall the loop. The very first
        # column stands as `x` until a value is finite, so it must be evaluated.
        live |= (column == 0) & (wants_gradient | ~live.any() | (tally.nfev == 0))
        live &= _count_before(live) < left
    if wants_gradient is not False:
        live &= jnp.logical_not(wants_gradient) | (column == 0)
    return Batch(points, live, wants_gradient, proposal.tags)


def absorb(
    setup: Setup, run: Run, batch: Batch, evaluation: Evaluation, stage: Stage | None = None
) -> tuple[Run, Decision | None]:
    """Books the values of a batch and tells the policy, or one stage of it."""
    before, scales = run, run.tally.scales
    if (
        scales is not None
    ):  # They are set by the first points that count, so scores stay comparable.
        measure = functools.partial(_scales, evaluation, batch.live, setup.tolerance)
        scales = lax.cond(run.tally.best.violation == jnp.inf, measure, lambda: run.tally.scales)
    score = evaluation.score(setup.tolerance, batch.live, scales)
    points, archive = batch.points, run.archive
    if archive is not None:
        archive = archive.add(_inward(setup, setup.box.snap(points)), score, batch.live)
    run = run.replace(
        tally=_book(setup, run.tally.replace(scales=scales), batch, evaluation, score),
        archive=archive,
    )
    if (chart := setup.chart) is not None:
        points = chart.inward(points)
        slopes = jax.tree.map(lambda leaf: leaf * chart.slope(points[:, :1]), evaluation.slopes)
        evaluation = evaluation.replace(slopes=slopes)
    feedback = Feedback(points, batch.live, score, evaluation, batch.tags)
    news = run.recalled, feedback, view(setup, run, before.tally.steps)
    tell = stage and stage.tell
    memory, decision = (tell(*news), None) if tell else setup.policy.tell(*news)
    tally = run.tally.replace(status=_status(setup, run.tally, memory))
    if tally.history is not None:
        nit, choice = (
            setup.policy.iterations(memory, tally.steps),
            setup.policy.choice(run.recalled),
        )
        tally = tally.replace(history=_record(setup, tally, nit, choice))
    return run.replace(tally=tally, memory=stored(memory)), decision


def step(
    setup: Setup, run: Run, evaluate: Evaluate, stage: Stage | None = None
) -> tuple[Run, Decision | None]:
    """Ask, evaluate, tell."""
    batch = propose(setup, run, stage)
    evaluation = evaluate(setup.box.snap(batch.points), batch.wants_gradient)
    return absorb(setup, run, batch, evaluation, stage)


def staging(setup: Setup, run: Run, split: bool) -> Staging:
    return setup.policy.staging(view(setup, run, run.tally.steps), split)


def is_unsettled(run: Run, stage: Stage) -> Array:
    return jnp.bool_(False) if stage.unsettled is None else stage.unsettled(run.recalled)


def settle(setup: Setup, run: Run, stage: Stage) -> Run:
    """Does the rare work of a stage, if any is due."""
    if stage.settle is None:
        return run
    inputs = run.recalled, view(setup, run, run.tally.steps - 1)
    memory = lax.cond(is_unsettled(run, stage), stage.settle, lambda old, _: old, *inputs)
    tally = run.tally
    if setup.agreement is not None:  # The end of an attempt is booked here.
        tally = tally.replace(status=_status(setup, tally, memory))
    return run.replace(tally=tally, memory=stored(memory))


def advance(setup: Setup, run: Run, evaluate: Evaluate, steps: Any = None) -> Run:
    """Steps until the search stops, or has taken this many more steps."""
    (stage,), first = staging(setup, run, split=False).stages, run.tally.steps

    def goes_on(run: Run) -> Array:
        running = run.tally.status == 0
        return running if steps is None else running & (run.tally.steps - first < steps)

    def steps_on(run: Run) -> Run:
        def may_step(run: Run) -> Array:
            return goes_on(run) & ~is_unsettled(run, stage)

        return lax.while_loop(may_step, lambda run: step(setup, run, evaluate, stage)[0], run)

    if stage.settle is None:
        return steps_on(run)
    # With the rare work outside it, the inner loop carries only what steps change.
    return lax.while_loop(
        lambda run: goes_on(run) | is_unsettled(run, stage),
        lambda run: steps_on(settle(setup, run, stage)),
        run,
    )


def view(setup: Setup, run: Run, *place: Any) -> Search:
    """The search as a policy sees it, with the random stream of this step."""
    tally = run.tally
    search = Search(
        box=setup.box if setup.chart is None else setup.chart.inner,
        stream=run.stream.fold(*place),
        best_x=_inward(setup, tally.best_x),
        best=tally.best,
        nfev=tally.nfev,
        max_evals=setup.max_evals,
        tolerance=setup.tolerance,
        archive=run.archive,
        shows=setup.shows,
        n_points=setup.policy.n_points,
        n_starts=0 if setup.x0 is None else setup.x0.shape[1],
        sizes=setup.sizes,
        n_minima=setup.n_minima,
        wants_agreement=setup.agreement is not None,
    )
    if tally.first_violation is None:
        return search
    left = jnp.maximum(1 - search.progress / _SLACK_SHARE, 0)
    return search.replace(slack=tally.first_violation * left**_SLACK_POWER)


def _inward(setup: Setup, points: Array) -> Array:
    return points if setup.chart is None else setup.chart.inward(points)


def _count_before(live: Array) -> Array:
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
    if tolerance is not None:
        evaluation = evaluation.replace(equalities=abs(evaluation.equalities) + tolerance)
    sizes = jax.vmap(_typical)(jnp.where(live, abs(evaluation.signed), 0))[:, None]
    return jnp.where(sizes > 0, sizes, 1)


def _book(setup: Setup, tally: Tally, batch: Batch, evaluation: Evaluation, score: Score) -> Tally:
    winner = score.argbest()
    champion = score.take(winner)
    improved = champion.beats(tally.best)
    spent = batch.live.sum(dtype=jnp.int32)
    failures = (batch.live & (score.standing == jnp.inf)).sum(dtype=jnp.int32)
    point = setup.box.snap(take(batch.points, winner[None]))
    best = select(improved, champion, tally.best)
    worse, first_violation = best.beats(score), tally.first_violation
    if first_violation is not None and score.violation is not None:
        first_violation = jnp.where(first_violation > 0, first_violation, _typical(score.violation))
    constraints = tally.constraints
    if constraints is not None:
        found = take(jnp.concatenate([evaluation.constraints, evaluation.signed]), winner)
        constraints = jnp.where(improved, found, constraints)
    return tally.replace(
        constraints=constraints,
        best_x=jnp.where(improved | (tally.nfev == 0), point, tally.best_x),
        best=best,
        steps=tally.steps + 1,
        nfev=tally.nfev + spent,
        njev=tally.njev + jnp.asarray(batch.wants_gradient, jnp.int32),
        n_nonfinite=tally.n_nonfinite + failures,
        improved_at=jnp.where(improved, tally.nfev + spent, tally.improved_at),
        varied=tally.varied | (improved & (tally.nfev > 0)) | (batch.live & worse).any(),
        first_violation=first_violation,
    )


def _record(setup: Setup, tally: Tally, nit: Array, choice: Array | int) -> History:
    best, slot = tally.best, (tally.nfev - 1) // setup.history_stride
    value = best.value
    if best.violation is not None:
        value = jnp.where(best.violation == 0, value, jnp.inf)

    def put(old: Array, new: Array) -> Array:
        new = jnp.asarray(new, old.dtype)
        if len(old) <= _MOST_MASKED:
            return jnp.where(lax.iota(jnp.int32, len(old)) == slot, new, old)
        return old.at[slot].set(new, mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(put, tally.history, History(value, nit, jnp.asarray(choice)))


def _status(setup: Setup, tally: Tally, memory: Any) -> Array:
    reached = (tally.best.value <= setup.target) & (tally.best.value < jnp.inf)
    if tally.best.violation is not None:
        reached &= tally.best.violation == 0
    stalled = tally.nfev - tally.improved_at >= setup.patience
    if setup.x0 is not None:
        all_tried = tally.nfev >= setup.x0.shape[1]
        reached, stalled = reached & all_tried, stalled & all_tried
    minima = setup.policy.minima(memory)
    agreed = (
        minima is not None
        and setup.agreement is not None
        and minima.are_agreed(tally.best, setup.agreement)
    )
    status = jnp.int32(Status.RUNNING)
    for reason, holds in (
        (Status.PATIENCE, stalled),
        (Status.AGREEMENT, agreed),
        (Status.MAX_EVALS, tally.nfev >= setup.max_evals),
        (Status.TARGET, reached),
        (Status.REFUSED, setup.policy.refuses(memory)),
    ):
        status = jnp.where(holds, int(reason), status)
    return status


def _is_valid(setup: Setup) -> Array:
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
