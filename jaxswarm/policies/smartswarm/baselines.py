"""The two baselines of Mostein (2023), which move one coordinate at a time as SmartSwarm does."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp

from jaxswarm.core.policy import Feedback, Search
from jaxswarm.policies.smartswarm.coordinates import CoordinatePolicy, Particles


class RandomSwarm(CoordinatePolicy):
    """SmartSwarm's step, v = sqrt(D) W tanh(a) / beta, with `a` uniform from -1 to 1."""

    def init(self, search: Search) -> Particles:
        return self._scatter(search)

    def tell(self, memory: Particles, feedback: Feedback, search: Search) -> tuple[Particles, None]:
        particles = memory.arrive(feedback, search)
        action = 2 * search.stream.uniform("action", (self.size,), search.box.dtype) - 1
        return particles.steer(self._top_speed(particles, search) * jnp.tanh(action)), None


class CoordinatePSO(CoordinatePolicy):
    """The PSO behind the thesis's tables: v = w v + c1 r1 (p - x) + c2 r2 (g - x), capped.

    The defaults are those that reproduce its results, not those of its Table 5.1. They keep the
    swarm from settling, and velocities start uniform from 0 to 1 whatever the variables' units:
    to optimise, use `PSO`.
    """

    inertia: Any = 0.9
    cognitive: Any = 2.0
    social: Any = 2.0

    def init(self, search: Search) -> Particles:
        shape = (search.box.dimension, self.size)
        velocity = search.stream.uniform("velocity", shape, search.box.dtype)
        return self._scatter(search).replace(velocity=velocity)

    def tell(self, memory: Particles, feedback: Feedback, search: Search) -> tuple[Particles, None]:
        particles, box = memory.arrive(feedback, search), search.box
        row, position = particles.row, particles.position
        own, other = search.stream.uniform_pair("pull", (self.size,), box.dtype)
        velocity = (
            self.inertia * row(particles.velocity)
            + self.cognitive * own * row(box.difference(particles.best_x, position))
            + self.social * other * row(box.difference(search.best_x, position))
        )
        limit = self._top_speed(particles, search)
        return particles.steer(jnp.clip(velocity, -limit, limit)), None
