"""Sequential quadratic programming, for problems that show each constraint."""

from __future__ import annotations

from typing import Any, ClassVar

import jax.numpy as jnp
from jax import Array, lax

from jaxswarm.core.evaluation import Slopes
from jaxswarm.core.policy import Search
from jaxswarm.core.score import take
from jaxswarm.moves import common, quadratic
from jaxswarm.moves.curvature import Dense
from jaxswarm.moves.linalg import diagonal
from jaxswarm.moves.sqp_state import (
    SQP,
    Model,
    Step,
    among_all,
    excess,
    free_variables,
    infeasibility,
    is_equality,
    merit_fall,
    violation_of,
)
from jaxswarm.moves.walk import Point, Verdict, WalkMove

# Lengths are in widths of the box.
_FIRST_RADIUS, _SHRINK, _GROW = 0.15, 0.3, 2.0
_FIRST_STEPS, _FIRST_INTEGER_STEPS = (0.03, 0.3), (0.3, 300)  # Before the curvature is known.
_LONGEST_STEP = 0.35  # A power of the rounding unit, for the step that ignores all constraints.
_MARGIN, _WIDEST_MARGIN = 1.5, 1e-4  # The first is in errors of the last step.
_DIVE_ODDS = 0.6  # That an attempt moves the integers too.
_SPARE_ROWS = 16  # A step sees the nearest inequalities: two for each variable, and these.
_PENALTY_ABOVE, _PENALTY_DECAY = 1.5, 0.4
_LEAST_BEND = 0.2  # Of the model's, below which an update is damped.
_LEAST_GAIN, _LEAST_REPAIR = 1e-12, 0.02  # As shares of the value, and of the violation.
_PATIENCE, _MOST_NUDGES = 4, 6
_MOST_STEPS = 30  # For each variable. The penalties change, so steps could go round in a circle.


