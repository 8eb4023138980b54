"""How a descent judges the points that it tried along its line."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxswarm.core.policy import Feedback, Search
from jaxswarm.core.score import Score, select, take
from jaxswarm.moves import common
from jaxswarm.moves.descent_state import CENTRAL, Descent, Kink, Line

LENGTHS = (1.0, 0.3, 2.8)  # Without a gradient, a line tries these at once if its lone trial fails.
_LONE_TRIALS = 1
_BLIND_BACKOFF, _BACKOFFS = 0.02, (0.05, 0.5)  # After several lengths; the range after one.
# An explorer that pays for differences is dropped at once if it lags by this many times its gain.
_EXPLORERS_LEAD = 20
# Failed or idle steps in a row that end an attempt. Differences make each one dearer.
_EXACT_PATIENCE, _INFORMED_PATIENCE, _UNINFORMED_PATIENCE = 12, 4, 5
_SETTLED = 0.8  # Steps that change the value by under eps to this power follow differences' noise.
_EXACT_KINK, _BLIND_KINK = 3, 1  # Failures in a row that suggest a kink.
_MOST_CROSSINGS = 4
_LEAST_CROSSING = 100  # Its rise, in roundings of the value.
_HEADWAY = 0.1  # Below the lowest point that a crossing left, as a share of the last rise.


def is_lone(line: Line, exact: Any) -> Array:
    """Whether the next trial has one length."""
    return exact | (line.failures < _LONE_TRIALS)


def told(
    descent: Descent, feedback: Feedback, search: Search, exact: Any, explores: Any
) -> tuple[Descent, Array, Array]:
    """Moves to the best point tried if it is better or lies across a kink, or else backs off.

    After a lone trial the next length is the minimum of the parabola through f(0), f'(0) and f(1):
    -f'(0) / (2 (f(1) - f(0) - f'(0))). Returns the slope too, and whether it is new.
    """
    box, line, tried = search.box, descent.line, feedback.score[: len(LENGTHS)]
    blind = jnp.logical_not(exact)
    winner = search.relax(tried).argbest()
    x, score = take(feedback.points[:, : len(LENGTHS)], winner[None]), tried.take(winner)
    kink, crosses = _crossed(descent, score, exact, explores)
    moved, rise = crosses | search.beats(score, descent.score), score.value - descent.score.value
    stepped = moved & (descent.age > 0)
    step = box.relative(box.difference(x, descent.x))[:, 0]
    gain = jnp.where(stepped, jnp.where(crosses, rise, -rise), descent.gain)
    slope = descent.slope if feedback.gradient is None else (feedback.gradient * box.width)[:, 0]

    fall = -(descent.slope * step).sum() * descent.unit
    backoff, (least, most) = fall / (2 * (rise + fall)), _BACKOFFS
    backoff = jnp.where(backoff > least, jnp.minimum(backoff, most), least)
    backoff = jnp.where(is_lone(line, exact), backoff, _BLIND_BACKOFF)
    length = line.length * jnp.where(moved, take(jnp.asarray(LENGTHS, box.dtype), winner), backoff)
    failures = jnp.where(moved, 0, line.failures + 1)
    patience = jnp.where(descent.informed, _INFORMED_PATIENCE, _UNINFORMED_PATIENCE)
    flat = ~(abs(rise) > common.rounding(descent.score.value))
    stuck = ~moved & (
        flat | (failures > jnp.where(exact, _EXACT_PATIENCE, _LONE_TRIALS + patience))
    )
    noise = jnp.finfo(box.dtype).eps ** _SETTLED * abs(descent.score.value)
    stuck |= blind & descent.informed & (jnp.maximum(abs(fall), abs(rise)) < noise)
    # A gradient that never led downhill is zero, NaN or wrong; one that did has converged.
    hopeless = jnp.where(exact, descent.gain > 0, descent.method == CENTRAL)
    idle = jnp.where(common.is_spent(gain, score.value, search), descent.idle + 1, 0)
    idle = jnp.where(stepped, idle, descent.idle)
    lags = explores & stepped & (_EXPLORERS_LEAD * gain < score.value - search.bar)
    retry = stuck & ~hopeless
    descent = descent.replace(
        x=jnp.where(moved, x, descent.x),
        score=select(moved, score, descent.score),
        line=line.replace(
            length=jnp.where(retry, 1, length),
            last_step=jnp.where(stepped, step, 0),
            failures=jnp.where(retry, 0, failures),
        ),
        kink=kink,
        method=descent.method + retry,
        sensed=jnp.where((moved & blind) | retry, 0, jnp.int32(-1)),
        idle=idle,
        gain=gain,
        finished=(stuck & (hopeless | (descent.score.value == jnp.inf)))
        | (lags & blind)
        | (idle > jnp.where(exact, _EXACT_PATIENCE, _INFORMED_PATIENCE)),
    )
    return descent, slope, moved & exact


def lowest(descent: Descent) -> tuple[Array, Score]:
    """The best point of the attempt, which a crossing may have left."""
    kink = descent.kink
    return select(kink.score.beats(descent.score), (kink.x, kink.score), (descent.x, descent.score))


def _crossed(descent: Descent, score: Score, exact: Any, explores: Any) -> tuple[Kink, Array]:
    """Whether to take a step that went uphill.

    If even a short step fails, a kink lies just ahead. Only the slope beyond it can teach BFGS to
    run along it (Lewis and Overton, 2013), as a null step does in a bundle method.
    """
    kink, rise = descent.kink, score.value - descent.score.value
    crosses = (
        (descent.line.failures >= jnp.where(exact, _EXACT_KINK, _LONE_TRIALS + _BLIND_KINK))
        & (descent.informed & jnp.logical_not(explores) & (kink.crossings < _MOST_CROSSINGS))
        & (jnp.logical_not(exact) | (descent.gain > 0))  # The gradient may be wrong.
        & (rise > _LEAST_CROSSING * common.rounding(descent.score.value))
        & (rise < jnp.inf)
        & (True if score.violation is None else score.violation == descent.score.violation)
    )
    x, least = lowest(descent)
    headway = least.value - score.value > _HEADWAY * kink.rise
    onward = kink.replace(crossings=jnp.where(headway, 0, kink.crossings))
    return select(crosses, Kink(kink.crossings + 1, rise, x, least), onward), crosses
