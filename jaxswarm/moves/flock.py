"""A population of personal bests, which the opening scatters and several moves then share.

It is several swarms large, and each step moves one swarm's worth of it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxswarm.core.policy import Feedback, Proposal, Search
from jaxswarm.core.score import Score, Tree, select
from jaxswarm.moves import automata, common
from jaxswarm.moves.decades import Stretch
from jaxswarm.moves.move import Move, Report

SWARMS = 4
DEAR_OPENING = 0.08  # The share of a small budget that is scattered.
CROSSOVER_RATES = (0.1, 0.6, 1.0)
_FEWEST_GENERATIONS = 4  # Before it may be judged to have converged.


class Flock(struct.PyTreeNode):
    best_x: Array
    best: Score
    improved: Array  # Which members did in their last step.
    crossover_odds: Array  # An automaton over CROSSOVER_RATES.
    steps: Array  # Since it was scattered.
    restarts: Array
    finished: Array
    # These are there only if a particle move is.
    position: Array | None = None
    velocity: Array | None = None
    links: Array | None = None

    @classmethod
    def scattered(cls, search: Search) -> Flock:
        """Uniform points, some by decades, which the first `SWARMS` steps evaluate."""
        size, zero = SWARMS * search.n_points, jnp.int32(0)
        odds = automata.uniform(len(CROSSOVER_RATES))
        points, unscored = search.sample("flock", size), search.best.worst((size,))
        points = Stretch.drawn(search, blind=True, count=size).outward(search.box, points)
        return cls(points, unscored, jnp.zeros(size, bool), odds, zero, zero, jnp.bool_(False))

    def moving(self, tree: Tree) -> Tree:
        """The part of `tree` that belongs to this step's swarm."""
        return jax.tree.map(lambda leaf: common.block_of(leaf, self.steps % SWARMS, SWARMS), tree)

    def moved(self, tree: Tree, part: Tree) -> Tree:
        """`tree` with `part` in place of that."""
        return jax.tree.map(lambda a, b: common.with_block(a, b, self.steps % SWARMS), tree, part)

    def unless_unevaluated(self, points: Array) -> Array:
        """`points`, once every scattered member has a value."""
        return jnp.where(self.steps < SWARMS, self.moving(self.best_x), points)

    def selected(self, feedback: Feedback, search: Search) -> tuple[Flock, Array]:
        """The flock after each trial has met its parent, and which trials were better."""
        parents = self.moving((self.best_x, self.best))
        improved = search.beats(feedback.score, parents[1])
        # Equal scores move too, so that the flock drifts across plateaus.
        kept = search.beats(parents[1], feedback.score)
        survivors = select(kept, parents, (feedback.points, feedback.score))
        best_x, best, recent = self.moved(
            (self.best_x, self.best, self.improved), (*survivors, improved)
        )
        converged = common.is_spent(common.value_range(best.value), best.value.min(), search)
        if best.violation is not None:
            converged &= common.value_range(best.violation) <= common.rounding(best.violation.min())
        finished = converged & (self.steps > _FEWEST_GENERATIONS * SWARMS)
        flock = self.replace(best_x=best_x, best=best, improved=recent, finished=finished)
        return flock.replace(steps=self.steps + 1), improved

    def at_rest(self) -> Flock:
        """The flock with any particles standing on their personal bests."""
        if self.velocity is None:
            return self
        return self.replace(position=self.best_x, velocity=jnp.zeros_like(self.velocity))

    def elite_centre(self, search: Search) -> Array:
        """The mean of the best quarter."""
        count = self.improved.size // 4
        offsets = search.box.difference(self.best_x, search.best_x) / count
        offset = jnp.where(self.best.ranks() < count, offsets, 0).sum(1, keepdims=True)
        return search.box.confine(search.best_x + offset)


def opening_size(search: Search, swarms: int = SWARMS) -> Array:
    """The evaluations before the first turn. They take in all of `x0`, which no move asked for."""
    if "dear" not in search.shows:
        return jnp.maximum(swarms * search.n_points, jnp.int32(search.n_starts))
    size = jnp.maximum(
        (search.max_evals * DEAR_OPENING).astype(jnp.int32), search.box.dimension + 2
    )
    size = jnp.minimum(size, SWARMS * search.n_points) - search.n_known
    size = jnp.int32(search.n_starts) if search.n_starts else size
    return jnp.maximum(size, search.n_points if "wide steps" in search.shows else 1)


class FlockMove(Move):
    """Evaluates the scattered flock, or `x0` in its place. Every search opens with it."""

    @property
    def memory_name(self) -> str:
        return "flock"

    def init(self, search: Search) -> Flock:
        return Flock.scattered(search)

    def enter(self, flock: Flock, search: Search, others: Mapping[str, Any]) -> Flock:
        def restarted(old: Flock) -> Flock:
            kept = {name: getattr(old, name) for name in ("position", "velocity", "links")}
            return Flock.scattered(search).replace(restarts=old.restarts + 1, **kept).at_rest()

        return common.when(flock.finished, restarted, flock)

    def ask(self, flock: Flock, search: Search) -> Proposal:
        points = flock.moving(flock.best_x)
        if "dear" not in search.shows:
            return Proposal(points)
        column, box = common.columns(search.n_points), search.box
        points = jnp.where(
            (column == 0) & (search.nfev + search.n_known == 0), box.lower + box.width / 2, points
        )
        return Proposal(points, live=column < opening_size(search) - search.nfev)

    def tell(self, flock: Flock, feedback: Feedback, search: Search) -> Flock:
        return flock.selected(feedback, search)[0].at_rest()

    def finished(self, flock: Flock) -> Array:
        return flock.finished

    def report(self, flock: Flock, search: Search) -> Report:
        box, odds = search.box, flock.crossover_odds
        return Report(
            size=abs(box.relative(box.difference(flock.best_x, flock.best_x[:, :1]))).mean(),
            spread=common.value_range(flock.best.value),
            best=flock.best.value.min(),
            age=flock.steps * search.n_points,
            restarts=flock.restarts,
            own=(3 * flock.improved.mean(), 3 * odds[0] - 1, 3 * odds[1] - 1),
        )
