"""The Portfolio policy: which move has the next turn."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from jaxswarm.core.learned import LearnedPolicy, Perceptron, initial_weights
from jaxswarm.core.policy import Decision, Feedback, Proposal, Search, static
from jaxswarm.policies.portfolio import flock
from jaxswarm.policies.portfolio.moves import MOVES
from jaxswarm.policies.portfolio.observation import N_OBSERVED, Record, observe
from jaxswarm.policies.portfolio.threads import Threads, thread_of

if TYPE_CHECKING:
    import distrax

CONTROLLERS = ("learned", "schedule", "random")
_ACTOR = Perceptron((64, 32), len(MOVES))
# A turn lasts a share of the evaluations so far, up to a share of the budget.
_SHARE_OF_SPENT, _SHARE_OF_BUDGET = 3, 24
SCHEDULE = (
    *["descent"] * 3, *["probes"] * 2, *["small cloud"] * 4, *["medium cloud"] * 8, "multistart",
    "probes", "descent",
)  # fmt: skip


class PortfolioMemory(struct.PyTreeNode):
    threads: Threads
    record: Record
    move: Array  # An index into MOVES; -1 while the first uniform points are evaluated.
    turn_ends: Array


class Portfolio(LearnedPolicy):
    """A PPO controller that gives each turn to the move that it expects most from.

    `load_policy("portfolio")` is trained, and is the default policy.

    Attributes:
        moves: Which moves it may pick. One name runs that move alone.
        controller: "learned", or one of its baselines: "schedule" or "random".
        schedule: For "schedule", the move for each equal part of the budget.
    """

    moves: tuple[str, ...] = static(MOVES)
    controller: str = static("learned")
    schedule: tuple[str, ...] = static(SCHEDULE)

    uses_gradient: ClassVar[bool] = True

    def prepare(self, dimension: int, max_evals: int) -> Self:
        if self.controller not in CONTROLLERS:
            raise ValueError(f"controller must be one of {CONTROLLERS}, not {self.controller!r}")
        moves, schedule = tuple(self.moves), tuple(self.schedule)
        if not moves or not set(moves) <= set(MOVES):
            raise ValueError(f"moves must be a tuple of some of {MOVES}, not {self.moves!r}")
        if self.controller == "schedule" and not (schedule and set(schedule) <= set(moves)):
            raise ValueError(f"schedule must name some of the moves {moves}, not {self.schedule!r}")
        return super().prepare(dimension, max_evals).replace(moves=moves, schedule=schedule)

    def default_particles(self, dimension: int, max_evals: int) -> int:
        return 2 * math.ceil(2 + 1.5 * math.log(max(dimension, 3)))

    def init(self, search: Search) -> PortfolioMemory:
        threads = Threads.init(search, self.size, self.moves)
        opening = search.nfev + flock.SWARMS * self.size
        return PortfolioMemory(threads, Record.blank(search), jnp.int32(-1), opening)

    def ask(self, memory: PortfolioMemory, search: Search) -> Proposal:
        return memory.threads.ask(memory.move, search)

    def tell(
        self, memory: PortfolioMemory, feedback: Feedback, search: Search
    ) -> tuple[PortfolioMemory, Decision]:
        threads = memory.threads.tell(memory.move, feedback, search)
        due = search.nfev >= memory.turn_ends

        def decide() -> tuple[Record, Array, Array]:
            vitals = threads.vitals(memory.move, search)
            record = memory.record.after_turn(memory.move, thread_of(memory.move), vitals, search)
            observation = observe(record, memory.move, search)
            return record, self._pick(observation, search), observation

        def carry_on() -> tuple[Record, Array, Array]:
            return memory.record, memory.move, jnp.zeros(N_OBSERVED, jnp.float32)

        record, move, observation = lax.cond(due, decide, carry_on)
        turn = jnp.minimum(search.nfev // _SHARE_OF_SPENT, search.max_evals // _SHARE_OF_BUDGET)
        turn_ends = search.nfev + jnp.maximum(turn, 2 * self.size)
        memory = PortfolioMemory(
            threads.hand_over(memory.move, move, search),
            record,
            move,
            jnp.where(due, turn_ends, memory.turn_ends),
        )
        return memory, Decision(due & (search.nfev < search.max_evals), observation, move)

    def _pick(self, observation: Array, search: Search) -> Array:
        if self.controller == "schedule":
            plan = jnp.asarray([MOVES.index(name) for name in self.schedule], jnp.int32)
            return plan[(search.progress * len(plan)).astype(jnp.int32)]
        return search.stream.categorical("move", self._logits(observation))

    def _logits(self, observation: Array) -> Array:
        barred = np.where([name in self.moves for name in MOVES], 0, -1e9).astype(np.float32)
        if self.controller == "random":
            return jnp.broadcast_to(barred, (*observation.shape[:-1], len(MOVES)))
        return barred + _ACTOR.apply({"params": self.params}, observation)

    def initial_params(self, seed: int) -> Any:
        return initial_weights(_ACTOR, N_OBSERVED, seed)

    def distribution(self, observation: Array) -> distrax.Distribution:
        import distrax

        if self.controller != "learned":
            raise ValueError(f'only controller="learned" can be trained, not {self.controller!r}')
        return distrax.Categorical(self._logits(observation))

    def max_decisions(self, dimension: int, max_evals: int) -> int:
        return 128  # Turns grow by a quarter, so about 70 reach a fortieth of the largest budget.

    @property
    def choices(self) -> tuple[str, ...]:
        return MOVES

    def choice(self, memory: PortfolioMemory) -> Array:
        return memory.move
