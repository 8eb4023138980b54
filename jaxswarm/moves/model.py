"""A trust region on a surrogate, for when evaluations are dear."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxswarm.core.minima import Arrival
from jaxswarm.core.policy import Feedback, Proposal, Search
from jaxswarm.core.score import Score, select, take
from jaxswarm.moves import acquisition, common, surrogate
from jaxswarm.moves.acquisition import GAP, MINIMUM, SURVEY
from jaxswarm.moves.decades import Stretch
from jaxswarm.moves.linalg import diagonal, inverse, product
from jaxswarm.moves.move import Move, Report

ARCHIVE_SIZE, MOST_DIMENSIONS = 256, 30
_MOST_RADIUS, _MOST_ELONGATION = 0.7, 3e3
_POOR_MISFIT, _SLOW_SHRINKING = 0.5, 0.25  # The second is a power of the usual factor.
_BLIND_DARING = 1e3  # So that only distance from the known points counts.
# Odds that a further point fills a gap, and the added odds that it surveys.
_FURTHER_GAPS, _FURTHER_SURVEYS = 0.3, 0.1
_BESIDE = (0.5, 2.5)  # The radius of a further point, over the region's.


class Habits(NamedTuple):
    """Chosen on generated problems. Radii are in widths of the box."""

    first_radius: float = 0.15  # Times the root of the dimension.
    grow: float = 1.8  # Of the radius over the step, after a step that went as predicted,
    keep: float = 1.0  # after a poor gain,
    shrink: float = 0.6  # and over the radius, after a failure.
    fastest_shrink: float = 0.3
    near_radii: float = 3.0  # It shrinks slowly until a linear model's points are this near.
    gap_after: float = 1.0  # Failures in a row.
    gap_daring: float = 5.0
    daring: float = 0.1
    survey_odds: float = 0.3  # At first, for a model that predicts nothing; they fall to 0
    survey_share: float = 0.5  # by this share of the budget.
    survey_daring: float = 1.0
    metric_rate: float = 0.8  # Over the dimension.
    stall_radius: float = 1e-3  # Below it, an attempt with a poor model gives way to another.


HABITS = Habits()
# Problems with integers or labels are mostly rough, so it pays to stay wide for longer.
MIXED_HABITS = Habits(
    gap_after=2.0,
    shrink=0.92,
    fastest_shrink=0.85,
    survey_odds=1.5,
    survey_share=0.7,
    survey_daring=2.5,
)


def _habits(search: Search) -> Habits:
    return MIXED_HABITS if "integers" in search.shows else HABITS


class Region(struct.PyTreeNode):
    """One attempt. The centre is a point of the search; all else is in the stretch."""

    centre: Array
    score: Score
    stretch: Stretch
    radius: Array
    metric: Array  # It measures lengths by the curvature so far, so valleys get long regions.
    failures: Array
    gain: Array
    age: Array
    restarts: Array
    previous: tuple[Array, Array]
    finished: Array
    standing: Array  # Of the best point that it knows of.


class Notes(NamedTuple):
    """What `ask` learned from its surrogate, for `tell`. Each has a last axis of columns."""

    kind: Array
    expected: Array
    metric: Array
    sparse: Array
    misfit: Array
    centre: Array  # Under noise, the point that the model thinks best, and its value.
    value: Array


class ModelMove(Move):
    """Steps to the minimum of a surrogate within a radius that follows its success.

    Failures alternate with points that fill a gap, as in Powell's (2006) NEWUOA. Early on, a poor
    model also surveys the whole box by a lower confidence bound. A step is one point, or a swarm
    if the policy was given `n_particles`.
    """

    needs: ClassVar[frozenset[str]] = frozenset({"dear"})

    def archive_size(self, search: Search) -> int:
        return ARCHIVE_SIZE

    def init(self, search: Search) -> Region:
        box, zero, unscored = search.box, jnp.int32(0), search.best.worst()
        nought = jnp.zeros((), box.dtype)
        return Region(
            centre=search.best_x,
            score=unscored,
            stretch=Stretch.none(box),
            radius=nought + _habits(search).first_radius * box.dimension**0.5,
            metric=jnp.eye(box.dimension, dtype=box.dtype),
            failures=zero,
            gain=nought,
            age=zero,
            restarts=zero,
            previous=(unscored.value, zero),
            finished=jnp.bool_(True),
            standing=unscored.value,
        )

    def enter(self, old: Region, search: Search, others: Mapping[str, Any]) -> Region:
        # Under noise a better value is mostly luck, and the model finds its own best point.
        overtaken = search.best.standing != old.standing
        overtaken &= "noise" not in search.shows or old.restarts == 0
        new = self.init(search).replace(
            score=select(overtaken, search.best, search.best.worst()),
            stretch=Stretch.drawn(search, blind=False),
            restarts=old.restarts + 1,
            previous=(old.score.value, old.age),
            finished=jnp.bool_(False),
            standing=search.best.standing,
        )
        moved = old.replace(centre=search.best_x, score=search.best, standing=search.best.standing)
        return select(old.finished, new, select(overtaken, moved, old))

    def ask(self, region: Region, search: Search) -> Proposal:
        count = search.n_points if "wide steps" in search.shows else 1
        return proposed(region, search, count, jnp.full_like(region.centre, jnp.nan))

    def tell(self, region: Region, feedback: Feedback, search: Search) -> Region:
        box, winner = search.box, feedback.score.argbest()
        notes: Notes = Notes(*(take(leaf, winner) for leaf in feedback.tags))
        x, score = box.snap(take(feedback.points, winner[None])), feedback.score.take(winner)
        if "noise" in search.shows:
            region = region.replace(
                centre=notes.centre[:, None], score=region.score.replace(value=notes.value)
            )
        stretched = [region.stretch.inward(box, each) for each in (region.centre, x)]
        frame = surrogate.Frame(box, stretched[0], region.metric, 0)
        length = jnp.sqrt(frame.products(stretched[1], stretched[1])[2][0])
        better, gain = score.beats(region.score), region.score.value - score.value
        seeks = (notes.kind == MINIMUM) & (region.score.value < jnp.inf)
        resized = _resized(region, x, length, better, gain, notes, search)
        leapt = better & (notes.kind == SURVEY)
        radius = jnp.where(
            seeks, resized, jnp.where(leapt, self.init(search).radius, region.radius)
        )
        radius = jnp.minimum(radius, _MOST_RADIUS * box.dimension**0.5)

        value = jnp.where(better, score.value, region.score.value)
        hope = jnp.maximum(jnp.maximum(abs(notes.expected), abs(gain)), region.gain)
        spent = seeks & (notes.sparse == 0) & common.is_spent(hope / 4, value, search)
        stalled = (radius < _habits(search).stall_radius) & (notes.misfit > _POOR_MISFIT)
        stalled &= region.failures > box.dimension
        # Late in the budget, polishing is worth more than a new start.
        stalled &= search.max_evals - search.nfev > region.age
        unresolved = radius < 10 * float(jnp.finfo(box.dtype).eps) ** 0.75
        led = common.found_best(feedback, search)
        return region.replace(
            centre=jnp.where(better, x, region.centre),
            score=select(better, score, region.score),
            radius=radius,
            metric=notes.metric,
            failures=jnp.where(better, 0, region.failures + (notes.kind != SURVEY)),
            gain=jnp.where(better & (gain < jnp.inf), abs(gain), region.gain / 2),
            age=region.age + feedback.live.sum(dtype=jnp.int32),
            finished=unresolved | ((spent | stalled) & ("noise" not in search.shows)),
            standing=jnp.where(led, search.best.standing, region.standing),
        )

    def finished(self, region: Region) -> Array:
        return region.finished

    def arrival(self, region: Region, search: Search) -> Arrival:
        return Arrival(region.centre, region.score, region.radius < _habits(search).stall_radius)

    def estimate(self, region: Region, search: Search) -> tuple[Array, Score]:
        return region.centre, region.score

    def report(self, region: Region, search: Search) -> Report:
        own = region.failures / 5, region.score.value < region.previous[0], 0.0
        return Report(
            region.radius,
            region.gain,
            region.score.value,
            region.age,
            region.restarts,
            own,
            region.previous,
        )


def _resized(
    region: Region,
    x: Array,
    length: Array,
    better: Array,
    gain: Array,
    notes: Notes,
    search: Search,
) -> Array:
    """The radius after a step of this length toward the model's minimum."""
    habits, radius, integral = _habits(search), region.radius, search.box.integral
    fitting = jnp.where(gain > -notes.expected / 2, habits.grow, habits.keep) * length
    shrink = habits.shrink ** jnp.where(notes.sparse > 0, _SLOW_SHRINKING, 1)
    shrunk = shrink * jnp.minimum(radius, 3 * length)
    resized = jnp.maximum(jnp.where(better, fitting, shrunk), habits.fastest_shrink * radius)
    if integral is None:
        return resized
    # A change of an integer says little about the real variables.
    halfway = jnp.sqrt(radius * jnp.minimum(resized, radius * habits.grow))
    return jnp.where((integral & (x != region.centre)).any(), halfway, resized)


