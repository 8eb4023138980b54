"""AIO as a policy: a step is one swarm's turn, made of the five slow-intelligence operators."""

from __future__ import annotations

from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxswarm.core.policy import Feedback, Policy, Proposal, Search, static
from jaxswarm.core.score import Score, select
from jaxswarm.moves.swarm import Swarm
from jaxswarm.policies.aio.controller import Controller
from jaxswarm.policies.aio.methods import Method, ParticleSwarm

MAX_POPULATIONS = 16
_SLOW_PACE = 0.75


class Particles(struct.PyTreeNode):
    """A `Swarm` without its scores, which go stale whenever the context moves."""

    position: Array
    velocity: Array
    best_x: Array


class AIOMemory(struct.PyTreeNode):
    populations: Particles  # (populations, dimension, particles)
    controller: Controller
    # The global best. It differs from the search's only while equalities are relaxed.
    context: Array
    context_score: Score

    @property
    def particles(self) -> Particles:
        """The population whose turn it is."""
        index = self.controller.population
        return jax.tree.map(lambda leaf: lax.select_n(index, *leaf), self.populations)

    @property
    def lost(self) -> Array:
        """Whether there is no context yet, as no value has been finite."""
        return self.context_score.value == jnp.inf


class AIO(Policy):
    """Learning automata split the variables into swarms, and give each swarm a population.

    In its turn, a swarm's coordinates of each particle and each personal best are evaluated inside
    a copy of the global best. The automata behind a turn are rewarded if it improves the global
    best, and penalised if not. An iteration costs `2 * n_particles` evaluations for each swarm
    that is not empty. Mofrad and Chang (2018).

    Attributes:
        n_particles: The size of each population.
        n_swarms: The paper's k. A problem with fewer variables has one swarm for each.
        populations: The `Method` of each population. They share only the global best.
        elite_share: The share of particles that keep their move; the others are mutated.
        reward_rate, penalty_rate: The automata's a and b. Two zeros freeze them.

    Examples:
        >>> from jaxswarm.policies.aio import GeneticAlgorithm
        >>> mixed = AIO(n_particles=50, populations=(ParticleSwarm(), GeneticAlgorithm()))
    """

    n_swarms: int = static(5)
    populations: tuple[Method, ...] = (ParticleSwarm(), ParticleSwarm())
    elite_share: Any = 2 / 3
    reward_rate: Any = 0.1
    penalty_rate: Any = 0.1

    lane_bytes: ClassVar[int] = 0  # Much of a step is indexing, which lanes slow down.

    def prepare(self, dimension: int, max_evals: int) -> Self:
        if not isinstance(self.n_swarms, int | np.integer) or self.n_swarms < 1:
            raise ValueError(f"n_swarms must be a positive integer, not {self.n_swarms!r}")
        methods = tuple(self.populations) if isinstance(self.populations, tuple | list) else ()
        if not 0 < len(methods) <= MAX_POPULATIONS or not all(
            isinstance(method, Method) for method in methods
        ):
            raise ValueError(
                f"populations must be a tuple of 1 to {MAX_POPULATIONS} methods, such as "
                f"(ParticleSwarm(), GeneticAlgorithm()), not {self.populations!r}"
            )
        for name in ("elite_share", "reward_rate", "penalty_rate"):
            share = getattr(self, name)
            if isinstance(share, jax.core.Tracer):
                continue
            if np.ndim(share) or np.asarray(share).dtype.kind not in "iuf" or not 0 <= share <= 1:
                raise ValueError(f"{name} must be a number from 0 to 1, not {share!r}")
        return super().prepare(dimension, max_evals).replace(populations=methods)

    def default_particles(self, dimension: int, max_evals: int) -> int:
        """Four at the default budget, as a turn is dear; about the paper's 50 at the paper's."""
        return 4 * min(max(round((max_evals / dimension) ** 0.5 / 32), 1), 12)

    def init(self, search: Search) -> AIOMemory:
        box, count = search.box, len(self.populations)
        swarm = Swarm.scattered(search, count * self.size)
        populations = jax.tree.map(
            lambda leaf: leaf.reshape(box.dimension, count, self.size).swapaxes(0, 1),
            Particles(swarm.position, swarm.velocity, swarm.best_x),
        )
        controller = Controller.untaught(min(self.n_swarms, box.dimension), count, search)
        return AIOMemory(populations, controller, box.confine(search.best_x), search.best)

    def ask(self, memory: AIOMemory, search: Search) -> Proposal:
        """Enumerate: the particles, then their personal bests, each inside the context."""
        particles = memory.particles
        points = jnp.concatenate([particles.position + particles.velocity, particles.best_x], 1)
        points = jnp.where(memory.controller.variables, points, memory.context)
        return Proposal(jnp.where(memory.lost, search.sample("opening", self.n_points), points))

    def tell(self, memory: AIOMemory, feedback: Feedback, search: Search) -> tuple[AIOMemory, None]:
        controller, before = memory.controller, memory.particles
        variables = controller.variables | memory.lost

        swarm = self._propagate_personal(before, feedback, search)
        memory, improved = _propagate_global(memory, feedback, search)
        swarm = self._adapt(swarm, memory, search)
        elite = self._eliminate(feedback.score[: self.size], search)
        swarm = _concentrate(swarm, elite, variables, search)

        after = select(variables, Particles(swarm.position, swarm.velocity, swarm.best_x), before)
        own = lax.iota(jnp.int32, len(self.populations))[:, None, None] == controller.population
        rates = self.reward_rate, self.penalty_rate
        return memory.replace(
            populations=select(own, after, memory.populations),
            controller=controller.end_turn(improved, *rates, search.stream),
        ), None

    def _propagate_personal(
        self, particles: Particles, feedback: Feedback, search: Search
    ) -> Swarm:
        """Propagate: a particle becomes its personal best if it is better in this context."""
        moved = jax.tree.map(
            lambda leaf: leaf[..., : self.size],
            Feedback(feedback.points, feedback.live, feedback.score),
        )
        best_x, best = feedback.points[:, self.size :], feedback.score[self.size :]
        return Swarm(particles.position, particles.velocity, best_x, best).arrive(moved, search)[0]

    def _adapt(self, swarm: Swarm, memory: AIOMemory, search: Search) -> Swarm:
        """Adapt: the population's own method moves it."""
        clock = jnp.where(memory.controller.slow, _SLOW_PACE * search.progress, search.progress)
        moves = [method.adapt for method in self.populations]
        return lax.switch(memory.controller.population, moves, swarm, memory.context, clock, search)

    def _eliminate(self, score: Score, search: Search) -> Array:
        """Eliminate: marks the best particles as the elite."""
        return search.relax(score).ranks() < jnp.round(self.elite_share * self.size).astype("int32")

    @property
    def n_points(self) -> int:
        return 2 * self.size

    @property
    def choices(self) -> tuple[str, ...]:
        return tuple(f"population {index + 1}" for index in range(len(self.populations)))

    def choice(self, memory: AIOMemory) -> Array:
        return memory.controller.population

    def iterations(self, memory: AIOMemory, steps: Array) -> Array:
        return memory.controller.iterations


def _propagate_global(
    memory: AIOMemory, feedback: Feedback, search: Search
) -> tuple[AIOMemory, Array]:
    """Propagate: the best of the points becomes the context, if it is an improvement."""
    winner = search.relax(feedback.score).argbest()
    score = feedback.score.take(winner)
    improved = search.beats(score, memory.context_score)
    point = lax.dynamic_slice_in_dim(feedback.points, winner, 1, 1)
    context, score = select(improved, (point, score), (memory.context, memory.context_score))
    return memory.replace(context=context, context_score=score), improved


def _concentrate(swarm: Swarm, elite: Array, variables: Array, search: Search) -> Swarm:
    """Concentrate: the elite keep their move; each of the rest redraws one of the variables."""
    box, stream, row = search.box, search.stream, (1, len(elite))
    ordinal = lax.cumsum(variables.astype(jnp.int32))
    drawn = 1 + stream.integers("redrawn variable", row, ordinal[-1, 0])
    redrawn = variables & (ordinal == drawn) & ~elite[None, :]
    landing = box.lower + box.width * stream.uniform("redrawn value", row, box.dtype)
    return swarm.replace(position=jnp.where(redrawn, landing - swarm.velocity, swarm.position))
