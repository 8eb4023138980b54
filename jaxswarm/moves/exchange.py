"""Changes of several integers at once, repaired on a linear model of the constraints."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxswarm.core.policy import Feedback, Proposal, Search
from jaxswarm.core.score import Score, select, take
from jaxswarm.moves import common
from jaxswarm.moves.move import Move, Report

_REPAIRS = 7  # Unit changes after the first; a cycle of three assignments takes five.
_MOST_MODELLED = 2**15  # Constraints times variables, past which it models the value alone.
# Odds that a candidate begins with a second change, with a swap of two values, or with a leap.
_SECOND_ODDS, _SWAP_ODDS, _LEAP_ODDS = 0.3, 0.2, 0.15
# Each candidate weighs violation, and chance, against the value in its own way.
_WEIGHTS, _NOISES = (1.0, 100.0), (0.02, 1.0)
_PATIENCE = 4  # Evaluations a variable without a gain, after which it accepts a worse point.
_DETOURS = 12  # Such steps in a row, after which it returns to the best point.
_MODEL_LIFE = 3  # Evaluations a variable, before a model that has proved wrong is made again.


class Exchange(struct.PyTreeNode):
    x: Array
    score: Score
    outputs: Array  # The value, the inequalities and the equalities at x.
    slopes: Array  # Their changes for a unit step: (dimension, outputs).
    sensed: Array  # How many of x and its neighbours are in; -1 once all are.
    wrong: Array  # Whether the model has missed since.
    model_age: Array
    stalled: Array
    detours: Array
    gain: Array
    age: Array
    standing: Array  # Of the best point that it knows of.


class ExchangeMove(Move):
    """Iterated local search (Lourenco et al., 2003), with ejection chains (Glover, 1996).

    A candidate changes one or two integers at random, and then others greedily, until the linear
    model has it feasible and no step is a gain. The model comes from x's unit neighbours, so it is
    exact for linear constraints however they are written. Real variables stay as they are,
    so it is left out where they are most of the problem.
    """

    needs: ClassVar[frozenset[str]] = frozenset({"many integers", "few variables"})

    def init(self, search: Search) -> Exchange:
        box, zero, unscored = search.box, jnp.int32(0), search.best.worst()
        outputs, nought = jnp.zeros(1 + sum(_modelled(search)), box.dtype), jnp.zeros((), box.dtype)
        slopes = jnp.zeros((box.dimension, len(outputs)), box.dtype)
        return Exchange(
            search.best_x,
            unscored,
            outputs,
            slopes,
            zero,
            jnp.bool_(True),
            zero,
            zero,
            zero,
            nought,
            zero,
            nought + jnp.inf,
        )

    def enter(self, old: Exchange, search: Search, others: Mapping[str, Any]) -> Exchange:
        zero = jnp.int32(0)
        new = old.replace(x=search.best_x, sensed=zero, detours=zero, standing=search.best.standing)
        return select((search.best.standing != old.standing) | self.finished(old), new, old)

    def finished(self, state: Exchange) -> Array:
        return state.detours > _DETOURS

    def ask(self, state: Exchange, search: Search) -> Proposal:
        def neighbours() -> tuple[Array, Array]:
            taken, live = _plan(state, search)
            return state.x + jnp.where(taken, _unit_steps(state.x, search), 0), live

        def candidates() -> tuple[Array, Array]:
            points = _repaired(state, _kicked(state, search), search)
            column = common.columns(search.n_points)
            repeats = (points[:, :, None] == points[:, None]).all(0) & (column[:, None] < column)
            return points, ~repeats.any(0) & (points != state.x).any(0)

        return Proposal(*lax.cond(state.sensed >= 0, neighbours, candidates))

    def tell(self, state: Exchange, feedback: Feedback, search: Search) -> Exchange:
        evaluation: Any = feedback.evaluation
        parts = zip(
            (evaluation.inequalities, evaluation.equalities), _modelled(search), strict=True
        )
        outputs = jnp.concatenate([evaluation.value[None], *(part for part, n in parts if n)])
        spent = feedback.live.sum(dtype=jnp.int32)
        steps = (
            functools.partial(step, outputs=outputs, feedback=feedback, search=search)
            for step in (_sensed, _stepped)
        )
        state = state.replace(
            age=state.age + spent, model_age=state.model_age + spent, stalled=state.stalled + spent
        )
        return lax.cond(state.sensed >= 0, *steps, state).replace(standing=search.best.standing)

    def phase(self, state: Exchange) -> Array:
        return (state.sensed < 0).astype(jnp.int32)

    def report(self, state: Exchange, search: Search) -> Report:
        own = state.wrong, state.detours / _DETOURS, 0.0
        return Report(spread=state.gain, best=state.score.value, age=state.age, own=own)


def _modelled(search: Search) -> tuple[int, int]:
    counts = search.sizes.inequalities, search.sizes.equalities
    return counts if sum(counts) * search.box.dimension <= _MOST_MODELLED else (0, 0)


def _movable(search: Search) -> Array:
    assert search.box.integral is not None
    return search.box.integral & (search.box.least < search.box.most)


def _unit_steps(x: Array, search: Search) -> Array:
    return jnp.where(x < search.box.most, 1, -1).astype(x.dtype)


def _plan(state: Exchange, search: Search) -> tuple[Array, Array]:
    """Which variable each column steps, and which columns count. The very first is x itself."""
    movable, turn = _movable(search), state.sensed + common.columns(search.n_points)
    taken = movable & (jnp.cumsum(movable, 0, jnp.int32) == turn)
    return taken, taken.any(0) | (turn == 0)


def _sensed(state: Exchange, outputs: Array, feedback: Feedback, search: Search) -> Exchange:
    taken, _ = _plan(state, search)
    base, score = select(
        state.sensed == 0, (outputs[:, 0], feedback.score[0]), (state.outputs, state.score)
    )
    rises = (take(outputs, lax.argmax(taken, 1, jnp.int32)).T - base) * _unit_steps(state.x, search)
    slopes = jnp.where(
        taken.any(1, keepdims=True), jnp.where(jnp.isfinite(rises), rises, 0), state.slopes
    )
    sensed, zero = state.sensed + search.n_points, jnp.int32(0)
    return state.replace(
        score=score,
        outputs=base,
        slopes=slopes,
        sensed=jnp.where(sensed > _movable(search).sum(), -1, sensed),
        wrong=jnp.bool_(False),
        model_age=zero,
        stalled=zero,
    )


def _stepped(state: Exchange, outputs: Array, feedback: Feedback, search: Search) -> Exchange:
    winner, dimension = feedback.score.argbest(), _movable(search).sum(dtype=jnp.int32)
    score, x = feedback.score.take(winner), search.box.snap(take(feedback.points, winner[None]))
    new, better = take(outputs, winner), score.beats(state.score)
    detours = ~better & (state.stalled > _PATIENCE * dimension) & (score.value < jnp.inf)
    moves = ~state.score.beats(score) | detours
    errors = abs(new - state.outputs - (state.slopes * (x - state.x)).sum(0))
    wrong = state.wrong | (moves & ~(errors <= 0.01 * abs(state.slopes).max(0)).all())
    leads = better & (score.standing == search.best.standing)
    return state.replace(
        x=jnp.where(moves, x, state.x),
        score=select(moves, score, state.score),
        outputs=jnp.where(moves, new, state.outputs),
        sensed=jnp.where(wrong & (state.model_age > _MODEL_LIFE * dimension), 0, state.sensed),
        wrong=wrong,
        stalled=jnp.where(better | detours, 0, state.stalled),
        detours=jnp.where(leads & (score.standing != state.standing), 0, state.detours + detours),
        gain=jnp.where(
            better & (state.score.value < jnp.inf), abs(state.score.value - score.value), state.gain
        ),
    )


def _kicked(state: Exchange, search: Search) -> Array:
    """A swarm of points that each differ from x in one or two integers."""
    box, stream, x = search.box, search.stream, state.x
    shape, movable = (box.dimension, search.n_points), _movable(search)
    draws, sides = stream.uniform_pair("kick", shape, box.dtype)
    kind, reach = stream.uniform_pair("kind", shape[1:], box.dtype)
    index = common.columns(box.dimension)[:, None]
    first = movable & (index == lax.argmax(jnp.where(movable, draws, -1), 0, jnp.int32))
    swaps, own = kind < _SWAP_ODDS, jnp.where(first, x, 0).sum(0)
    others = movable & ~first & (~swaps | (x != own))
    second = others & (index == lax.argmax(jnp.where(others, draws, -1), 0, jnp.int32))
    length = jnp.where(kind > 1 - _LEAP_ODDS, jnp.floor(box.width**reach), 1)
    rises = (x <= box.least) | ((x < box.most) & (sides < 0.5))
    stepped = x + jnp.where(rises, length, -length)
    if box.unordered is not None:
        stepped = jnp.where(
            box.unordered, (x + 1 + jnp.floor(sides * box.most)) % box.width, stepped
        )
    swapped = jnp.where(first, jnp.where(second, x, 0).sum(0), own)
    changed = first | (second & (kind < _SWAP_ODDS + _SECOND_ODDS))
    points = jnp.where(swaps & second.any(0), swapped, stepped)
    return jnp.where(changed, jnp.clip(points, box.least, box.most), x)


def _repaired(state: Exchange, kicked: Array, search: Search) -> Array:
    """Each point after the unit steps that the model finds best. None undoes an earlier one."""
    m, p = _modelled(search)
    if not m + p:
        return kicked
    box, movable = search.box, _movable(search)
    # Each output is measured in the change that a typical unit step makes to it.
    typical = abs(state.slopes).sum(0) / jnp.maximum((state.slopes != 0).sum(0), 1)
    typical = jnp.where(typical > 0, typical, jnp.inf)
    slopes = state.slopes / typical
    costs, normals = (jnp.concatenate([part, -part]) for part in (slopes[:, :1], slopes[:, 1:]))
    equal = common.columns(m + p)[:, None] >= m
    slack = 1e3 * float(jnp.finfo(box.dtype).eps) * equal
    if p:
        slack += jnp.pad(search.tolerance, ((m, 0), (0, 0))) / typical[1:, None]  # type: ignore[arg-type]
    weight, noise = (
        low * (high / low) ** draw
        for (low, high), draw in zip(
            (_WEIGHTS, _NOISES),
            search.stream.uniform_pair("taste", kicked.shape[1:], box.dtype),
            strict=True,
        )
    )
    costs += noise * search.stream.normal("whims", (len(costs), len(noise)), box.dtype)

    def violation(values: Array) -> Array:
        return jnp.maximum(jnp.where(equal, abs(values), values) - slack, 0).sum(-2)

    def repair(carry: tuple[Array, Array], _: None) -> tuple[Any, None]:
        points, values = carry
        now, after = violation(values), violation(values + normals[:, :, None])
        allowed = jnp.concatenate(
            [
                movable & (points < box.most) & (points >= state.x),
                movable & (points > box.least) & (points <= state.x),
            ]
        )
        allowed &= (now > 0) | ((after == 0) & (costs < 0) & (normals != 0).any(1, keepdims=True))
        merits = jnp.where(allowed, costs + weight * after, jnp.inf)
        taken = allowed & (common.columns(len(merits))[:, None] == lax.argmin(merits, 0, jnp.int32))
        up, down = jnp.split(taken.astype(box.dtype), 2)
        values += take(normals.T, lax.argmin(merits, 0, jnp.int32)) * taken.any(0)
        return (points + up - down, values), None

    values = (state.outputs[1:] / typical[1:])[:, None] + (
        slopes[:, 1:, None] * (kicked - state.x)[:, None]
    ).sum(0)
    return lax.scan(repair, (kicked, jnp.nan_to_num(values)), length=_REPAIRS)[0][0]