class SQPMove(WalkMove):
    """Each step solves min g . s + s . B s / 2 with c + A s <= 0, in the box and a trust region.

    B is the damped BFGS estimate of the Lagrangian's Hessian, and a step must lower the merit
    f + sum penalty |violation|, with each penalty just above its multiplier (Powell, 1978). So no
    constraint's units matter. A step that fails is corrected once for the constraints' curvature
    (Fletcher, 1982). Where the linear constraints conflict, it lowers their squared distances.
    Integers are held, or rounded one at a time within the program until the region is too small.
    """

    needs: ClassVar[frozenset[str]] = frozenset({"each constraint", "few variables"})
    uses: ClassVar[frozenset[str]] = frozenset({"gradient", "constraint slopes"})
    replaces: ClassVar[frozenset[str]] = frozenset(
        {"descent", "multistart", "hops", "least squares"}
    )
    falls_back: ClassVar[bool] = True

    def outputs(self, source: Any) -> Array:
        axis, value = (1, source.value) if isinstance(source, Slopes) else (0, source.value[None])
        parts = value, source.inequalities, source.equalities
        return jnp.concatenate([part for part in parts if part is not None], axis)

    def n_outputs(self, search: Search) -> int:
        return 1 + search.sizes.inequalities + search.sizes.equalities

    def begin(self, search: Search) -> SQP:
        box, sizes, zero = search.box, search.sizes, jnp.int32(0)
        count = min(sizes.inequalities, 2 * box.dimension + _SPARE_ROWS) + sizes.equalities
        flat, each, rows = (
            jnp.zeros(n, box.dtype) for n in (box.dimension, self.n_outputs(search) - 1, count)
        )
        nought, no = jnp.zeros((), box.dtype), jnp.bool_(False)
        dives = box.integral is not None and search.stream.uniform("dives", ()) < _DIVE_ODDS
        firsts = [
            common.log_uniform(search, "first", *each)
            for each in (_FIRST_INTEGER_STEPS, _FIRST_STEPS)
        ]
        return SQP(
            model=Model(
                flat[:, None],
                search.best.worst(),
                each,
                each,
                flat,
                common.columns(count),
                rows[:, None] * flat,
            ),
            last=Step(flat, rows, flat, nought, no, no),
            inverse_hessian=flat[:, None] * flat,
            informed=no,
            penalties=each,
            margins=each,
            radius=nought + jnp.where(dives, 1, _FIRST_RADIUS),
            first_step=jnp.where(dives, firsts[0], firsts[1]),
            first_value=nought,
            dives=jnp.bool_(dives),
            idle=zero,
            steps=zero,
            nudges=zero,
        )

    def accepts(self, state: SQP, point: Point, search: Search) -> Array:
        model, score = state.model, point.score
        first = violation_of(model.score) == jnp.inf
        evaluated = (score.value < jnp.inf) | (model.score.value == jnp.inf)
        better = merit_fall(state, score.value, point.outputs[1:], search) > 0
        better |= (score.value < jnp.inf) & (model.score.value == jnp.inf)
        return (violation_of(score) < jnp.inf) & (first | (evaluated & better))

    def trusts(self, state: SQP, jacobian: Array, search: Search) -> Array | bool:
        """An `Int`, or an integer that is used as an index, has no slope."""
        if search.box.integral is None:
            return True
        return ~(free_variables(state, search) & search.box.integral[:, 0] & ~jacobian.any(1)).any()

    def step(self, state: SQP, point: Point, search: Search) -> tuple[SQP, Verdict]:
        box, old, last = search.box, state.model, state.last
        eps, first = float(jnp.finfo(box.dtype).eps), violation_of(old.score) == jnp.inf
        accepted, length = self.accepts(state, point, search), abs(last.step).max()
        fall = merit_fall(state, point.score.value, point.outputs[1:], search)
        # What the linear constraints missed, which is their curvature.
        errors = (
            take(point.outputs[1:], old.chosen)
            - take(old.values, old.chosen)
            - (old.rows * last.step).sum(1)
        )
        strayed = jnp.where(errors != 0, abs(errors) / take(old.norms, old.chosen), 0).max()
        corrects = ~accepted & ~last.corrects & (strayed > 100 * eps) & (strayed < length / 2)
        corrects &= (point.score.value == jnp.inf) | (
            merit_fall(state, point.score.value, point.outputs[1:] - among_all(errors, old), search)
            > 0
        )

        state = common.when(
            accepted, lambda state: _moved(state, point, errors, first, search), state
        )
        radius = jnp.where(
            fall > last.predicted / 2, jnp.maximum(state.radius, _GROW * length), state.radius
        )
        radius = jnp.where(
            accepted,
            radius,
            jnp.where(corrects, state.radius, _SHRINK * jnp.minimum(length, state.radius)),
        )
        state = state.replace(radius=jnp.where(first, state.radius, jnp.minimum(radius, 1)))

        model, value = state.model, state.model.score.value
        feasible = violation_of(model.score) == 0
        size = jnp.where(value < jnp.inf, abs(value) + eps**0.5 * abs(state.first_value - value), 0)
        least_gain = max(_LEAST_GAIN, 4 * eps) * size
        tiny = state.radius < eps * (abs(box.relative(model.x)).max() + eps**0.5)
        stalled = ~first & (
            tiny | (~accepted & ~last.restores & (abs(last.predicted) <= least_gain))
        )
        nudges = state.nudges + (stalled & ~feasible)
        state = state.replace(
            nudges=nudges,
            radius=jnp.where(stalled, jnp.maximum(state.radius, eps**0.25), state.radius),
        )
        state, target, repair = _planned(state, jnp.where(corrects, errors, 0), corrects, search)

        last = state.last
        predicted, settled = last.predicted, feasible & (target == model.x).all()
        settled |= feasible & (abs(predicted) <= least_gain) & ~last.restores & state.informed
        merit = value + (state.penalties * excess(model.values, state.margins, search)).sum()
        hope = common.HOPELESS_LEAD * jnp.maximum(abs(predicted), jnp.where(first, jnp.inf, fall))
        hopeless = jnp.where(last.restores, repair < _LEAST_REPAIR, hope < merit - search.bar)
        idle = jnp.where(hopeless, state.idle + (accepted | last.restores), 0)
        leeway = (
            0
            if search.tolerance is None
            else (state.penalties[search.sizes.inequalities :] * search.tolerance[:, 0]).sum()
        )
        return state.replace(idle=idle, steps=state.steps + 1), Verdict(
            x=model.x,
            score=model.score,
            target=target,
            slope=jnp.zeros_like(model.slope),
            converged=settled | (stalled & feasible) | (feasible & (nudges > 0)),
            gives_up=(idle >= _PATIENCE)
            | (state.steps > _MOST_STEPS * (box.dimension + 8))
            | (nudges > _MOST_NUDGES)
            | (target == model.x).all() & (nudges > 1),
            leeway=2 * leeway,
        )


