"""Coordinate probes about the best point."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxswarm.core.policy import Feedback, Proposal, Search
from jaxswarm.core.score import Score, select, take
from jaxswarm.moves import automata, common
from jaxswarm.moves.move import Move, Report

# A probe reaches far, near, or as far as its coordinate's last success.
_FAR, _NEAR, _LOCAL = _REACHES = range(3)
# Far probes keep a fixed share: small sure gains must not crowd out the rare large ones.
_FIXED_ODDS = (4, 0.05, 0.05)
_REWARD_RATE, _PENALTY_RATE = 0.1, 0.02
# Lengths, in widths of the box.
_BORDER = 0.003  # Between near and far.
_MOST_LOCAL, _RENEWED_LOCAL = 0.01, 0.001
_SHRINK = 0.6  # Of a local step that missed.
_WRAPS_FROM = 0.7  # Far probes above this quantile come in again at the other wall.
_GOLDEN = (5**0.5 - 1) / 2


class Probes(struct.PyTreeNode):
    context: Array
    anchor: Score  # The best score before this step.
    merged: Array  # Whether the context is a merger, which column 0 evaluates.
    promised: Array  # The gain that it brings if the coordinates are independent.
    separability: Array  # How often mergers keep that promise.
    local_step: Array
    phase: Array  # Steps of the golden ratio leave no gap for a narrow well to hide in.
    reach_odds: Array
    swept: Array
    last_gain: Array
    leaps: Array  # How many far probes have lately helped.


class ProbeMove(Move):
    """Each point changes one coordinate of a context vector, and the changes that help are merged.

    The context vector is that of van den Bergh and Engelbrecht (2004), as AIO uses it. A learning
    automaton picks how far to reach. This solves separable problems with many minima.
    """

    def init(self, search: Search) -> Probes:
        nought = jnp.zeros((), search.box.dtype)
        return Probes(
            context=search.best_x,
            anchor=search.best,
            merged=jnp.bool_(False),
            promised=nought,
            separability=nought,
            local_step=jnp.full_like(search.best_x, _MOST_LOCAL),
            phase=search.stream.uniform("phase", search.best_x.shape, search.box.dtype),
            reach_odds=automata.uniform(len(_REACHES)),
            swept=jnp.int32(0),
            last_gain=nought,
            leaps=nought,
        )

    def enter(self, probes: Probes, search: Search, others: Mapping[str, Any]) -> Probes:
        moved = probes.replace(context=search.best_x, anchor=search.best, merged=jnp.bool_(False))
        return select(probes.anchor.standing != search.best.standing, moved, probes)

    def ask(self, probes: Probes, search: Search) -> Proposal:
        box, count, column = search.box, search.n_points, common.columns(search.n_points)
        chosen = _coordinates(probes, search)
        odds = probes.reach_odds + jnp.asarray(_FIXED_ODDS, jnp.float32)
        reach = automata.choose(jnp.tile(odds[:, None], count), search.stream, "reach")
        far = reach == _FAR
        same_coordinate = (column[:, None] - column) % box.dimension == 0
        repeats = ((column[:, None] < column) & same_coordinate & far[:, None]).sum(0, jnp.int32)
        phase = (jnp.where(chosen, probes.phase, 0).sum(0) + _GOLDEN * repeats) % 1
        size, side = search.stream.uniform_pair("probe", (count,), box.dtype)
        size, side = jnp.where(far, abs(2 * phase - 1), size), jnp.where(far, phase, side)
        length = box.width * jnp.where(
            reach == _LOCAL,
            probes.local_step * 10 ** (size - 0.5),
            jnp.where(far, _BORDER + 0.2 * size + 0.8 * size**5, _BORDER * 0.01**size),
        )
        if box.integral is not None:
            length = jnp.where(box.integral, jnp.maximum(length, 1), length)
            # A step into a wall would round to no change.
            inward = jnp.where(
                probes.context >= box.most, 0, jnp.where(probes.context <= box.least, 1, side)
            )
            side = jnp.where(box.integral, inward, side)
        moved = probes.context + jnp.where(side < 0.5, -length, length)
        wrapped = moved + jnp.where(side < 0.5, box.width, -box.width)
        moved = jnp.where(box.outside(moved) & (size > _WRAPS_FROM) & far, wrapped, moved)
        if box.unordered is not None:
            other = (box.snap(probes.context) + 1 + jnp.floor(size * box.most)) % box.width
            moved = jnp.where(box.unordered, other, moved)
        return Proposal(jnp.where(chosen, moved, probes.context), tags=reach)

    def tell(self, probes: Probes, feedback: Feedback, search: Search) -> Probes:
        box, score, count, reach = search.box, feedback.score, search.n_points, feedback.tags
        chosen, ranks = _coordinates(probes, search), search.relax(score).ranks()
        base = select(probes.merged, score[0], probes.anchor)
        helped = chosen & search.beats(score, base)
        winner = helped & (ranks == jnp.where(helped, ranks, count).min(1, keepdims=True))
        changed = winner.any(1, keepdims=True)
        changes = jnp.where(winner, feedback.points, 0).sum(1, keepdims=True)
        merger = jnp.where(changed, changes, probes.context)
        merged = (changed.sum() > 1) & ~search.beats(probes.anchor, base)
        promised = jnp.where(winner, base.value - score.value, 0).sum()

        taken = abs(box.relative(box.difference(merger, probes.context)))
        missed = (chosen & (reach == _LOCAL)).any(1, keepdims=True)
        local_step = jnp.where(missed, _SHRINK * probes.local_step, probes.local_step)
        local_step = jnp.where(changed, jnp.minimum(taken, _MOST_LOCAL), local_step)
        resolved = local_step > jnp.finfo(box.dtype).eps / 100
        best_reach = take(reach, search.relax(score).argbest())

        # The rest are running figures for the report.
        kept = abs(probes.anchor.value - base.value - probes.promised) < 0.01 * probes.promised
        separability = probes.merged * 0.3 * (2 * kept - 1 - probes.separability)
        gain = jnp.where(probes.anchor.value < jnp.inf, probes.anchor.value - search.best.value, 0)
        return Probes(
            context=jnp.where(merged, merger, search.best_x),
            anchor=search.best,
            merged=merged,
            # The next anchor already holds the best single change.
            promised=promised - (base.value - search.best.value),
            separability=probes.separability + separability,
            local_step=jnp.where(resolved, local_step, _RENEWED_LOCAL),
            phase=(probes.phase + _GOLDEN * (chosen & (reach == _FAR)).sum(1, keepdims=True)) % 1,
            reach_odds=automata.reinforce(
                probes.reach_odds, best_reach, changed.any(), _REWARD_RATE, _PENALTY_RATE
            ),
            swept=probes.swept + count - probes.merged,
            last_gain=jnp.maximum(gain, 0.8 * probes.last_gain),
            leaps=0.98 * probes.leaps + 0.5 * (winner & (reach == _FAR)).any(),
        )

    def report(self, probes: Probes, search: Search) -> Report:
        return Report(
            size=probes.local_step.mean(),
            spread=probes.last_gain,
            best=probes.anchor.value,
            age=probes.swept,
            own=(2 * probes.separability, probes.leaps, 3 * probes.reach_odds[_FAR] - 1),
        )


def _coordinates(probes: Probes, search: Search) -> Array:
    """Which coordinate each column changes, as a mask. They take turns."""
    dimension = search.box.dimension
    turn = probes.swept + common.columns(search.n_points) - probes.merged
    return (common.columns(dimension)[:, None] == turn % dimension) & (turn >= probes.swept)
