"""Chooses a point by a surrogate: its minimum in a region, or where it knows least."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxswarm.core.policy import Search
from jaxswarm.core.score import take
from jaxswarm.moves.common import columns
from jaxswarm.moves.linalg import product, sweep, with_diagonal
from jaxswarm.moves.surrogate import Surrogate

# A step seeks the minimum, fills a gap in the region, or looks over the whole box.
MINIMUM, GAP, SURVEY = range(3)
_DRAWN, _SPARE, _ROUNDS, _A_ROUND = 104, 8, 5, 12
_DAMPINGS = (0, 0.03, 0.12, 0.4, 1, 2.5, 8)  # In slopes over the radius.
_NARROWING = 0.45  # Of each round's random draws.
_INTEGERS_CHANGED = 0.7  # In a candidate, on average.
_VIOLATION_WEIGHT = 1e4
_NEAREST, _NEAREST_TO_BUSY = 1e-4, 0.25  # In radii.


class Wish(NamedTuple):
    kind: Array
    radius: Array
    daring: Array  # Standard deviations that count in a point's favour.
    busy: Array  # Points that are under way; NaN where there is none.


def chosen(model: Surrogate, spread: Array, wish: Wish, search: Search) -> tuple[Array, Array]:
    """The point, and the change in value that the model expects. `spread` undoes its metric."""
    box, centre = search.box, model.frame.centre

    def merits(points: Array, bonus: Any = 0) -> Array:
        predicted = model.predict(points)
        merit = predicted[0] - bonus + _VIOLATION_WEIGHT * jnp.maximum(predicted[1:], 0).sum(0)
        return jnp.where(
            _is_ruled_out(model, points, wish, search) | jnp.isnan(merit), jnp.inf, merit
        )

    def best(points: Array, merit: Array) -> Array:
        return take(points, lax.argmin(merit, 0, jnp.int32)[None])

    def inside(points: Array) -> Array:
        length = model.unit * jnp.sqrt(
            (product(model.frame.metric, model.frame.offsets(points)) ** 2).sum(0)
        )
        pulled = centre + jnp.minimum(wish.radius / length, 1) * box.difference(points, centre)
        if box.integral is not None:
            is_next = box.integral & ((abs(points - centre) <= 1) | _unordered(search))
            pulled = jnp.where(is_next, points, pulled)
        return box.snap(box.confine(pulled))

    def about(x: Array, radius: Array, count: int, round_: Any) -> Array:
        stream = search.stream.fold(round_, 1)
        steps = product(spread, stream.normal("about", (box.dimension, count), box.dtype))
        points = x + box.width * radius / np.sqrt(box.dimension).astype(box.dtype) * steps
        if box.integral is None:
            return points
        # However small the region, some candidates change an integer.
        change, side = stream.uniform_pair("discrete", points.shape, box.dtype)
        changes = box.integral & (change < _INTEGERS_CHANGED / box.integral.sum())
        other = jnp.where(
            _unordered(search), box.lower + box.width * side, x + jnp.where(side < 0.5, -1, 1)
        )
        return box.snap(jnp.where(changes, other, jnp.where(_unordered(search), x, points)))

    def refine(x: Array, round_: Array) -> tuple[Array, None]:
        drawn = about(
            x, wish.radius * _NARROWING ** (1 + round_.astype(box.dtype)), _A_ROUND, round_ + 1
        )
        points = inside(
            jnp.concatenate([x, _newton(model, x, wish.radius / model.unit, search), drawn], 1)
        )
        return best(points, merits(points)), None

    local = inside(about(centre, wish.radius, _DRAWN, 0))
    anywhere = box.snap(search.sample("survey", _DRAWN))
    # Half of a survey keeps some variables of the centre, as few of them may matter.
    kept = search.stream.uniform("kept", anywhere.shape) < (columns(_DRAWN) % 4) / np.float32(4)
    # If nothing near is left to try, any new point will do: the last few are always from anywhere.
    spare = (columns(_DRAWN) >= _DRAWN - _SPARE) & (wish.kind != SURVEY)
    points = jnp.where(
        spare, anywhere, jnp.where(wish.kind == SURVEY, jnp.where(kept, centre, anywhere), local)
    )
    merit = merits(points, wish.daring * model.deviation(points))
    placed = jnp.where(spare, jnp.inf, merit).min() < jnp.inf
    x = best(points, jnp.where(spare & placed, jnp.inf, merit))
    refines = placed & (wish.kind == MINIMUM)
    x = lax.cond(refines, lambda: lax.scan(refine, x, columns(_ROUNDS))[0], lambda: x)
    return x, model.value_unit * model.predict(x)[0, 0]


def curvature(model: Surrogate, x: Array) -> tuple[Array, Array]:
    """The slope and the Hessian of the predicted value, in widths of the box."""

    def slope(step: Array) -> tuple[Array, Array]:
        found = jax.grad(
            lambda step: model.predict(x + model.frame.box.width * step[:, None])[0, 0]
        )(step)
        return found, found

    hessian, found = jax.jacfwd(slope, has_aux=True)(jnp.zeros_like(x[:, 0]))
    return found, hessian


def _unordered(search: Search) -> Any:
    return False if search.box.unordered is None else search.box.unordered


def _newton(model: Surrogate, x: Array, radius: Array, search: Search) -> Array:
    """For several dampings, a Newton step on the model plus damping |z|^2 / 2."""
    box, metric = search.box, model.frame.metric
    (slope, hessian), norm = curvature(model, x), product(metric.T, metric)
    offset = model.frame.offsets(x)
    pressed = ((x <= box.lower)[:, 0] & (slope > 0)) | ((x >= box.upper)[:, 0] & (slope < 0))
    free = ~(
        pressed | (box.width == 0)[:, 0] | (False if box.integral is None else box.integral[:, 0])
    )
    # At the region's edge the slope is the damping times this pull toward the centre.
    pull = jnp.where(free, product(norm, offset)[:, 0], 0)
    unit = (
        jnp.sqrt(jnp.where(free, slope**2, 0).sum() / ((pull**2).sum() + 1e-30))
        * jnp.sqrt((offset[:, 0] * pull).sum())
        / radius
    )

    def step(damping: Array) -> Array:
        matrix = with_diagonal(jnp.where(free[:, None] & free, hessian + damping * norm, 0), ~free)
        return sweep(matrix, jnp.where(free, -slope - damping * pull, 0)[:, None])[0][:, 0]

    steps = jax.vmap(step, out_axes=1)(unit * jnp.asarray(_DAMPINGS, box.dtype))
    return x + box.width * jnp.where(jnp.isfinite(steps), steps, 0)


def _is_ruled_out(model: Surrogate, points: Array, wish: Wish, search: Search) -> Array:
    """Whether a point is all but known, is beside one under way, or is nearest to a failure."""
    archive, frame, radius = search.archive, model.frame, wish.radius / model.unit
    assert archive is not None
    distances, failed = frame.distances(points, archive.points), archive.score.value == jnp.inf
    nearest, failure = (
        jnp.where(archive.filled & kind, distances, jnp.inf).min(1) for kind in (~failed, failed)
    )
    busy = jnp.nan_to_num(frame.distances(points, wish.busy), nan=jnp.inf).min(1)
    noise = float(jnp.finfo(points.dtype).eps) ** 0.45 * jnp.sqrt(
        frame.products(points, frame.centre)[1][:, 0]
    )
    return (
        (jnp.minimum(nearest, failure) <= _NEAREST * radius + noise)
        | (failure < nearest)
        | (busy < _NEAREST_TO_BUSY * radius)
    )
