"""A quasi-Newton descent within the bounds. Slopes and directions are in widths of the box."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxswarm.core.minima import Arrival
from jaxswarm.core.policy import Feedback, Proposal, Search, static
from jaxswarm.core.score import Score, select, take
from jaxswarm.moves import common, curvature, differences, starts
from jaxswarm.moves.decades import Stretch, best_is_small
from jaxswarm.moves.move import Move, Report

# How slopes are found, in the order that they are tried: also the differences for each variable.
_EXACT, _FORWARD, _CENTRAL = 0, 1, 2
_LENGTHS = (1.0, 0.3, 2.8)  # Without a gradient a step tries several at once.
_FIRST_STEP = 0.05
_GROWTH = 3  # Of the step, while the slope does not level off.
_BLIND_BACKOFF, _BACKOFFS = 0.02, (0.05, 0.5)  # Without a gradient, and the range with one.
_HOPS = (0.01, 0.3)  # How far from the best point a restart lands.
_MOST_REDRAWN = 4  # Neighbouring variables, which often belong to one part of a model.
# An explorer that pays for differences is dropped at once if it lags by this many times its gain.
_EXPLORERS_LEAD = 10
# Failed or idle steps in a row that end an attempt. Differences make each one dearer.
_EXACT_PATIENCE, _INFORMED_PATIENCE, _UNINFORMED_PATIENCE = 12, 2, 5


class Line(struct.PyTreeNode):
    """The search along `x + length * direction`."""

    direction: Array
    length: Array
    last_step: Array
    failures: Array


class Descent(struct.PyTreeNode):
    x: Array
    score: Score
    slope: Array
    unit: Array  # Slopes are divided by the first one's size, so that squares cannot overflow.
    line: Line
    inverse_hessian: curvature.Dense | curvature.Limited
    informed: Array  # Whether that has seen a step.
    method: Array
    sensed: Array  # Differences taken at x; -1 while searching along the line.
    rises: Array  # Their changes in value: forward in row 0, backward in row 1.
    idle: Array  # Steps in a row whose gain was too small to matter.
    gain: Array
    age: Array
    restarts: Array
    previous: tuple[Array, Array]
    finished: Array
    descended_to: Array  # The last best value that a descent found or started from.
    stretch: Stretch  # Of the box, in which all the above lies.
    started_at: Array  # The first value of an independent attempt; -inf until that is in.


class DescentMove(Move):
    """BFGS on the variables that no wall holds: x <- x - length H g (Nocedal and Wright, 2006).

    It takes gradients from JAX while they lead downhill. Otherwise it takes forward differences,
    and central ones once those fail.

    Attributes:
        anywhere: Whether it restarts at a uniform point, or at and then near the best one.
        redraws: Whether a restart near the best point draws a few variables anew and keeps the
            rest, as basin hopping does (Wales and Doye, 1997). Otherwise it shakes them all.
        exact: In a mode, whether every memory that it serves takes gradients.
    """

    anywhere: Any = False
    redraws: Any = False
    exact: bool | None = static(None)

    uses: ClassVar[frozenset[str]] = frozenset({"gradient"})

    @property
    def memory_name(self) -> str:
        return "descent"

    def init(self, search: Search) -> Descent:
        box, zero, unscored = search.box, jnp.int32(0), search.best.worst()
        flat, nought = jnp.zeros(box.dimension, box.dtype), jnp.zeros((), box.dtype)
        return Descent(
            x=jnp.zeros_like(box.least),
            score=unscored,
            slope=flat,
            unit=nought,
            line=Line(flat, nought + 1, flat, zero),
            inverse_hessian=curvature.blank(box.dimension, box.dtype),
            informed=jnp.bool_(False),
            method=zero + (_EXACT if search.has_gradient else _FORWARD),
            sensed=zero - 1,
            rises=jnp.zeros((2, box.dimension), box.dtype),
            idle=zero,
            gain=nought,
            age=zero,
            restarts=zero,
            previous=(unscored.value, zero),
            finished=jnp.bool_(True),
            descended_to=unscored.value,
            stretch=Stretch.none(box),
            started_at=unscored.value,
        )

    def enter(self, old: Descent, search: Search, others: Mapping[str, Any]) -> Descent:
        box = search.box
        # A descent leaves its own path for a better point that another move has found.
        overtaken = jnp.logical_not(self.anywhere) & (search.best.standing != old.descended_to)
        # A blind start may have stalled in the wrong stretch, so the best one goes on in another.
        leads = (old.started_at < jnp.inf) & (old.score.standing == search.best.standing)
        overtaken |= old.finished & leads & best_is_small(search)
        blind = self.anywhere & ~overtaken
        stretch = Stretch.drawn(search, blind)
        best, uniform = stretch.inward(box, search.best_x), search.sample("start", 1)
        shake = box.width * search.stream.normal("hop", best.shape, box.dtype)
        shaken = best + shake * common.log_uniform(search, "hop size", *_HOPS)
        near = jnp.where(self.redraws, jnp.where(_drawn_run(search), uniform, best), shaken)
        start = jnp.where(blind, uniform, jnp.where(overtaken, best, near))
        # Its first step is a line of no length, which evaluates the start.
        fresh = self.init(search).replace(
            x=box.confine(start),
            inverse_hessian=old.inverse_hessian,
            restarts=old.restarts + 1,
            previous=(old.score.value, old.age),
            finished=jnp.bool_(False),
            descended_to=jnp.where(overtaken, search.best.standing, old.descended_to),
            stretch=stretch,
            started_at=jnp.where(blind, -1, 1) * jnp.full_like(old.started_at, jnp.inf),
        )
        return select(old.finished | overtaken, fresh, old)

    def ask(self, descent: Descent, search: Search) -> Proposal:
        box, line, exact = search.box, descent.line, self._is_exact(descent, search)
        count = 1 if exact is True else search.n_points
        lengths = line.length * jnp.asarray(np.resize(_LENGTHS, count), box.dtype)
        along = box.width * (line.direction[:, None] * lengths)
        if exact is True:
            return Proposal(descent.stretch.outward(box, descent.x + along), wants_gradient=True)
        tried = jnp.where(exact | (descent.age == 0), 1, 2 if box.dimension < 4 else len(_LENGTHS))
        taken, needed = differences.plan(box.dimension, descent.sensed, descent.method, count)
        on_line = descent.sensed < 0
        steps = jnp.where(on_line, along, differences.displacements(box, descent.x, taken))
        return Proposal(
            descent.stretch.outward(box, descent.x + steps),
            live=jnp.where(on_line, common.columns(count) < tried, needed),
            wants_gradient=exact,
            senses=~on_line,
        )

    def tell(self, descent: Descent, feedback: Feedback, search: Search) -> Descent:
        exact = self._is_exact(descent, search)
        feedback = descent.stretch.heard(search.box, feedback)
        # Starts that are counted must be followed to their ends.
        explores = not search.counts_starts and jnp.logical_or(self.anywhere, self.redraws)
        tell_line = functools.partial(_tell_line, exact=exact, explores=explores)
        if exact is True:
            descent, slope, ready = tell_line(descent, feedback, search)
        else:
            news = descent, feedback, search
            descent, slope, ready = lax.cond(descent.sensed < 0, tell_line, _tell_rises, *news)
        led = (feedback.score.standing == search.best.standing).any()
        descent = descent.replace(
            age=descent.age + feedback.live.sum(dtype=jnp.int32),
            descended_to=jnp.where(led, search.best.standing, descent.descended_to),
            started_at=jnp.where(
                descent.started_at > -jnp.inf, descent.started_at, descent.score.value
            ),
        )
        if exact is True:  # Nearly always ready, so that a branch would only cost.
            return select(ready, _aim(descent, slope, search), descent)
        return common.when(ready, lambda descent: _aim(descent, slope, search), descent)

    def finished(self, descent: Descent) -> Array:
        return descent.finished

    def arrival(self, descent: Descent, search: Search) -> Arrival:
        x = descent.stretch.outward(search.box, descent.x)
        return Arrival(x, descent.score, descent.gain > 0, descent.started_at)

    def report(self, descent: Descent, search: Search) -> Report:
        step = abs(descent.line.direction).max() * descent.line.length
        return Report(
            size=jnp.where(descent.finished, 1, step),
            spread=descent.gain,
            best=descent.score.value,
            age=descent.age,
            restarts=descent.restarts,
            own=(descent.method, descent.score.value < descent.previous[0], descent.informed),
            previous=descent.previous,
        )

    def modes(self, search: Search) -> tuple[Self, ...]:
        exactness = (True, False) if search.has_gradient else (False,)
        return tuple(self.replace(exact=exact) for exact in exactness)

    def mode(self, descent: Descent, search: Search) -> Array | int:
        return (descent.method != _EXACT).astype(jnp.int32) if search.has_gradient else 0

    def phase(self, descent: Descent) -> Array | int:
        return 0 if self.exact else (descent.sensed < 0).astype(jnp.int32)

    def _is_exact(self, descent: Descent, search: Search) -> Any:
        if self.exact is not None:
            return self.exact
        return search.has_gradient and descent.method == _EXACT


def _drawn_run(search: Search) -> Array:
    """A few neighbouring variables, as a mask."""
    dimension = search.box.dimension
    most = np.clip(dimension / 2, 1, _MOST_REDRAWN).item()
    count = jnp.round(common.log_uniform(search, "run length", 1, most))
    first = search.stream.integers("run", (1,), dimension)
    return (common.columns(dimension)[:, None] + first) % dimension < count


def _tell_line(
    descent: Descent, feedback: Feedback, search: Search, exact: Any, explores: Any
) -> tuple[Descent, Array, Array]:
    """Moves to the best point tried if it is better, and otherwise backs off.

    With a gradient the next length is the minimum of the parabola through f(0), f'(0) and f(1):
    -f'(0) / (2 (f(1) - f(0) - f'(0))). Returns the slope too, and whether it is new.
    """
    box, line, tried = search.box, descent.line, feedback.score[: len(_LENGTHS)]
    winner = search.relax(tried).argbest()
    x, score = take(feedback.points[:, : len(_LENGTHS)], winner[None]), tried.take(winner)
    moved, rise = search.beats(score, descent.score), score.value - descent.score.value
    stepped = moved & (descent.age > 0)
    step = box.relative(box.difference(x, descent.x))[:, 0]
    gain = jnp.where(stepped, -rise, descent.gain)
    slope = descent.slope if feedback.gradient is None else (feedback.gradient * box.width)[:, 0]

    fall = -(descent.slope * step).sum() * descent.unit
    backoff, (least, most) = fall / (2 * (rise + fall)), _BACKOFFS
    backoff = jnp.where(backoff > least, jnp.minimum(backoff, most), least)
    backoff = jnp.where(exact, backoff, _BLIND_BACKOFF)
    length = line.length * jnp.where(moved, take(jnp.asarray(_LENGTHS, box.dtype), winner), backoff)
    failures = jnp.where(moved, 0, line.failures + 1)
    patience = jnp.where(descent.informed, _INFORMED_PATIENCE, _UNINFORMED_PATIENCE)
    flat = ~(abs(rise) > common.rounding(descent.score.value))
    stuck = ~moved & (flat | (failures > jnp.where(exact, _EXACT_PATIENCE, patience)))
    # A gradient that never led downhill is zero, NaN or wrong; one that did has converged.
    hopeless = jnp.where(exact, descent.gain > 0, descent.method == _CENTRAL)
    idle = jnp.where(common.is_spent(gain, score.value, search), descent.idle + 1, 0)
    idle = jnp.where(stepped, idle, descent.idle)
    lags = explores & stepped & (_EXPLORERS_LEAD * gain < score.value - search.bar)
    retry = stuck & ~hopeless
    descent = descent.replace(
        x=jnp.where(moved, x, descent.x),
        score=select(moved, score, descent.score),
        line=line.replace(
            length=jnp.where(retry, 1, length),
            last_step=jnp.where(moved, step, 0),
            failures=jnp.where(retry, 0, failures),
        ),
        method=descent.method + retry,
        sensed=jnp.where((moved & jnp.logical_not(exact)) | retry, 0, jnp.int32(-1)),
        idle=idle,
        gain=gain,
        finished=(stuck & (hopeless | (descent.score.value == jnp.inf)))
        | (lags & jnp.logical_not(exact))
        | (idle > jnp.where(exact, _EXACT_PATIENCE, _INFORMED_PATIENCE)),
    )
    return descent, slope, moved & exact


def _tell_rises(
    descent: Descent, feedback: Feedback, search: Search
) -> tuple[Descent, Array, Array]:
    """Books some differences. Returns the slope too, and whether it is complete."""
    box, count = search.box, feedback.live.size
    taken, _ = differences.plan(box.dimension, descent.sensed, descent.method, count)
    change = jnp.where(taken, feedback.score.value - descent.score.value, 0).sum(-1)
    rises = jnp.where(taken.any(-1), change, descent.rises)
    slope = differences.slope(box, descent.x, rises, descent.method == _CENTRAL)
    sensed = descent.sensed + count
    ready = sensed >= box.dimension * descent.method
    return descent.replace(rises=rises, sensed=jnp.where(ready, -1, sensed)), slope, ready


def _aim(descent: Descent, slope: Array, search: Search) -> Descent:
    """Learns from the last step, and picks the next direction: -H g, or -g until H is known."""
    box, line = search.box, descent.line
    x, lower, upper = descent.x[:, 0], box.lower[:, 0], box.upper[:, 0]
    slope = jnp.where(jnp.isfinite(slope), slope, 0)
    walls = True if box.periodic is None else ~box.periodic[:, 0]
    pressed = ((x <= lower) & (slope > 0)) | ((x >= upper) & (slope < 0))
    held = (lower == upper) | (walls & pressed)
    if box.integral is not None:
        held |= box.integral[:, 0]
    unit = jnp.where(descent.unit > 0, descent.unit, abs(jnp.where(held, 0, slope)).max())
    slope /= jnp.where(unit > 0, unit, 1)
    free = jnp.where(held, 0, slope)

    s, y = line.last_step, jnp.where(held, 0, slope - descent.slope)
    curved = (s * y).sum() > 0
    updated = descent.inverse_hessian.updated(s, y, ~descent.informed)
    inverse_hessian = select(curved, updated, descent.inverse_hessian)
    newton = jnp.where(held, 0, -inverse_hessian.times(free))
    informed = (descent.informed | curved) & ((newton * free).sum() < 0)
    steepest = -_FIRST_STEP * free / jnp.where(free.any(), abs(free).max(), 1)
    direction = jnp.where(informed, newton, steepest)
    length = jnp.where(curved | ~s.any(), 1, _GROWTH * line.length)
    length = jnp.minimum(length, 1 / abs(direction).max())
    here = descent.stretch.outward(box, descent.x), descent.score
    known, end, score = starts.known_end(search, descent.stretch, *here, unit * free, direction)
    return descent.replace(
        x=jnp.where(known, descent.stretch.inward(box, end), descent.x),
        score=score,
        finished=descent.finished | known,
        slope=slope,
        unit=unit,
        line=line.replace(direction=direction, length=length),
        inverse_hessian=inverse_hessian,
        informed=informed,
    )