def _moved(state: SQP, point: Point, errors: Array, first: Array, search: Search) -> SQP:
    """The state with its model at a new point, and the curvature that the step there showed."""
    box, old, last, m = search.box, state.model, state.last, search.sizes.inequalities
    eps, free = float(jnp.finfo(box.dtype).eps), free_variables(state, search)
    jacobian = jnp.where(free[:, None], point.jacobian, 0)
    slope, normals, values = jacobian[:, 0], jacobian[:, 1:], point.outputs[1:]
    norms, chosen = abs(normals).sum(0), old.chosen
    if len(chosen) < len(values):
        nearness = jnp.where(norms > 0, values / norms, -jnp.inf)[:m]
        order = lax.sort((-nearness, common.columns(m)), num_keys=1, is_stable=False)[1]
        chosen = jnp.concatenate(
            [order[: len(chosen) - search.sizes.equalities], common.columns(len(values))[m:]]
        )
    rows = take(normals, chosen).T

    # Aiming inside by the last step's error makes most points feasible, and costs little.
    sizes = abs(box.relative(point.x)) + eps**0.25
    floor = (
        4 * eps if "guards" not in search.shows or "gradient" in search.shows else 4 * eps**0.5
    ) * (abs(normals) * sizes).sum(0)
    missed = among_all(errors, old)
    margins = jnp.where(first, 0, jnp.clip(_MARGIN * missed, 0, _WIDEST_MARGIN * norms)) + floor

    s = box.relative(box.difference(point.x, old.x))[:, 0]
    y = (
        slope
        - old.slope
        + ((take(normals, old.chosen).T - old.rows) * last.multipliers[:, None]).sum(0)
    )
    bend, expected = (s * y).sum(), (s * last.push).sum()
    damped = bend < _LEAST_BEND * expected
    share = jnp.where(damped, (1 - _LEAST_BEND) * expected / (expected - bend), 1)
    y = share * y + (1 - share) * last.push
    # In units of the slope, so that no product overflows.
    unit = jnp.where(
        slope.any(), abs(slope).max(), jnp.where(old.slope.any(), abs(old.slope).max(), 1)
    )
    estimate = Dense(state.inverse_hessian * unit).updated(
        s, y / unit, ~state.informed, rescales=~damped
    )
    inverse = estimate.inverse / unit
    learns = ~first & ~last.restores & (expected > 0) & jnp.isfinite(inverse).all()
    inverse = jnp.where(learns, inverse, state.inverse_hessian)
    sound = (jnp.where(free, diagonal(inverse), 1) > 0).all() & (
        last.restores | (expected > 0) | ~s.any()
    )
    informed = (state.informed | learns) & sound
    inverse = jnp.where(informed, inverse, jnp.diag(jnp.ones_like(slope)) * state.first_step / unit)
    inverse *= jnp.minimum(eps**-_LONGEST_STEP / (diagonal(inverse).max() * unit), 1)
    return state.replace(
        model=Model(point.x, point.score, values, norms, slope, chosen, rows),
        inverse_hessian=jnp.where(free[:, None] & free, inverse, 0),
        informed=informed,
        margins=margins,
        first_value=jnp.where(old.score.value < jnp.inf, state.first_value, point.score.value),
    )


