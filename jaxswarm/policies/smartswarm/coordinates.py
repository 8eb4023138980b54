"""The thesis's step: every particle moves in one coordinate, and is evaluated."""

from __future__ import annotations

import math
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxswarm.core.policy import Feedback, Policy, Proposal, Search
from jaxswarm.core.score import Score, select
from jaxswarm.problem.layout import is_traced


class Particles(struct.PyTreeNode):
    position: Array
    velocity: Array
    best_x: Array
    best: Score
    steps: Array  # The first evaluates the start; each later one moves a coordinate.

    @property
    def coordinate(self) -> Array:
        """The one that moves next."""
        return (self.steps - 1) % self.position.shape[0]

    @property
    def iterations(self) -> Array:
        """Finished passes over all the coordinates."""
        return jnp.maximum(self.steps - 1, 0) // self.position.shape[0]

    @property
    def destination(self) -> Array:
        return self.position + jnp.where(self._moving & (self.steps > 0), self.velocity, 0)

    @property
    def _moving(self) -> Array:
        return lax.broadcasted_iota(jnp.int32, self.position.shape, 0) == self.coordinate

    def row(self, array: Array) -> Array:
        """The next coordinate's part of an array of shape (..., dimension, particles)."""
        return lax.dynamic_index_in_dim(array, self.coordinate, array.ndim - 2, keepdims=False)

    def arrive(self, feedback: Feedback, search: Search) -> Particles:
        improved = search.beats(feedback.score, self.best)
        return self.replace(
            position=feedback.points,
            best_x=jnp.where(improved[None] | (self.steps == 0), feedback.points, self.best_x),
            best=select(improved, feedback.score, self.best),
            steps=self.steps + 1,
        )

    def steer(self, velocity: Array) -> Particles:
        """Sets the velocities in the next coordinate."""
        return self.replace(velocity=jnp.where(self._moving, velocity[None], self.velocity))


class CoordinatePolicy(Policy):
    """A policy whose iteration takes a step for each coordinate. Walls clip the positions.

    Attributes:
        beta: The top speed is sqrt(dimension) / beta widths of the box.
        start_region: Where the particles start, as two shares of the way from lower to upper.
    """

    beta: Any = 20.0
    start_region: tuple[Any, Any] = (0.0, 1.0)

    def prepare(self, dimension: int, max_evals: int) -> Self:
        beta, region = self.beta, self.start_region
        if not is_traced(beta) and not np.all(np.greater(beta, 0)):
            raise ValueError(f"beta must be positive, not {beta!r}")
        if len(region) != 2 or not (is_traced(region) or 0 <= region[0] <= region[1] <= 1):
            raise ValueError(f"start_region must be two rising shares from 0 to 1, not {region!r}")
        return super().prepare(dimension, max_evals)

    def ask(self, memory: Any, search: Search) -> Proposal:
        return Proposal(memory.destination)

    def iterations(self, memory: Any, steps: Array) -> Array:
        return memory.iterations

    def _scatter(self, search: Search) -> Particles:
        """Uniform positions, and velocities uniform within a width either way."""
        box, (low, high) = search.box, self.start_region
        shape = (box.dimension, self.size)
        share = low + (high - low) * search.stream.uniform("position", shape, box.dtype)
        position = box.lower + box.width * share
        velocity = box.width * (2 * search.stream.uniform("velocity", shape, box.dtype) - 1)
        return Particles(position, velocity, position, search.best.worst(shape[1:]), jnp.int32(0))

    def _top_speed(self, particles: Particles, search: Search) -> Array:
        return particles.row(search.box.width) * (math.sqrt(search.box.dimension) / self.beta)