def improvised(region: Region | None, search: Search, busy: Array) -> Array:
    """A point beside those that are under way. Without a region it makes one about the best."""
    assert search.archive is not None
    best = ModelMove().init(search).replace(score=search.best)
    if region is None:
        frame = surrogate.Frame(search.box, search.best_x, best.metric, 0)
        distances = jnp.where(
            search.archive.filled, frame.distances(search.best_x, search.archive.points)[0], jnp.inf
        )
        near = jnp.sort(jnp.where(distances > 0, distances, jnp.inf))[search.box.dimension]
        region = best.replace(radius=jnp.minimum(near, best.radius))
    leads = search.best.standing != region.standing
    region = select(leads, region.replace(centre=best.centre, score=best.score), region)
    return proposed(region, search, 1, busy, first_is_own=False).points


def proposed(
    region: Region, search: Search, count: int, busy: Array, first_is_own: bool = True
) -> Proposal:
    box, stretch, noisy = search.box, region.stretch, "noise" in search.shows
    assert search.archive is not None
    archive = search.archive.replace(points=stretch.inward(box, search.archive.points))
    # An attempt that has no point yet starts where the model of the best one sees most promise.
    unplaced = region.score.value == jnp.inf
    centre, score = select(unplaced, (search.best_x, search.best), (region.centre, region.score))
    model = surrogate.fitted(box, archive, stretch.inward(box, centre), score, region.metric, noisy)
    spread = product(inverse(product(region.metric.T, region.metric)), region.metric.T)
    n_known, free = (model.distances < jnp.inf).sum(), (box.least < box.most).sum(dtype=jnp.int32)
    habits = _habits(search)
    sparse = take(model.distances, jnp.maximum(free - 1, 0)) > habits.near_radii * region.radius
    odds = habits.survey_odds * jnp.minimum(model.misfit, 1) ** 0.5
    odds *= 1 - search.progress / habits.survey_share

    def one(busy: Array, index: Array) -> tuple[Array, tuple[Array, ...]]:
        own = search.replace(stream=search.stream.fold(index), archive=archive)
        further = (index > 0) | (not first_is_own)
        surveys, fills = own.stream.uniform("kind", (2,))
        is_gap_due = (region.failures + 1) % (1 + jnp.round(habits.gap_after)) == 0
        gap = jnp.where(further, fills < _FURTHER_GAPS, is_gap_due)
        kind = jnp.where(gap, GAP, jnp.int32(MINIMUM))
        kind = jnp.where(surveys < odds + _FURTHER_SURVEYS * further, SURVEY, kind)
        kind = jnp.where(unplaced, SURVEY, jnp.where(n_known < free, GAP, kind))
        daring = jnp.where(kind == GAP, habits.gap_daring, habits.survey_daring)
        daring = jnp.where(kind == MINIMUM, habits.daring, daring)
        daring = jnp.where(unplaced | (n_known < free), _BLIND_DARING, daring).astype(box.dtype)
        radius = region.radius * jnp.where(further, common.log_uniform(own, "beside", *_BESIDE), 1)
        x, expected = acquisition.chosen(
            model, spread, acquisition.Wish(kind, radius, daring, busy), own
        )
        x = jnp.where(score.value < jnp.inf, x, own.sample("blind", 1))
        return jnp.where(common.columns(busy.shape[1]) == index, x, busy), (x[:, 0], kind, expected)

    busy = jnp.concatenate(
        [jnp.full((box.dimension, count), jnp.nan, box.dtype), stretch.inward(box, busy)], 1
    )
    points, kinds, expected = lax.scan(one, busy, common.columns(count))[1]
    value = score.value
    if noisy:
        known = jnp.concatenate([model.frame.centre, model.points], 1)
        predicted = model.predict(known)
        changes = jnp.where((predicted[1:] <= 0).all(0), predicted[0], jnp.inf)
        leader = lax.argmin(changes, 0, jnp.int32)
        centre = box.snap(stretch.outward(box, take(known, leader[None])))
        value = jnp.where(
            leader > 0,
            take(archive.score.value, _place(archive.points, take(known, leader[None]))),
            value,
        )
    rate = habits.metric_rate / box.dimension * (n_known > 2 * free)
    metric = _adapted(region.metric, spread, model, rate)
    shared = metric, sparse.astype(box.dtype), model.misfit, centre[:, 0], value
    notes = Notes(kinds, expected, *(jnp.repeat(each[..., None], count, -1) for each in shared))
    return Proposal(stretch.outward(box, points.T), tags=notes)


def _place(points: Array, point: Array) -> Array:
    return lax.argmax((points == point).all(0), 0, jnp.int32)


def _adapted(metric: Array, spread: Array, model: surrogate.Surrogate, rate: Array) -> Array:
    """M <- (I + rate H^2 / |H^2|) M, for the Hessian H in M's terms, as far as it is trusted."""
    hessian = product(
        spread.T, product(acquisition.curvature(model, model.frame.centre)[1], spread)
    )
    hessian /= abs(hessian).max()
    square = product(hessian, hessian)
    rate *= jnp.maximum(1 - model.misfit, 0)
    new = metric + rate * product(square / jnp.sqrt((square * square).sum()), metric)
    # The region's axes keep their mean square.
    new *= jnp.sqrt(diagonal(inverse(product(new.T, new))).mean())
    return jnp.where(abs(new).max() < _MOST_ELONGATION, new, metric)
