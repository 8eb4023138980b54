"""Particles with velocities and personal bests: the part that the swarm methods share."""

from __future__ import annotations

import jax.numpy as jnp
from flax import struct
from jax import Array
from jax.typing import ArrayLike

from jaxswarm.core.policy import Feedback, Search
from jaxswarm.core.score import Score, select

# Clerc and Kennedy's constriction for c1 = c2 = 2.05, as inertia and acceleration.
INERTIA, ACCELERATION, MAX_SPEED = 0.72984, 1.496172, 0.5


class Swarm(struct.PyTreeNode):
    """The next points are `position + velocity`.

    `accelerate` comes last in a step and the move first in the next. With the loop's boundary
    between them XLA computes the velocity once; otherwise it does so again for every use.
    """

    position: Array
    velocity: Array
    best_x: Array
    best: Score

    @classmethod
    def scattered(cls, search: Search, count: int) -> Swarm:
        """A swarm about to land on uniform points."""
        landing = search.sample("landing", count)
        velocity = search.box.difference(search.sample("heading", count), landing) / 2
        return cls(landing - velocity, velocity, landing, search.best.worst((count,)))

    @property
    def destination(self) -> Array:
        return self.position + self.velocity

    def arrive(self, feedback: Feedback, search: Search) -> tuple[Swarm, Array]:
        """The swarm at its evaluated points, and which particles improved.

        A particle that hit a wall turns round. Clipping alone leaves swarms stuck there.
        """
        improved = search.beats(feedback.score, self.best)
        bounced = search.box.outside(self.destination)
        swarm = Swarm(
            position=feedback.points,
            velocity=jnp.where(bounced, -self.velocity, self.velocity),
            best_x=jnp.where(improved, feedback.points, self.best_x),
            best=select(improved, feedback.score, self.best),
        )
        return swarm, improved

    def accelerate(
        self,
        leaders: Array,
        search: Search,
        inertia: ArrayLike,
        cognitive: ArrayLike,
        social: ArrayLike,
        max_speed: ArrayLike,
    ) -> Swarm:
        """v = w v + c1 r1 (p - x) + c2 r2 (leader - x), capped at `max_speed` widths."""
        box = search.box
        own, other = search.stream.uniform_pair("pull", self.position.shape, box.dtype)
        # A particle that has seen only failures has no best to return to.
        cognitive = jnp.where(self.best.value < jnp.inf, cognitive, 0)
        velocity = (
            inertia * self.velocity
            + cognitive * own * box.difference(self.best_x, self.position)
            + social * other * box.difference(leaders, self.position)
        )
        limit = max_speed * box.width
        return self.replace(velocity=jnp.clip(velocity, -limit, limit))
