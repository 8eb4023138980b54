"""Coordinate probes in the context vector, after AIO.

Each particle changes one coordinate of the best point, and the changes that helped are merged.
A learning automaton picks how far to reach. This solves separable problems with many minima.
"""

from __future__ import annotations

import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxswarm.core.policy import Feedback, Search
from jaxswarm.core.score import Score, select, take
from jaxswarm.policies import automata
from jaxswarm.policies.portfolio import common

# A probe reaches far, near, or as far as its coordinate's last success.
_FAR, _NEAR, _LOCAL = _REACHES = range(3)
_BORDER = 0.003  # Between near and far, in widths of the box.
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


def init(search: Search) -> Probes:
    nought = jnp.zeros((), search.box.dtype)
    return Probes(
        context=search.best_x,
        anchor=search.best,
        merged=jnp.bool_(False),
        promised=nought,
        separability=nought,
        local_step=jnp.full_like(search.best_x, 0.01),
        phase=search.stream.uniform("phase", search.best_x.shape, search.box.dtype),
        reach_odds=automata.uniform(len(_REACHES)),
        swept=jnp.int32(0),
        last_gain=nought,
        leaps=nought,
    )


def resume(probes: Probes, search: Search) -> Probes:
    """Takes up the best point, which another move may have changed."""
    return probes.replace(context=search.best_x, anchor=search.best, merged=jnp.bool_(False))


def _plan(probes: Probes, search: Search, count: int) -> tuple[Array, Array]:
    """Which coordinate each column changes, as a mask, and how far it reaches."""
    dimension = search.box.dimension
    turn = probes.swept + common.columns(count) - probes.merged
    chosen = common.columns(dimension)[:, None] == turn % dimension
    # Far probes keep a fixed share: small sure gains must not crowd out the rare large ones.
    odds = probes.reach_odds + jnp.asarray([4, 0.05, 0.05], jnp.float32)
    odds = jnp.broadcast_to(odds[:, None], (len(_REACHES), count))
    return chosen & (turn >= probes.swept), automata.choose(odds, search.stream, "reach")


def ask(probes: Probes, search: Search, count: int) -> Array:
    box = search.box
    chosen, reach = _plan(probes, search, count)
    size, side = search.stream.uniform_pair("probe", (count,), box.dtype)
    earlier = common.columns(count)[:, None] < common.columns(count)
    repeats = (earlier & (reach == _FAR)[:, None] & _same_coordinate(box.dimension, count)).sum(0)
    phase = (jnp.where(chosen, probes.phase, 0).sum(0) + _GOLDEN * repeats) % 1
    far = reach == _FAR
    size, side = jnp.where(far, abs(2 * phase - 1), size), jnp.where(far, phase, side)
    length = box.width * jnp.where(
        reach == _LOCAL,
        probes.local_step * 10 ** (size - 0.5),
        jnp.where(far, _BORDER + 0.2 * size + 0.8 * size**5, _BORDER * 0.01**size),
    )
    if box.integral is not None:
        length = jnp.where(box.integral, jnp.maximum(length, 1), length)
    moved = probes.context + jnp.where(side < 0.5, -length, length)
    # Long probes come in again at the other wall; the rest stop at this one.
    wrapped = moved + jnp.where(side < 0.5, box.width, -box.width)
    return jnp.where(
        chosen, jnp.where(box.outside(moved) & (size > 0.7) & far, wrapped, moved), probes.context
    )


def _same_coordinate(dimension: int, count: int) -> Array:
    return (common.columns(count)[:, None] - common.columns(count)) % dimension == 0


def tell(probes: Probes, feedback: Feedback, search: Search) -> Probes:
    score, count = feedback.score, feedback.live.size
    chosen, reach = _plan(probes, search, count)
    base = select(probes.merged, score[0], probes.anchor)
    ranks = search.relax(score).ranks()
    helped = chosen & search.beats(score, base)
    winner = helped & (ranks == jnp.where(helped, ranks, count).min(1, keepdims=True))
    changed = winner.any(1, keepdims=True)
    merger = jnp.where(
        changed, jnp.where(winner, feedback.points, 0).sum(1, keepdims=True), probes.context
    )
    promised = jnp.where(winner, base.value - score.value, 0).sum()
    merged = (changed.sum() > 1) & ~search.beats(probes.anchor, base)

    kept = abs(probes.anchor.value - base.value - probes.promised) < 0.01 * probes.promised
    separability = probes.separability + probes.merged * 0.3 * (2 * kept - 1 - probes.separability)
    taken = abs(search.box.relative(search.box.difference(merger, probes.context)))
    missed = (chosen & (reach == _LOCAL)).any(1, keepdims=True)
    local_step = jnp.where(missed, 0.6 * probes.local_step, probes.local_step)
    local_step = jnp.where(changed, jnp.minimum(taken, 0.01), local_step)
    local_step = jnp.where(local_step > jnp.finfo(taken.dtype).eps / 100, local_step, 0.001)
    best_reach = take(reach, search.relax(score).argbest())
    rewarded = automata.reinforce(probes.reach_odds, best_reach, changed.any(), 0.1, 0.02)
    gain = jnp.where(probes.anchor.value < jnp.inf, probes.anchor.value - search.best.value, 0)
    return Probes(
        context=jnp.where(merged, merger, search.best_x),
        anchor=search.best,
        merged=merged,
        # The next anchor already holds the best single change.
        promised=promised - (base.value - search.best.value),
        separability=separability,
        local_step=local_step,
        phase=(probes.phase + _GOLDEN * (chosen & (reach == _FAR)).sum(1, keepdims=True)) % 1,
        reach_odds=rewarded,
        swept=probes.swept + count - probes.merged,
        last_gain=jnp.maximum(gain, 0.8 * probes.last_gain),
        leaps=0.98 * probes.leaps + 0.5 * (winner & (reach == _FAR)).any(),
    )


def vitals(probes: Probes) -> Array:
    return common.vitals(
        size=probes.local_step.mean(),
        spread=probes.last_gain,
        best=probes.anchor.value,
        age=probes.swept,
        restarts=0,
        own=(2 * probes.separability, probes.leaps, 3 * probes.reach_odds[_FAR] - 1),
    )
