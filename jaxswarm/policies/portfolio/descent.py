"""A quasi-Newton descent within the bounds.

It takes gradients from JAX while they lead downhill. Otherwise it takes forward differences,
and central ones once those fail. Slopes and directions are in widths of the box.
"""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxswarm.core.policy import Feedback, Proposal, Search
from jaxswarm.core.score import Score, select, take
from jaxswarm.policies.portfolio import common, curvature

# How slopes are found, in the order that they are tried.
_EXACT, _FORWARD, _CENTRAL = 0, 1, 2
# Without a gradient a step tries several lengths at once.
_LENGTHS = (1.0, 0.3, 2.8)
_FIRST_STEP = 0.05


class Descent(struct.PyTreeNode):
    x: Array
    score: Score
    slope: Array
    unit: Array  # Slopes are divided by the first one's size, so that squares cannot overflow.
    direction: Array
    length: Array  # The multiple of `direction` to try next.
    last_step: Array
    estimate: curvature.Dense | curvature.Limited
    informed: Array  # Whether `estimate` has seen a step.
    method: Array
    sensed: Array  # Differences taken at x; -1 while searching along a line.
    rises: Array  # Their changes in value: forward in row 0, backward in row 1.
    failures: Array
    idle: Array  # Steps in a row whose gain was too small to matter.
    gain: Array
    age: Array
    restarts: Array
    previous: tuple[Array, Array]
    finished: Array


def init(search: Search) -> Descent:
    """A descent that waits for its first `restart`."""
    box, zero = search.box, jnp.int32(0)
    flat, nought = jnp.zeros(box.dimension, box.dtype), jnp.zeros((), box.dtype)
    return Descent(
        x=jnp.zeros_like(box.least),
        score=search.best.worst(),
        slope=flat,
        unit=nought,
        direction=flat,
        length=nought + 1,
        last_step=flat,
        estimate=curvature.blank(box.dimension, box.dtype),
        informed=jnp.bool_(False),
        method=zero + (_EXACT if search.has_gradient else _FORWARD),
        sensed=zero - 1,
        rises=jnp.zeros((2, box.dimension), box.dtype),
        failures=zero,
        idle=zero,
        gain=nought,
        age=zero,
        restarts=zero,
        previous=(nought + jnp.inf, zero),
        finished=jnp.bool_(True),
    )


def restart(descent: Descent, search: Search, start: Array) -> Descent:
    """The first step is a line of no length, which evaluates `start`."""
    return init(search).replace(
        x=search.box.confine(start),
        estimate=descent.estimate,
        restarts=descent.restarts + 1,
        previous=(descent.score.value, descent.age),
        finished=jnp.bool_(False),
    )


def _nudges(descent: Descent, search: Search) -> Array:
    """Two offsets for each coordinate, shape (dimension, 2), both within the box."""
    box = search.box
    size = float(np.finfo(box.dtype).eps) ** 0.5 * jnp.clip(
        abs(descent.x), 1e-3 * box.width, 10 * box.width
    )
    size = jnp.maximum(size, 4 * jnp.finfo(box.dtype).eps * abs(descent.x))
    first = jnp.where(descent.x + size > box.upper, -size, size)
    second = jnp.where(box.outside(descent.x - first), 2 * first, -first)
    return (descent.x + jnp.concatenate([first, second], 1)) - descent.x


def _sensing(descent: Descent, search: Search, count: int) -> tuple[Array, Array]:
    """Which difference each column takes, shape (2, dimension, count), and which are needed."""
    dimension = search.box.dimension
    turn = descent.sensed + common.columns(count)
    needed = turn < dimension * descent.method
    return (common.columns(2 * dimension).reshape(2, -1, 1) == turn) & needed, needed


def ask(descent: Descent, search: Search, count: int) -> Proposal:
    box, exact, on_line = search.box, descent.method == _EXACT, descent.sensed < 0
    lengths = descent.length * jnp.asarray(np.resize(_LENGTHS, count), box.dtype)
    along = box.width * (descent.direction[:, None] * lengths)
    tried = jnp.where(exact | (descent.age == 0), 1, 2 if box.dimension < 4 else len(_LENGTHS))
    taken, needed = _sensing(descent, search, count)
    nudges = _nudges(descent, search)
    nudged = jnp.where(taken[0], nudges[:, :1], jnp.where(taken[1], nudges[:, 1:], 0))
    return Proposal(
        descent.x + jnp.where(on_line, along, nudged),
        live=jnp.where(on_line, common.columns(count) < tried, needed),
        wants_gradient=exact,
    )


def tell(descent: Descent, feedback: Feedback, search: Search) -> Descent:
    descent, slope, ready = lax.cond(
        descent.sensed < 0, _tell_line, _tell_differences, descent, feedback, search
    )
    descent = descent.replace(age=descent.age + feedback.live.sum(dtype=jnp.int32))
    return lax.cond(ready, _aim, lambda descent, *_: descent, descent, slope, search)


