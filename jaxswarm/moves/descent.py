"""A quasi-Newton descent within the bounds. Slopes and directions are in widths of the box."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxswarm.core.minima import Arrival
from jaxswarm.core.policy import Feedback, Proposal, Search, static
from jaxswarm.core.score import select
from jaxswarm.moves import cloud, common, curvature, differences, line_search, starts
from jaxswarm.moves.decades import Stretch, best_is_small
from jaxswarm.moves.descent_state import CENTRAL, EXACT, Descent
from jaxswarm.moves.line_search import LENGTHS
from jaxswarm.moves.move import Move, Report

_EXACT_FIRST_STEP, _BLIND_FIRST_STEP = 0.05, 0.2  # Differences make each further step dearer.
_FIRST_FROM_BEST = 1  # Attempts that start at the best point, wherever the later ones do.
_GROWTH = 3  # Of the step, while the slope does not level off.
_HOPS = (0.01, 0.3)  # How far from the best point a restart lands.
_MOST_REDRAWN = 4  # Neighbouring variables, which often belong to one part of a model.
# A difference's offset over the usual one: its factor, and its range. The least is 1 for central
# differences, in case the value is rounded more coarsely than its size shows.
_OFFSET, _OFFSETS = 3, (0.003, 30)


class DescentMove(Move):
    """BFGS on the variables that no wall holds: x <- x - length H g (Nocedal and Wright, 2006).

    It takes gradients from JAX while they lead downhill. Otherwise it takes forward differences,
    and central ones once those fail. One that follows a cloud starts with its covariance as H.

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
        return Descent.waiting(search)

    def enter(self, old: Descent, search: Search, others: Mapping[str, Any]) -> Descent:
        box, ended = search.box, line_search.lowest(old)[1]
        # A descent leaves its own path for a better point that another move has found.
        follows = jnp.logical_not(self.anywhere) | (old.restarts < _FIRST_FROM_BEST)
        overtaken = follows & (search.best.standing != old.descended_to)
        # A blind start may have stalled in the wrong stretch, so the best one goes on in another.
        leads = (old.started_at < jnp.inf) & (ended.standing == search.best.standing)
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
            previous=(ended.value, old.age),
            finished=jnp.bool_(False),
            descended_to=jnp.where(overtaken, search.best.standing, old.descended_to),
            stretch=stretch,
            started_at=jnp.where(blind, -1, 1) * jnp.full_like(old.started_at, jnp.inf),
        )
        if "clouds" in others and box.dimension <= cloud.MOST_DENSE:
            covariance, holds = cloud.shape_about(others["clouds"], search)
            warm = fresh.replace(inverse_hessian=curvature.Dense(covariance), informed=holds)
            fresh = select(overtaken & holds & ~stretch.rate.any(), warm, fresh)
        return select(old.finished | overtaken, fresh, old)

    def ask(self, descent: Descent, search: Search) -> Proposal:
        box, line, exact = search.box, descent.line, self._is_exact(descent, search)
        count = 1 if exact is True else search.n_points
        lengths = line.length * jnp.asarray(np.resize(LENGTHS, count), box.dtype)
        along = box.width * (line.direction[:, None] * lengths)
        if exact is True:
            return Proposal(descent.stretch.outward(box, descent.x + along), wants_gradient=True)
        alone = line_search.is_lone(line, exact) | (descent.age == 0)
        tried = jnp.where(alone, 1, 2 if box.dimension < 4 else len(LENGTHS))
        taken, needed = differences.plan(box.dimension, descent.sensed, descent.method, count)
        on_line = descent.sensed < 0
        offsets = differences.displacements(box, descent.x, taken, _offset_scale(descent))
        steps = jnp.where(on_line, along, offsets)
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
        tell_line = functools.partial(line_search.told, exact=exact, explores=explores)
        if exact is True:
            descent, slope, ready = tell_line(descent, feedback, search)
        else:
            news = descent, feedback, search
            descent, slope, ready = lax.cond(descent.sensed < 0, tell_line, _tell_rises, *news)
        led = common.found_best(feedback, search)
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
        x, score = line_search.lowest(descent)
        return Arrival(
            descent.stretch.outward(search.box, x), score, descent.gain > 0, descent.started_at
        )

    def report(self, descent: Descent, search: Search) -> Report:
        step = abs(descent.line.direction).max() * descent.line.length
        least = line_search.lowest(descent)[1].value
        return Report(
            size=jnp.where(descent.finished, 1, step),
            spread=descent.gain,
            best=least,
            age=descent.age,
            restarts=descent.restarts,
            own=(descent.method, least < descent.previous[0], descent.informed),
            previous=descent.previous,
        )

    def modes(self, search: Search) -> tuple[Self, ...]:
        exactness = (True, False) if search.has_gradient else (False,)
        return tuple(self.replace(exact=exact) for exact in exactness)

    def mode(self, descent: Descent, search: Search) -> Array | int:
        return (descent.method != EXACT).astype(jnp.int32) if search.has_gradient else 0

    def phase(self, descent: Descent) -> Array | int:
        return 0 if self.exact else (descent.sensed < 0).astype(jnp.int32)

    def _is_exact(self, descent: Descent, search: Search) -> Any:
        if self.exact is not None:
            return self.exact
        return search.has_gradient and descent.method == EXACT


def _drawn_run(search: Search) -> Array:
    """A few neighbouring variables, as a mask."""
    dimension = search.box.dimension
    most = np.clip(dimension / 2, 1, _MOST_REDRAWN).item()
    count = jnp.round(common.log_uniform(search, "run length", 1, most))
    first = search.stream.integers("run", (1,), dimension)
    return (common.columns(dimension)[:, None] + first) % dimension < count


def _offset_scale(descent: Descent) -> Array:
    """h ~ sqrt(eps |f| / f'') balances rounding against curvature (Gill et al., 1983)."""
    (least, most), known = _OFFSETS, descent.stiffness > 0
    scale = _OFFSET * jnp.sqrt(abs(descent.score.value) / descent.stiffness)
    return jnp.where(known, scale.clip(jnp.where(descent.method == CENTRAL, 1, least), most), 1)


def _tell_rises(
    descent: Descent, feedback: Feedback, search: Search
) -> tuple[Descent, Array, Array]:
    """Books some differences. Returns the slope too, and whether it is complete."""
    box, count = search.box, feedback.live.size
    taken, _ = differences.plan(box.dimension, descent.sensed, descent.method, count)
    change = jnp.where(taken, feedback.score.value - descent.score.value, 0).sum(-1)
    rises = jnp.where(taken.any(-1), change, descent.rises)
    central = descent.method == CENTRAL
    slope = differences.slope(box, descent.x, rises, central, _offset_scale(descent))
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
    first_step = jnp.where(descent.method == EXACT, _EXACT_FIRST_STEP, _BLIND_FIRST_STEP)
    steepest = -first_step * free / jnp.where(free.any(), abs(free).max(), 1)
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
        stiffness=jnp.where(curved, unit * (y * y).sum() / (s * y).sum(), descent.stiffness),
    )
