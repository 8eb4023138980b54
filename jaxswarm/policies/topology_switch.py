"""PSO whose topology a PPO agent picks (Lira, Macedo, Siqueira and Bastos-Filho, 2023)."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxswarm.core.learned import LearnedPolicy, Perceptron, initial_weights
from jaxswarm.core.policy import Decision, Feedback, Proposal, Search, static
from jaxswarm.moves import neighbours
from jaxswarm.moves.swarm import ACCELERATION, INERTIA, MAX_SPEED, Swarm

if TYPE_CHECKING:
    import distrax

_N_OBSERVED = 10
_ACTOR = Perceptron((16,), len(neighbours.TOPOLOGIES))


class SwitchMemory(struct.PyTreeNode):
    swarm: Swarm
    links: Array  # Kept while another topology is in use.
    topology: Array
    wait: Array  # Iterations until the next decision.
    successes: Array  # Personal bests improved since the last one.
    record: Array  # The best value at the last one.
    stalled: Array  # Decisions since the best value improved.


class TopologySwitch(LearnedPolicy):
    """Constricted PSO that picks the global, ring or dynamic topology every few iterations.

    The agent sees the budget spent, the spread of the swarm, how many particles improved, how
    long the best has stalled, the size of the problem and the topology in use. None of these has
    units. Untrained, it switches at random; `load_policy("topology")` is trained.

    Attributes:
        interval: Iterations between decisions.
    """

    interval: int = static(5)

    def prepare(self, dimension: int, max_evals: int) -> Self:
        if not isinstance(self.interval, int) or self.interval < 1:
            raise ValueError(f"interval must be a positive integer, not {self.interval!r}")
        policy = super().prepare(dimension, max_evals)
        neighbours.check_linkable(policy.size)
        return policy

    def init(self, search: Search) -> SwitchMemory:
        zero = jnp.int32(0)
        swarm, links = Swarm.scattered(search, self.size), neighbours.ring_links(self.size)
        return SwitchMemory(swarm, links, zero + 1, zero, zero, search.best.value, zero)

    def ask(self, memory: SwitchMemory, search: Search) -> Proposal:
        return Proposal(memory.swarm.destination)

    def tell(
        self, memory: SwitchMemory, feedback: Feedback, search: Search
    ) -> tuple[SwitchMemory, Decision]:
        swarm, improved = memory.swarm.arrive(feedback, search)
        due = memory.wait == 0
        successes = memory.successes + improved.sum(dtype=jnp.int32)
        stalled = jnp.where(search.best.value == memory.record, memory.stalled + 1, 0)

        def decide() -> tuple[Array, Array]:
            observation = self._observe(swarm, memory.topology, successes, stalled, search)
            return search.stream.categorical("topology", self._logits(observation)), observation

        topology, observation = lax.cond(
            due, decide, lambda: (memory.topology, jnp.zeros(_N_OBSERVED, jnp.float32))
        )
        best = search.relax(swarm.best)

        def dynamic() -> tuple[Array, Array]:
            ranks = best.ranks()
            links = neighbours.rewire(memory.links, ranks, improved, search.stream)
            return neighbours.linked_leaders(links, ranks), links

        leaders, links = lax.switch(
            topology,
            [
                lambda: (jnp.full(self.size, best.argbest()), memory.links),
                lambda: (neighbours.ring_leaders(best), memory.links),
                dynamic,
            ],
        )
        swarm = swarm.accelerate(
            neighbours.follow(swarm.best_x, leaders),
            search,
            INERTIA,
            ACCELERATION,
            ACCELERATION,
            MAX_SPEED,
        )
        memory = SwitchMemory(
            swarm,
            links,
            topology,
            wait=jnp.where(due, self.interval, memory.wait) - 1,
            successes=jnp.where(due, 0, successes),
            record=jnp.where(due, search.best.value, memory.record),
            stalled=jnp.where(due, stalled, memory.stalled),
        )
        return memory, Decision(due, observation, topology)

    def _observe(
        self, swarm: Swarm, topology: Array, successes: Array, stalled: Array, search: Search
    ) -> Array:
        box = search.box
        spread = abs(box.relative(box.difference(swarm.best_x, search.best_x))).mean()
        sizes = jnp.stack(
            [
                spread.astype(jnp.float32) + 1e-6,
                stalled.astype(jnp.float32) + 1,
                (search.max_evals - search.nfev).astype(jnp.float32) / (self.size * box.dimension)
                + 1,
                jnp.float32(box.dimension),
            ]
        )
        shares = [search.progress, spread * 4, successes / (self.size * self.interval)]
        return jnp.concatenate(
            [
                jnp.log(sizes) * jnp.float32([0.3, 0.5, 0.7, 0.7])
                + jnp.float32([1, -0.5, -1.5, -1.5]),
                jnp.stack(shares).astype(jnp.float32) * 3 - 1,
                (topology == jnp.arange(3)).astype(jnp.float32),
            ]
        )

    def _logits(self, observation: Array) -> Any:
        return _ACTOR.apply({"params": self.params}, observation)

    def initial_params(self, seed: int) -> Any:
        return initial_weights(_ACTOR, _N_OBSERVED, seed)

    def distribution(self, observation: Array) -> distrax.Distribution:
        import distrax

        return distrax.Categorical(self._logits(observation))

    def max_decisions(self, dimension: int, max_evals: int) -> int:
        return -(-max_evals // (self.size * self.interval))

    @property
    def choices(self) -> tuple[str, ...]:
        return neighbours.TOPOLOGIES

    def choice(self, memory: SwitchMemory) -> Array:
        return memory.topology
