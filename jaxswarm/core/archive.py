"""The points that a search has evaluated lately."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxswarm.core.score import Score, select, take


class Archive(struct.PyTreeNode):
    """A ring of the latest points, `x0` among them, as the objective saw them.

    Slots that are still empty score infinity, as failed points do.
    """

    points: Array  # (dimension, size)
    score: Score
    count: Array  # How many have ever been added.
    constraints: Array | None = None  # (some, size), scaled; feasible at 0 or below.

    @classmethod
    def empty(cls, size: int, point: Array, score: Score, n_constraints: int = 0) -> Archive:
        constraints = jnp.zeros((n_constraints, size), point.dtype) if n_constraints else None
        return cls(jnp.tile(point, size), score.worst((size,)), jnp.int32(0), constraints)

    @property
    def filled(self) -> Array:
        """Which slots hold an evaluated point."""
        return lax.iota(jnp.int32, self.points.shape[1]) < self.count

    def add(
        self, points: Array, score: Score, live: Array, constraints: Array | None = None
    ) -> Archive:
        """The archive with the live points in place of its oldest."""
        size, count = self.points.shape[1], self.count + live.sum(dtype=jnp.int32)
        # Each slot looks up its own newcomer, since Apple's backend has no batched scatter.
        slot = lax.iota(jnp.int32, size)
        newcomer = count - self.count - 1 - (count - 1 - slot) % size
        column = (lax.cumsum(live.astype(jnp.int32))[:, None] <= newcomer).sum(0, dtype=jnp.int32)
        arrivals = jax.tree.map(lambda leaf: take(leaf, column), (points, score, constraints))
        points, score, constraints = select(
            newcomer >= 0, arrivals, (self.points, self.score, self.constraints)
        )
        return Archive(points, score, count, constraints)
