"""The Levenberg-Marquardt method, for problems that show their residuals."""

from __future__ import annotations

from typing import Any, ClassVar

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxswarm.core.minima import USUAL_AGREEMENT
from jaxswarm.core.policy import Feedback, Search
from jaxswarm.core.score import Score, select, take
from jaxswarm.moves import common, linalg
from jaxswarm.moves.walk import Point, Verdict, WalkMove

_FIRST_DAMPING, _DAMPINGS = 3.0, (1e-20, 1e20)
_FASTEST_RELIEF = 0.2  # Of the damping, after a step that went as predicted.
_LANDING = 0.99  # A step that goes this share of the way to a wall ends on it.
_LEAST_GAIN = 1e-12  # As a share of the sum of squares.
_PATIENCE, _MOST_FAILURES = 4, 8
# Whether residuals are noise is told by their Box-Pierce statistic over a few lags: surely below
# its 95% point, and surely not above 25. That says something only if the statistic was high at the
# start, which shows that their order matters.
_LAGS, _NOISE_BELOW, _MISFIT_ABOVE, _ORDERED_ABOVE = 4, 9.5, 25, 20
# Starts that must agree, on noise and on a misfit; and where a parameter is idle or on a wall.
_AGREEMENT, _AGREEMENT_IN_DOUBT = (2, USUAL_AGREEMENT), (USUAL_AGREEMENT, 60)
_EXACT_FROM = 0.02  # The share of the residuals that rounding explains, in an exact fit.
_DEGENERATE_BELOW = 0.6  # A power of the rounding unit, for the least pivot.
_LEAST_PROMISE = 0.05  # As a share of the best candidate's value.


class Model(struct.PyTreeNode):
    """|r + J s|^2 / |r|^2 = 1 + 2 slope . s + s . normal s, about x."""

    x: Array
    score: Score
    slope: Array
    normal: Array


class Marquardt(struct.PyTreeNode):
    model: Model
    damping: Array
    failures: Array  # In a row.
    predicted: Array  # The share of the value that the step under way should take off.
    corrects: Array  # Whether that step is a second one, from a trial that failed.
    idle: Array
    structure: Array  # Of the residuals: here,
    first_structure: Array  # and at the start.


class MarquardtMove(WalkMove):
    """(J^T J + damping |r|^2 I + W) s = -J^T r (Levenberg, 1944; Marquardt, 1963).

    The damping follows Nielsen (1999), and scales with |r|^2 as by Yamashita and Fukushima (2001).
    W is |J^T r| over the distance to the wall ahead (Coleman and Li, 1996), so that a variable
    nears a wall gradually, while the others follow. A step that fails has often only left the floor
    of a curved valley, so one more is taken from there before the damping rises.
    """

    needs: ClassVar[frozenset[str]] = frozenset({"residuals", "few variables"})
    uses: ClassVar[frozenset[str]] = frozenset({"residual slopes"})
    replaces: ClassVar[frozenset[str]] = frozenset({"descent", "multistart", "hops"})
    scouted_swarms: ClassVar[int] = 2
    copy_odds: ClassVar[float] = 0.5

    def outputs(self, source: Any) -> Array:
        return source.residuals

    def n_outputs(self, search: Search) -> int:
        return search.sizes.residuals

    def promise(self, feedback: Feedback, search: Search) -> Score:
        """The least sum of squares on the line from the best candidate's residuals to each one's.

        By value alone, a peak outside the data would beat one in the right place that is too tall.
        """
        assert feedback.evaluation is not None
        score, leader = feedback.score, feedback.score.argbest()
        value = take(score.value, leader)
        residuals = feedback.evaluation.residuals * lax.rsqrt(value)
        base = take(residuals, leader[None])
        change = residuals - base
        share = jnp.minimum((change * base).sum(0), 0) ** 2 / (change * change).sum(0)
        promises = (share > _LEAST_PROMISE) & (score.value < jnp.inf)
        return score.replace(value=jnp.where(promises, value * (1 - share), score.value))

    def begin(self, search: Search) -> Marquardt:
        box, zero = search.box, jnp.int32(0)
        flat, nought = jnp.zeros(box.dimension, box.dtype), jnp.zeros((), box.dtype)
        model = Model(flat[:, None], search.best.worst(), flat, flat[:, None] * flat)
        damping = nought + _FIRST_DAMPING
        return Marquardt(model, damping, zero, nought, jnp.bool_(False), zero, nought, nought)

    def accepts(self, state: Marquardt, point: Point, search: Search) -> Array:
        return point.score.beats(state.model.score)

    def step(self, state: Marquardt, point: Point, search: Search) -> tuple[Marquardt, Verdict]:
        eps, old = float(jnp.finfo(search.box.dtype).eps), state.model.score.value
        accepted, first = self.accepts(state, point, search), old == jnp.inf
        here, structure = _model_of(point)
        gain = 1 - point.score.value / old
        corrects = ~accepted & ~state.corrects & (point.score.value < jnp.inf)
        failures = jnp.where(accepted, 0, state.failures + ~corrects)

        relief = jnp.clip(1 - (2 * gain / state.predicted - 1) ** 3, _FASTEST_RELIEF, 2)
        least_gain = max(_LEAST_GAIN, 8 * eps)
        relief = jnp.where(state.predicted > least_gain, relief, _FASTEST_RELIEF**3)
        factor = jnp.where(accepted, jnp.where(first, 1, relief), (2 << failures).astype(old.dtype))
        damping = jnp.clip(state.damping * jnp.where(corrects, 1, factor), *_DAMPINGS)

        model = select(accepted, here, state.model)
        base = select(accepted | corrects, here, state.model)
        own_damping = damping * model.score.value / base.score.value
        target, step, pivots = _solved(base, own_damping, search)
        predicted = -(step * (2 * base.slope + (base.normal * step[:, None]).sum(0))).sum()
        predicted = jnp.where(corrects, state.predicted, predicted)

        # How much of the residuals is rounding, going by what that of x does to them.
        sizes = search.box.relative(model.x)[:, 0] ** 2
        rounding = eps * jnp.sqrt((sizes * linalg.diagonal(model.normal)).sum())
        undamped = damping * (step * step).sum() <= predicted
        settled = accepted & (predicted <= least_gain) & undamped
        stuck = ~accepted & (
            (state.predicted <= least_gain + rounding) | (failures > _MOST_FAILURES)
        )
        value = model.score.value
        hopeless = common.HOPELESS_LEAD * jnp.maximum(gain, predicted) * value < value - search.bar
        idle = jnp.where(accepted, jnp.where(hopeless, state.idle + 1 + undamped, 0), state.idle)

        structure = jnp.where(accepted, structure, state.structure)
        first_structure = jnp.where(first, structure, state.first_structure)
        regular = pivots.min() > eps**_DEGENERATE_BELOW
        convincing = _convincing(structure, first_structure, regular)
        verdict = Verdict(
            x=model.x,
            score=model.score,
            target=target,
            slope=jnp.where(accepted, 2 * value * model.slope, 0),
            converged=settled | stuck | (value == 0),
            gives_up=idle >= _PATIENCE,
            convincing=jnp.where((rounding > _EXACT_FROM) | (value == 0), 0, convincing),
        )
        return Marquardt(
            model, damping, failures, predicted, corrects, idle, structure, first_structure
        ), verdict


