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
from jaxswarm.running.booking import book, count_before, n_archived, with_history, with_known
from jaxswarm.running.noise import Confirmation
from jaxswarm.running.projection import projected
from jaxswarm.running.records import CONFIRMATION, Record
from jaxswarm.running.result import Status
from jaxswarm.running.state import Batch, History, Run, Setup, Tally, stored
from jaxswarm.running.stopping import is_reached, is_valid, status_of

Evaluate = Callable[..., Evaluation]  # Of points, whether slopes are wanted, and perhaps keys.

# With equalities, a violation typical of the first swarm is forgiven at first. The slack falls as
# this power of what is left of this share of the budget (Takahama and Sakai's epsilon level).
_SLACK_POWER, _SLACK_SHARE = 6, 0.7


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
    counts_aside = zero if setup.shows & {"repeats", "loose"} else None
    tally = tally.replace(
        extra=setup.extra,
        aside=counts_aside,
        idle=zero if "repeats" in setup.shows else None,
        record=Record.blank(setup.record_size, box.least, setup.extra)
        if setup.record_size
        else None,
        confirmation=Confirmation.blank(tally.best_x, tally.best)
        if "noise" in setup.shows
        else None,
    )
    stream = Stream.from_words(*setup.seed).fold(row, run)
    search = view(setup, Run(stream, tally, None), tally.steps, 1)
    size = setup.policy.archive_size(search)
    archive = (
        Archive.empty(size, search.box.least, tally.best, n_archived(setup.sizes)) if size else None
    )
    tally, archive = with_known(setup, tally, archive)
    if earlier is not None:
        tally = select(earlier.nfev > 0, earlier, tally)
    memory = setup.policy.init(view(setup, Run(stream, tally, None, archive), tally.steps, 1))
    return reopen(setup, Run(stream, tally, stored(memory), archive))


def reopen(setup: Setup, run: Run) -> Run:
    """Judges afresh whether the search goes on, as its limits may have changed."""
    status = status_of(setup, run.tally, run.recalled)
    status = jnp.where(is_valid(setup), status, int(Status.INVALID_INPUT))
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
    points = _outward(setup, proposal.points, proposal.senses)
    column, live = lax.iota(jnp.int32, shape[1]), proposal.live
    wants_gradient = bool(setup.shows & SLOPES) and proposal.wants_gradient
    if setup.x0 is not None and (stage is None or stage.opens):
        starts, done = setup.x0.shape[1], tally.n_proposed
        given = column < starts - done
        points = jnp.where(given, take(setup.x0, jnp.where(given, done + column, 0)), points)
        live = None if live is None else live | given
        wants_gradient = wants_gradient is not False and wants_gradient & (done >= starts)
    left, confirms = setup.search_evals - tally.nfev, None
    if (confirmation := tally.confirmation) is not None:
        x, estimate = setup.policy.estimate(run.recalled, view(setup, run, tally.steps))
        x = jnp.where(confirmation.tried > 0, confirmation.x, _outward(setup, x, True))
        stops = is_reached(setup, estimate) | (tally.nfev - tally.improved_at >= setup.patience)
        begun = (confirmation.tried > 0) & (confirmation.tried < setup.confirming_evals)
        confirms = (left <= 0) | begun | (stops & (tally.nfev > confirmation.retry_at))
        wanted = jnp.where(left <= 0, setup.max_evals, setup.confirming_evals - confirmation.tried)
        left = jnp.where(confirms, jnp.minimum(wanted, setup.max_evals - tally.nfev), left)
        points, live = jnp.where(confirms, x, points), None if live is None else live | confirms
    left = jnp.where(tally.status == 0, left, 0)
    if live is None:
        live = column < left
    else:
        # Every step spends something, so that no policy can stall the loop. The very first
        # column stands as `x` until a value is finite, so it must be evaluated.
        live |= (column == 0) & (wants_gradient | ~live.any() | (tally.nfev == 0))
        live &= count_before(live) < left
    if wants_gradient is not False:
        live &= jnp.logical_not(wants_gradient) | (column == 0)
    return Batch(points, live, wants_gradient, proposal.tags, confirms)


def estimated(setup: Setup, run: Run) -> Array:
    """Under noise, the point that the policy thinks best."""
    x = setup.policy.estimate(run.recalled, view(setup, run, run.tally.steps))[0]
    return setup.box.snap(_outward(setup, x, True))


def improvise(setup: Setup, run: Run, busy: Array, count: Array) -> Array:
    """A point outside the policy's steps, beside the `busy` ones. Each `count` gives another."""
    search = view(setup, run, count, 2)
    point = setup.policy.improvise(
        run.recalled, search, jnp.where(jnp.isnan(busy), jnp.nan, setup.inward(busy))
    )
    return setup.box.snap(_outward(setup, point, False))