def _planned(
    state: SQP, errors: Array, corrects: Array, search: Search
) -> tuple[SQP, Array, Array]:
    """The state with its next step, where that leads, and the share of the violation it removes."""
    box, model, n = search.box, state.model, search.box.dimension
    eps, nudged = float(jnp.finfo(box.dtype).eps), state.nudges > 0
    state = state.replace(
        margins=jnp.maximum(state.margins, nudged * eps * 30.0**state.nudges * model.norms)
    )
    equal = take(jnp.asarray(is_equality(search)), model.chosen)
    norms = take(model.norms, model.chosen)
    values = take(model.values + jnp.where(is_equality(search), 0, state.margins), model.chosen)
    violated = equal | (values > 0)
    furthest = jnp.where(violated & (norms > 0), abs(values) / norms, 0).max()
    # Far from feasible, a step asks for only as much as its region has room for.
    asked = (
        jnp.where(violated, jnp.minimum(0.7 * state.radius / furthest, 1) * values, values) + errors
    )

    low, high = (box.relative(side - model.x)[:, 0] for side in (box.least, box.most))
    if box.periodic is not None:
        walled = ~box.periodic[:, 0]
        low, high = jnp.where(walled, low, -1), jnp.where(walled, high, 1)
    reach, lattice = state.radius, None
    if box.integral is not None:
        unit = jnp.where(box.integral, 1 / box.width, 0)[:, 0]
        reach = jnp.where(unit > 0, jnp.floor(reach / unit + 1e-3) * unit, reach)
        order, threshold = search.stream.uniform_pair("dive", (n,), box.dtype)
        lattice = quadratic.Lattice(
            jnp.where(free_variables(state, search), unit, 0), order, threshold
        )
    lower = jnp.concatenate([jnp.maximum(low, -reach), jnp.where(equal, -asked, -jnp.inf)])
    upper = jnp.concatenate([jnp.minimum(high, reach), -asked])
    blind = nudged | (model.score.value == jnp.inf)
    slope = jnp.where(blind, 0, model.slope)
    step, multipliers = quadratic.solve(
        quadratic.Program(state.inverse_hessian, slope, model.rows, lower, upper), lattice
    )
    push = -(slope + multipliers[:n] + (model.rows * multipliers[n:, None]).sum(0))

    step = jnp.where(jnp.isfinite(step), step, 0).clip(lower[:n], upper[:n])[:, None]
    target = model.x + box.width * step
    # A bound that is active holds exactly.
    on_wall = (multipliers[:n] != 0) & (
        abs(step[:, 0] - jnp.where(multipliers[:n] > 0, high, low)) < eps**0.75
    )
    target = jnp.where(
        on_wall[:, None], jnp.where(multipliers[:n, None] > 0, box.most, box.least), target
    )
    target = box.snap(box.confine(target))
    step, multipliers = box.relative(box.difference(target, model.x))[:, 0], multipliers[n:]

    change = (model.rows * step).sum(1)
    misses = jnp.where(equal, abs(asked + change), asked + change)
    conflict = (
        jnp.where(norms > 0, misses / norms, 0).max()
        > 0.01 * jnp.minimum(furthest, state.radius) + eps**0.6
    )
    restores = blind | conflict

    penalties = jnp.maximum(
        _PENALTY_ABOVE * among_all(abs(multipliers), model), _PENALTY_DECAY * state.penalties
    )
    last = Step(step, multipliers, push, state.last.predicted, restores, corrects)
    state = state.replace(penalties=jnp.where(restores, state.penalties, penalties), last=last)
    ahead = model.values + among_all(change, model)
    value = model.score.value + (step * (model.slope + push / 2)).sum()
    predicted = jnp.where(corrects, last.predicted, merit_fall(state, value, ahead, search))
    repair = 1 - infeasibility(ahead, state, search) / infeasibility(model.values, state, search)
    return state.replace(last=last.replace(predicted=predicted)), target, jnp.nan_to_num(repair)