def _convincing(structure: Array, first_structure: Array, regular: Array) -> Array:
    """How many starts must agree on a minimum: few if it leaves only noise to explain."""
    misfit = ((structure - _NOISE_BELOW) / (_MISFIT_ABOVE - _NOISE_BELOW)).clip(0, 1)
    misfit = jnp.where(first_structure > _ORDERED_ABOVE, misfit, 1)
    fewest, most = select(regular, _AGREEMENT, _AGREEMENT_IN_DOUBT)
    return jnp.ceil(fewest + (most - fewest) * misfit**2).astype(jnp.int32)


def _model_of(point: Point) -> tuple[Model, Array]:
    """The model at a point, and n times the sum of its residuals' squared autocorrelations."""
    value = point.score.value
    scale = jnp.where(value > 0, lax.rsqrt(value), 0)  # So that no product overflows.
    residuals, jacobian = lax.optimization_barrier((scale * point.outputs, scale * point.jacobian))
    slope, normal = (jacobian * residuals).sum(1), linalg.product(jacobian, jacobian.T)
    correlations = [(residuals[lag:] * residuals[:-lag]).sum() for lag in range(1, _LAGS + 1)]
    structure: Any = len(residuals) * sum(each**2 for each in correlations)
    return Model(point.x, point.score, slope, normal), structure


def _solved(model: Model, damping: Array, search: Search) -> tuple[Array, Array, Array]:
    """The next point, the step to it, and each variable's pivot: 0 if it is on a wall or idle."""
    box, slope, eps = search.box, model.slope, float(jnp.finfo(search.box.dtype).eps)
    wall = jnp.where(slope[:, None] > 0, box.lower, box.upper)
    room = abs(box.relative(wall - model.x))[:, 0]
    if box.periodic is not None:
        room = jnp.where(box.periodic[:, 0], jnp.inf, room)
    held = (box.width == 0)[:, 0] | (False if box.integral is None else box.integral[:, 0])
    free = ~held & (room > 0)
    curvature = linalg.diagonal(model.normal)
    added = damping + abs(slope) / room + 4 * eps * curvature
    matrix = linalg.with_diagonal(
        jnp.where(free[:, None] & free, model.normal, 0), jnp.where(free, added, 1)
    )
    step, pivots = linalg.sweep(matrix, jnp.where(free, -slope, 0)[:, None])
    step = jnp.where(jnp.isfinite(step), step, 0)
    lands = ((step[:, 0] * slope < 0) & (abs(step[:, 0]) >= _LANDING * room))[:, None]
    target = box.confine(jnp.where(lands, wall, model.x + box.width * step))
    pivots = jnp.where(held, 1, jnp.where(free, pivots - added / (curvature + added), 0))
    return target, box.relative(box.difference(target, model.x))[:, 0], pivots