def _tell_line(
    descent: Descent, feedback: Feedback, search: Search
) -> tuple[Descent, Array, Array]:
    box, exact = search.box, descent.method == _EXACT
    winner = search.relax(feedback.score).argbest()
    x, score = take(feedback.points, winner[None]), feedback.score.take(winner)
    moved = search.beats(score, descent.score)
    step = box.relative(box.difference(x, descent.x))[:, 0]
    gain = jnp.where(moved & (descent.age > 0), descent.score.value - score.value, descent.gain)
    slope = descent.slope if feedback.gradient is None else (feedback.gradient * box.width)[:, 0]

    # After a failure with a gradient, a parabola through the slope tells how far to back off.
    fall = -(descent.slope * step).sum() * descent.unit
    shrink = fall / (2 * (score.value - descent.score.value + fall))
    shrink = jnp.where(exact, jnp.where(shrink > 0.05, jnp.minimum(shrink, 0.5), 0.05), 0.02)
    length = descent.length * jnp.where(
        moved, take(jnp.asarray(_LENGTHS, box.dtype), winner), shrink
    )
    failures = jnp.where(moved, 0, descent.failures + 1)
    flat = ~(abs(score.value - descent.score.value) > common.rounding(descent.score.value))
    stuck = ~moved & (flat | (failures > jnp.where(exact, 12, jnp.where(descent.informed, 2, 5))))
    # A gradient that never led downhill is zero, NaN or wrong; one that did has converged.
    hopeless = jnp.where(exact, descent.gain > 0, descent.method == _CENTRAL)
    behind = score.value - search.best.value
    small = (30 * gain < behind) | (gain <= common.rounding(score.value))
    idle = jnp.where(moved & (descent.age > 0), jnp.where(small, descent.idle + 1, 0), descent.idle)
    retry = stuck & ~hopeless
    descent = descent.replace(
        x=jnp.where(moved, x, descent.x),
        score=select(moved, score, descent.score),
        length=jnp.where(retry, 1, length),
        last_step=jnp.where(moved, step, 0),
        method=descent.method + retry,
        sensed=jnp.where((moved & ~exact) | retry, 0, jnp.int32(-1)),
        failures=jnp.where(retry, 0, failures),
        idle=idle,
        gain=gain,
        finished=(stuck & (hopeless | (descent.score.value == jnp.inf)))
        | (idle > jnp.where(exact, 12, 2)),
    )
    return descent, slope, moved & exact


def _tell_differences(
    descent: Descent, feedback: Feedback, search: Search
) -> tuple[Descent, Array, Array]:
    count = feedback.live.size
    taken, _ = _sensing(descent, search, count)
    change = jnp.where(taken, feedback.score.value - descent.score.value, 0).sum(-1)
    rises = jnp.where(taken.any(-1), change, descent.rises)
    first, second = search.box.relative(_nudges(descent, search)).T
    forward, backward = rises[0] / first, rises[1] / second
    central = (forward * second - backward * first) / (second - first)
    slope = jnp.where(descent.method == _CENTRAL, central, forward)
    sensed = descent.sensed + count
    ready = sensed >= search.box.dimension * descent.method
    return descent.replace(rises=rises, sensed=jnp.where(ready, -1, sensed)), slope, ready


def _aim(descent: Descent, slope: Array, search: Search) -> Descent:
    """Learns from the last step, and picks the next direction."""
    box = search.box
    x, lower, upper = descent.x[:, 0], box.lower[:, 0], box.upper[:, 0]
    slope = jnp.where(jnp.isfinite(slope), slope, 0)
    walls = True if box.periodic is None else ~box.periodic[:, 0]
    held = (lower == upper) | (
        walls & (((x <= lower) & (slope > 0)) | ((x >= upper) & (slope < 0)))
    )
    if box.integral is not None:
        held |= box.integral[:, 0]
    unit = jnp.where(descent.unit > 0, descent.unit, abs(jnp.where(held, 0, slope)).max())
    slope /= jnp.where(unit > 0, unit, 1)
    free = jnp.where(held, 0, slope)

    step, change = descent.last_step, jnp.where(held, 0, slope - descent.slope)
    curved = (step * change).sum() > 0
    updated = descent.estimate.updated(step, change, ~descent.informed)
    estimate = select(curved, updated, descent.estimate)
    newton = jnp.where(held, 0, -estimate.times(free))
    informed = (descent.informed | curved) & ((newton * free).sum() < 0)
    steepest = -_FIRST_STEP * free / jnp.where(free.any(), abs(free).max(), 1)
    direction = jnp.where(informed, newton, steepest)
    # Where the slope does not yet level off, each step goes further than the last.
    length = jnp.where(curved | ~step.any(), 1, 3 * descent.length)
    return descent.replace(
        slope=slope,
        unit=unit,
        direction=direction,
        length=jnp.minimum(length, 1 / abs(direction).max()),
        estimate=estimate,
        informed=informed,
    )


def vitals(descent: Descent) -> Array:
    return common.vitals(
        size=jnp.where(descent.finished, 1, abs(descent.direction).max() * descent.length),
        spread=descent.gain,
        best=descent.score.value,
        age=descent.age,
        restarts=descent.restarts,
        own=(descent.method, descent.score.value < descent.previous[0], descent.informed),
        previous=descent.previous,
    )
