"""What the methods that model several outputs share: starts, slopes, and the end of an attempt.

A method sees one point at a time, with its outputs and their Jacobian, and names the next point.
Steps and slopes are in widths of the box, in the attempt's own stretch of it.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Self

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxswarm.core.evaluation import Evaluation, Slopes
from jaxswarm.core.minima import USUAL_AGREEMENT, Arrival
from jaxswarm.core.policy import Feedback, Proposal, Search, static
from jaxswarm.core.score import Score, select, take
from jaxswarm.moves import common, differences, starts
from jaxswarm.moves.decades import Stretch
from jaxswarm.moves.move import Move, Report

# It compares candidates for a start, takes differences at a point, or tries a point.
_SCOUTING, _SENSING, _TRYING = range(3)


class Point(NamedTuple):
    x: Array  # (dimension, 1)
    score: Score
    outputs: Array
    jacobian: Array  # (dimension, outputs). With differences, that of the last accepted point.


class Verdict(NamedTuple):
    """What a method makes of a point."""

    x: Array  # Where it stands.
    score: Score
    target: Array  # What to try next.
    slope: Array  # Of the value where it stands.
    converged: Array
    gives_up: Array
    convincing: Any = USUAL_AGREEMENT  # These two are as in `Arrival`.
    leeway: Any = 0


class Walk(struct.PyTreeNode):
    """One attempt."""

    method: Any
    start: starts.Start
    stretch: Stretch
    phase: Array
    count: Array  # Swarms left to scout, or differences taken.
    trial: Array
    trial_score: Score
    outputs: Any  # At the trial. These two are kept only for differences.
    jacobian: Any
    x: Array  # Where it stands, as a point of the search.
    score: Score
    first_value: Array
    size: Array
    gain: Array
    age: Array
    restarts: Array
    previous: tuple[Array, Array]
    finished: Array
    converged: Array
    convincing: Array
    leeway: Array
    descended_to: Array  # The last best value that it found or started from.


class WalkMove(Move):
    """A local method, restarted at the best point, near it, or anywhere.

    Attributes:
        exact: In a mode, whether every memory that it serves is about to take JAX's slopes.
    """

    exact: bool | None = static(None)

    # Whether it takes differences where JAX's slopes are not finite. If not, those count as 0.
    falls_back: ClassVar[bool] = False
    scouted_swarms: ClassVar[int] = 1
    copy_odds: ClassVar[float] = 0  # That a hop's candidate takes the values of other variables.

    def outputs(self, source: Evaluation | Slopes) -> Array:
        """What it models, along the first axis of an evaluation or the last of its slopes."""
        raise NotImplementedError

    def n_outputs(self, search: Search) -> int:
        raise NotImplementedError

    def promise(self, feedback: Feedback, search: Search) -> Score:
        """How candidates for a start rank."""
        return feedback.score

    def begin(self, search: Search) -> Any:
        """The method's state before its first point."""
        raise NotImplementedError

    def accepts(self, method: Any, point: Point, search: Search) -> Array:
        """Whether it would move to this point, whose Jacobian is not known yet."""
        raise NotImplementedError

    def trusts(self, method: Any, jacobian: Array, search: Search) -> Array | bool:
        """Whether JAX's finite slopes will do, if it `falls_back`."""
        return True

    def step(self, method: Any, point: Point, search: Search) -> tuple[Any, Verdict]:
        raise NotImplementedError

    def init(self, search: Search) -> Walk:
        box, zero, unscored = search.box, jnp.int32(0), search.best.worst()
        origin = jnp.zeros_like(box.least)
        nought = jnp.zeros((), box.dtype)
        count = self.n_outputs(search)
        senses = self._may_sense(search)
        return Walk(
            method=self.begin(search),
            start=starts.Start.blank(box),
            stretch=Stretch.none(box),
            phase=zero + _TRYING,
            count=zero,
            trial=origin,
            trial_score=unscored,
            outputs=jnp.zeros(count, box.dtype) if senses else None,
            jacobian=jnp.zeros((box.dimension, count), box.dtype) if senses else None,
            x=origin,
            score=unscored,
            first_value=unscored.value,
            size=nought + 1,
            gain=nought,
            age=zero,
            restarts=zero,
            previous=(unscored.value, zero),
            finished=jnp.bool_(True),
            converged=jnp.bool_(False),
            convincing=zero + USUAL_AGREEMENT,
            leeway=nought,
            descended_to=unscored.value,
        )

    def enter(self, old: Walk, search: Search, others: Mapping[str, Any]) -> Walk:
        # It leaves its own path for a better point, unless that is one of its own making.
        overtaken = search.best.standing != old.descended_to

        def restarted(old: Walk) -> Walk:
            start = starts.Start.drawn(search, overtaken, old.restarts)
            stretch = Stretch.drawn(search, start.drawn_anew.any() | (old.restarts == 0))
            return self.init(search).replace(
                start=start,
                stretch=stretch,
                phase=jnp.where(overtaken, _TRYING, jnp.int32(_SCOUTING)),
                count=jnp.int32(self.scouted_swarms),
                trial=stretch.inward(search.box, search.best_x),
                outputs=old.outputs,
                jacobian=old.jacobian,
                restarts=old.restarts + 1,
                previous=(old.score.value, old.age),
                finished=jnp.bool_(False),
                descended_to=search.best.standing,
            )

        return common.when(old.finished | overtaken, restarted, old)

    def ask(self, walk: Walk, search: Search) -> Proposal:
        box, count = search.box, search.n_points
        if self.exact:
            return Proposal(walk.stretch.outward(box, walk.trial), wants_gradient=True)

        def candidates() -> tuple[Array, Array]:
            points = walk.start.candidates(search, walk.stretch, self.copy_odds)
            return points, jnp.ones(count, bool)

        def near_trial() -> tuple[Array, Array]:
            sensing = walk.phase == _SENSING
            taken, needed = differences.plan(box.dimension, walk.count, jnp.int32(sensing), count)
            points = walk.trial + differences.displacements(box, walk.trial, taken)
            return points, jnp.where(sensing, needed, common.columns(count) == 0)

        if self._only_scouts(search):
            return Proposal(walk.stretch.outward(box, candidates()[0]))
        points, live = lax.cond(walk.phase == _SCOUTING, candidates, near_trial)
        exact = self.exact is None and self._has_slopes(search) and walk.phase == _TRYING
        return Proposal(
            walk.stretch.outward(box, points), live, exact, senses=walk.phase == _SENSING
        )

    def tell(self, walk: Walk, feedback: Feedback, search: Search) -> Walk:
        led = common.found_best(feedback, search)
        walk = walk.replace(
            age=walk.age + feedback.live.sum(dtype=jnp.int32),
            descended_to=jnp.where(led, search.best.standing, walk.descended_to),
        )
        if self._only_scouts(search):
            return self._scouted(walk, feedback, search)
        descend = functools.partial(self._descended, feedback=feedback, search=search)
        if self.exact:
            return descend(walk)
        scout = functools.partial(self._scouted, feedback=feedback, search=search)
        return lax.cond(walk.phase == _SCOUTING, scout, descend, walk)

    def finished(self, walk: Walk) -> Array:
        return walk.finished

    def arrival(self, walk: Walk, search: Search) -> Arrival:
        started_at = jnp.where(walk.start.is_independent, walk.first_value, jnp.inf)
        return Arrival(walk.x, walk.score, walk.converged, started_at, walk.convincing, walk.leeway)

    def report(self, walk: Walk, search: Search) -> Report:
        return Report(
            size=jnp.where(walk.finished, 1, walk.size),
            spread=walk.gain,
            best=walk.score.value,
            age=walk.age,
            restarts=walk.restarts,
            own=(walk.start.is_independent, walk.score.value < walk.previous[0], walk.converged),
            previous=walk.previous,
        )

    def modes(self, search: Search) -> tuple[Self, ...]:
        exactness = (False, True) if self._has_slopes(search) else (False,)
        return tuple(self.replace(exact=exact) for exact in exactness)

    def mode(self, walk: Walk, search: Search) -> Array | int:
        return (walk.phase == _TRYING).astype(jnp.int32) if self._has_slopes(search) else 0

    def phase(self, walk: Walk) -> Array | int:
        return 0 if self.exact else walk.phase

    def _has_slopes(self, search: Search) -> bool:
        return self.uses <= search.shows

    def _may_sense(self, search: Search) -> bool:
        return self.falls_back or not self._has_slopes(search)

    def _only_scouts(self, search: Search) -> bool:
        return self.exact is False and not self._may_sense(search)

    def _scouted(self, walk: Walk, feedback: Feedback, search: Search) -> Walk:
        promise = self.promise(feedback, search)
        winner = promise.argbest()
        score = promise.take(winner)
        point = walk.stretch.inward(search.box, take(feedback.points, winner[None]))
        better = ~walk.trial_score.beats(score)
        return walk.replace(
            trial=jnp.where(better, search.box.snap(point), walk.trial),
            trial_score=select(better, score, walk.trial_score),
            count=walk.count - 1,
            phase=jnp.where(walk.count > 1, _SCOUTING, jnp.int32(_TRYING)),
        )

    def _descended(self, walk: Walk, feedback: Feedback, search: Search) -> Walk:
        """Books a trial or some differences, and steps once the method has all that it needs."""
        box, feedback = search.box, walk.stretch.heard(search.box, feedback)
        evaluation: Any = feedback.evaluation
        outputs = self.outputs(evaluation)
        point = Point(feedback.points[:, :1], feedback.score[0], outputs[:, 0], walk.jacobian)
        sloped: Any = False
        if self._has_slopes(search) and self.exact is not False:
            jacobian = self.outputs(evaluation.slopes) * box.width
            if not self._may_sense(search):
                return self._stepped(walk, point._replace(jacobian=_finite(jacobian)), search)
            sloped = jnp.isfinite(jacobian).all() & self.trusts(walk.method, jacobian, search)
            point = point._replace(jacobian=jnp.where(sloped, jacobian, point.jacobian))

        def tried(walk: Walk) -> tuple[Walk, Array]:
            senses = jnp.logical_not(sloped) & self.accepts(walk.method, point, search)
            return walk.replace(
                trial=point.x,
                trial_score=point.score,
                outputs=point.outputs,
                jacobian=point.jacobian,
                phase=jnp.where(senses, _SENSING, walk.phase),
                count=jnp.int32(0),
            ), ~senses

        def sensed(walk: Walk) -> tuple[Walk, Array]:
            count, index = feedback.live.size, common.columns(box.dimension) - walk.count
            rises = take(outputs, index.clip(0, count - 1)).T - walk.outputs
            slopes = _finite(rises / box.relative(differences.offsets(box, walk.trial))[:, :1])
            jacobian = jnp.where(((index >= 0) & (index < count))[:, None], slopes, walk.jacobian)
            ready = walk.count + count >= box.dimension
            phase = jnp.where(ready, _TRYING, walk.phase)
            return walk.replace(jacobian=jacobian, count=walk.count + count, phase=phase), ready

        def step(walk: Walk) -> Walk:
            point = Point(walk.trial, walk.trial_score, walk.outputs, walk.jacobian)
            return self._stepped(walk, point, search)

        walk, ready = (
            tried(walk) if self.exact else lax.cond(walk.phase == _SENSING, sensed, tried, walk)
        )
        return common.when(ready, step, walk)

    def _stepped(self, walk: Walk, point: Point, search: Search) -> Walk:
        box = search.box
        method, verdict = self.step(walk.method, point, search)
        x, score = walk.stretch.outward(box, verdict.x), verdict.score
        step = box.relative(box.difference(verdict.target, verdict.x))[:, 0]
        known, x, score = starts.known_end(search, walk.stretch, x, score, verdict.slope, step)
        moved = (score.value != walk.score.value) & (walk.score.value < jnp.inf)
        return walk.replace(
            method=method,
            trial=box.confine(verdict.target),
            x=x,
            score=score,
            first_value=jnp.where(walk.first_value < jnp.inf, walk.first_value, score.value),
            size=abs(step).max(),
            gain=jnp.where(moved, abs(walk.score.value - score.value), walk.gain),
            finished=verdict.converged | verdict.gives_up | known | (score.standing == jnp.inf),
            converged=verdict.converged | known,
            convincing=jnp.int32(verdict.convincing),
            leeway=jnp.asarray(verdict.leeway, box.dtype),
        )


def _finite(slopes: Array) -> Array:
    return jnp.where(jnp.isfinite(slopes), slopes, 0)
