"""What moves the particles inside one of AIO's populations."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import Array

from jaxswarm.core.policy import Search, Storable
from jaxswarm.core.score import take
from jaxswarm.moves.swarm import Swarm

_BLEND = 0.5


class Method(Storable):
    """The Adapt operator of a population. Subclass it to put another algorithm inside AIO."""

    def adapt(self, swarm: Swarm, leader: Array, clock: Array, search: Search) -> Swarm:
        """The swarm, with the next points as its `destination`.

        AIO keeps only the coordinates whose turn it is. `leader` is the global best, and `clock`
        is the share of the budget that is spent, or three quarters of that in a slow cycle.
        """
        raise NotImplementedError


class ParticleSwarm(Method):
    """v = w v + c1 r1 (p - x) + c2 r2 (leader - x), with w falling as the clock runs.

    The attributes are those of `PSO`, and their defaults the paper's where it gives one.
    """

    inertia: Any = 0.9
    final_inertia: Any = 0.4
    cognitive: Any = 1.49445
    social: Any = 1.49445
    # At 0.5 a full step off a wall lands exactly on the centre, and the context keeps each such
    # coordinate: a function whose optimum is there would be solved by accident.
    max_speed: Any = 0.4

    def adapt(self, swarm: Swarm, leader: Array, clock: Array, search: Search) -> Swarm:
        inertia = self.inertia + (self.final_inertia - self.inertia) * clock
        return swarm.accelerate(
            leader, search, inertia, self.cognitive, self.social, self.max_speed
        )


class GeneticAlgorithm(Method):
    """Binary tournaments among the personal bests, then blend crossover and uniform mutation.

    A child's coordinate is uniform on the span of its parents, widened by half on either side
    (Eshelman and Schaffer's BLX-0.5, 1993). A child replaces its own personal best if better.

    Attributes:
        crossover_rate: The chance that a child has a second parent.
        mutation_rate: The chance that a coordinate is redrawn from the whole box.
    """

    crossover_rate: Any = 0.9
    mutation_rate: Any = 0.01

    def adapt(self, swarm: Swarm, leader: Array, clock: Array, search: Search) -> Swarm:
        stream, box = search.stream, search.box
        shape = _, count = swarm.position.shape
        entrant, rival = stream.integers("tournament", (2, 2, count), count)
        wins = search.beats(swarm.best.take(entrant), swarm.best.take(rival))
        first, second = (take(swarm.best_x, index) for index in jnp.where(wins, entrant, rival))
        share = stream.uniform("blend", shape, box.dtype) * (1 + 2 * _BLEND) - _BLEND
        crosses = stream.uniform("crossover", (1, count), box.dtype) < self.crossover_rate
        child = jnp.where(crosses, first + share * box.difference(second, first), first)
        mutates = stream.uniform("mutation", shape, box.dtype) < self.mutation_rate
        child = jnp.where(mutates, search.sample("mutant", count), child)
        return swarm.replace(position=child, velocity=jnp.zeros_like(child))