def absorb(
    setup: Setup, run: Run, batch: Batch, evaluation: Evaluation, stage: Stage | None = None
) -> tuple[Run, Decision | None]:
    """Books the values of a batch and tells the policy, or one stage of it."""
    run, score = book(setup, run, batch.points, batch.live, evaluation, move_of(setup, run, batch))
    return inform(setup, run, batch, evaluation, score, stage)


def move_of(setup: Setup, run: Run, batch: Batch) -> Any:
    """What a record says proposed these points."""
    move = setup.policy.choice(run.recalled) if setup.record_size else -1
    return move if batch.confirms is None else jnp.where(batch.confirms, CONFIRMATION, move)


def overhear(setup: Setup, run: Run, points: Array, evaluation: Evaluation, move: Array) -> Run:
    """Books points without telling the policy, which sees them in the best and in the archive."""
    run, _ = book(setup, run, points, jnp.ones(points.shape[1], bool), evaluation, move)
    return _judged(setup, run, setup.policy.choice(run.recalled))


def inform(
    setup: Setup,
    run: Run,
    batch: Batch,
    evaluation: Evaluation,
    score: Score,
    stage: Stage | None = None,
) -> tuple[Run, Decision | None]:
    """Ends a step whose points have been booked."""
    tally, points = run.tally, batch.points
    if (chart := setup.chart) is not None:
        points = chart.inward(points)
        slopes = jax.tree.map(lambda leaf: leaf * chart.slope(points[:, :1]), evaluation.slopes)
        evaluation = evaluation.replace(slopes=slopes)
    feedback = Feedback(points, batch.live, score, evaluation, batch.tags)
    news, tell = (run.recalled, feedback, view(setup, run, tally.steps)), stage and stage.tell
    memory, decision = (tell(*news), None) if tell else setup.policy.tell(*news)
    memory = stored(memory)
    if (old := tally.confirmation) is not None:
        x = setup.box.snap(batch.points[:, :1])
        blank = Confirmation.blank(x, tally.best).replace(retry_at=old.retry_at)
        memory, new = select(
            batch.confirms,
            (run.memory, old.added(x, score, batch.live, tally.nfev)),
            (memory, blank),
        )  # type: ignore[arg-type]
        tally = tally.replace(confirmation=new)
        if tally.extra is not None:  # The result is that of this point, not of the luckiest.
            extra = jax.tree.map(lambda leaf: leaf[..., 0], evaluation.extra)
            tally = tally.replace(extra=select(batch.confirms, extra, tally.extra))
    tally = tally.replace(
        steps=tally.steps + 1,
        njev=tally.njev + jnp.asarray(batch.wants_gradient, jnp.int32),
        aside=None if tally.aside is None else tally.aside - batch.live.sum(dtype=jnp.int32),
    )
    return _judged(
        setup, run.replace(tally=tally, memory=memory), setup.policy.choice(run.recalled)
    ), decision


def _judged(setup: Setup, run: Run, choice: Any) -> Run:
    tally = run.tally.replace(status=status_of(setup, run.tally, run.recalled))
    if tally.history is not None:
        tally = with_history(
            setup, tally, setup.policy.iterations(run.recalled, tally.steps), choice
        )
    return run.replace(tally=tally)


def _outward(setup: Setup, points: Array, unprojected: Any) -> Array:
    """A policy's points as the user's, within the box and on any linear equalities."""
    points, chart = points.astype(setup.box.dtype), setup.chart
    points = (
        setup.box.confine(points) if chart is None else chart.outward(chart.inner.confine(points))
    )
    if setup.planes is None or unprojected is True:
        return points
    return lax.cond(
        unprojected,
        lambda points: points,
        functools.partial(projected, setup.planes, setup.box),
        points,
    )


def keys_for(run: Run, live: Array) -> Array:
    """Two words for each column, which no other evaluation of the search gets."""
    counts = (run.tally.nfev + count_before(live)).astype(jnp.uint32)
    return jnp.stack([jnp.full_like(counts, run.stream.high ^ run.stream.low), counts])


def step(
    setup: Setup, run: Run, evaluate: Evaluate, stage: Stage | None = None
) -> tuple[Run, Decision | None]:
    """Ask, evaluate, tell."""
    batch = propose(setup, run, stage)
    keys = [keys_for(run, batch.live)] if "key" in setup.shows else []
    evaluation = evaluate(setup.box.snap(batch.points), batch.wants_gradient, *keys)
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
        tally = tally.replace(status=status_of(setup, tally, memory))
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
        best_x=setup.inward(tally.best_x),
        best=tally.best,
        nfev=tally.nfev,
        max_evals=setup.search_evals,
        idle=tally.idle,
        n_known=setup.n_known,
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
