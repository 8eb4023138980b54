"""Particle swarm optimisation."""

from __future__ import annotations

from typing import Any, Self

from flax import struct
from jax import Array

from jaxswarm.core.policy import Feedback, Policy, Proposal, Search, static
from jaxswarm.moves import neighbours
from jaxswarm.moves.swarm import ACCELERATION, INERTIA, MAX_SPEED, Swarm


class PSOMemory(struct.PyTreeNode):
    swarm: Swarm
    links: Array | None


class PSO(Policy):
    """Kennedy and Eberhart's (1995) swarm: v = w v + c1 r1 (p - x) + c2 r2 (n - x).

    `p` is the particle's best point, `n` the best among its neighbours, and r1 and r2 are uniform
    for each coordinate. A coefficient with a `final_` value moves to it linearly over the budget.

    Attributes:
        topology: "ring", "global", or "dynamic" (a graph that stalled particles rewire).
        inertia, cognitive, social: w, c1 and c2.
        max_speed: The longest step in a coordinate, in widths of the box.

    Examples:
        >>> falling = PSO(n_particles=50, topology="global", inertia=0.9, final_inertia=0.4)
    """

    topology: str = static("ring")
    inertia: Any = INERTIA
    cognitive: Any = ACCELERATION
    social: Any = ACCELERATION
    final_inertia: Any = None
    final_cognitive: Any = None
    final_social: Any = None
    max_speed: Any = MAX_SPEED

    @classmethod
    def constricted(cls, cognitive: float = 2.05, social: float = 2.05, **settings: Any) -> Self:
        """Clerc and Kennedy's (2002) form: v = chi (v + c1 r1 (p - x) + c2 r2 (n - x)).

        Examples:
            >>> round(PSO.constricted().inertia, 5)
            0.72984
        """
        phi = cognitive + social
        if not phi > 4:
            raise ValueError(f"constriction needs cognitive + social above 4, not {phi}")
        chi = 2 / (phi - 2 + (phi * phi - 4 * phi) ** 0.5)
        return cls(inertia=chi, cognitive=chi * cognitive, social=chi * social, **settings)

    def prepare(self, dimension: int, max_evals: int) -> Self:
        if self.topology not in neighbours.TOPOLOGIES:
            raise ValueError(
                f"topology must be one of {neighbours.TOPOLOGIES}, not {self.topology!r}"
            )
        policy = super().prepare(dimension, max_evals)
        if self.topology == "dynamic":
            neighbours.check_linkable(policy.size)
        return policy

    def init(self, search: Search) -> PSOMemory:
        links = neighbours.ring_links(self.size) if self.topology == "dynamic" else None
        return PSOMemory(Swarm.scattered(search, self.size), links)

    def ask(self, memory: PSOMemory, search: Search) -> Proposal:
        return Proposal(memory.swarm.destination)

    def tell(self, memory: PSOMemory, feedback: Feedback, search: Search) -> tuple[PSOMemory, None]:
        swarm, improved = memory.swarm.arrive(feedback, search)
        best, links = search.relax(swarm.best), memory.links
        if links is not None:
            ranks = best.ranks()
            links = neighbours.rewire(links, ranks, improved, search.stream)
            leaders = neighbours.follow(swarm.best_x, neighbours.linked_leaders(links, ranks))
        elif self.topology == "ring":
            leaders = neighbours.follow(swarm.best_x, neighbours.ring_leaders(best))
        elif search.slack is None:
            leaders = search.best_x
        else:
            leaders = neighbours.follow(swarm.best_x, best.argbest()[None])

        def now(first: Any, final: Any) -> Array:
            return first if final is None else first + (final - first) * search.progress

        swarm = swarm.accelerate(
            leaders,
            search,
            now(self.inertia, self.final_inertia),
            now(self.cognitive, self.final_cognitive),
            now(self.social, self.final_social),
            self.max_speed,
        )
        return PSOMemory(swarm, links), None
