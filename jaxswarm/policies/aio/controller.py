"""AIO's two sets of automata, which plan each iteration and learn from it."""

from __future__ import annotations

import jax.numpy as jnp
from flax import struct
from jax import Array, lax
from jax.typing import ArrayLike

from jaxswarm.core.policy import Search
from jaxswarm.core.score import take
from jaxswarm.core.stream import Stream
from jaxswarm.moves import automata


class Controller(struct.PyTreeNode):
    """The automata and this iteration's plan. The swarms that are not empty take turns."""

    swarm_probabilities: Array  # (swarms, dimension): an automaton for each variable.
    population_probabilities: Array  # (populations, swarms): an automaton for each swarm.
    swarm_of_variable: Array
    population_of_swarm: Array
    turn: Array  # The swarm that is evaluated next.
    rewarded: Array  # Which swarms have improved the global best in this iteration.
    slow: Array  # Whether the last iteration improved nothing.
    finished: Array  # Whole iterations so far.

    @classmethod
    def untaught(cls, swarms: int, populations: int, search: Search) -> Controller:
        """The first iteration, with every choice equally likely."""
        box = search.box
        return cls._plan(
            automata.uniform(swarms, (box.dimension,), box.dtype),
            automata.uniform(populations, (swarms,), box.dtype),
            search.stream,
            slow=jnp.bool_(False),
            finished=jnp.int32(0),
        )

    @classmethod
    def _plan(
        cls, of_swarm: Array, of_population: Array, stream: Stream, slow: Array, finished: Array
    ) -> Controller:
        swarm = automata.choose(of_swarm, stream, "swarm")
        population = automata.choose(of_population, stream, "population")
        rewarded = jnp.zeros(population.shape, bool)
        return cls(
            of_swarm, of_population, swarm, population, swarm.min(), rewarded, slow, finished
        )

    @property
    def variables(self) -> Array:
        """A column that marks the variables whose turn it is."""
        return (self.swarm_of_variable == self.turn)[:, None]

    @property
    def population(self) -> Array:
        """The population whose turn it is."""
        return take(self.population_of_swarm, self.turn)

    @property
    def iterations(self) -> Array:
        """How many iterations have had a turn."""
        return self.finished + (self.turn > self.swarm_of_variable.min()).astype(jnp.int32)

    def end_turn(
        self, improved: Array, reward_rate: ArrayLike, penalty_rate: ArrayLike, stream: Stream
    ) -> Controller:
        """Passes to the next swarm. After the last, the automata learn and choose again."""
        count = len(self.rewarded)
        swarms, members = lax.iota(jnp.int32, count), self.swarm_of_variable
        rewarded = jnp.where(swarms == self.turn, improved, self.rewarded)
        turn = jnp.where(members > self.turn, members, count).min()

        def learn() -> Controller:
            rates = reward_rate, penalty_rate
            of_swarm = automata.reinforce(
                self.swarm_probabilities, members, take(rewarded, members), *rates
            )
            of_population = automata.reinforce(
                self.population_probabilities, self.population_of_swarm, rewarded, *rates
            )
            took_part = (swarms[:, None] == members[None, :]).any(1)[None, :]
            of_population = jnp.where(took_part, of_population, self.population_probabilities)
            return self._plan(of_swarm, of_population, stream, ~rewarded.any(), self.finished + 1)

        return lax.cond(turn == count, learn, lambda: self.replace(turn=turn, rewarded=rewarded))
