"""The Portfolio policy: which move has the next turn."""

from __future__ import annotations

import functools
import math
from typing import TYPE_CHECKING, Any, ClassVar, Self

import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxswarm.core.learned import LearnedPolicy, Perceptron, initial_weights
from jaxswarm.core.policy import Decision, Feedback, Proposal, Search, static
from jaxswarm.core.score import take
from jaxswarm.policies.portfolio import flock
from jaxswarm.policies.portfolio.common import when
from jaxswarm.policies.portfolio.moves import DEFAULT_MOVES, MOVES
from jaxswarm.policies.portfolio.observation import N_OBSERVED, Record, observe, progress_in
from jaxswarm.policies.portfolio.threads import Threads, thread_of

if TYPE_CHECKING:
    import distrax

MOST_PARTICLES = 1024  # A large cloud ranks eight swarms by comparing every pair.
CONTROLLERS = ("learned", "schedule", "random")
_ACTOR = Perceptron((64, 64), len(MOVES))
# The learned controller adds its logits to a lean toward the schedule. A cloud pays only if it is
# kept to for many turns, which training from even odds does not discover.
_LEAN = 3.5
# Outside training it leans further and draws more sharply: it departs only where it is sure.
_FURTHER_LEAN, _SHARPNESS = 2.5, 3.0
# A turn lasts a share of the evaluations so far, up to a share of the budget.
_SHARE_OF_SPENT, _SHARE_OF_BUDGET = 3, 24
# The best that `benchmarks/moves.py schedule` finds.
SCHEDULE = (
    "differential", "medium cloud", "multistart", "medium cloud", "medium cloud", "small cloud",
    "descent", "small cloud", "small cloud", "probes", "multistart", "descent",
)  # fmt: skip
# With both integers and constraints, and this many evaluations a variable, this beats the network.
INTEGER_SCHEDULE = (*["differential"] * 5, *["small local cloud"] * 7)
_INTEGER_BUDGET = 1500


class PortfolioMemory(struct.PyTreeNode):
    threads: Threads
    record: Record
    observation: Array  # On which `move` was chosen.
    move: Array  # An index into MOVES; -1 while the first uniform points are evaluated.
    turn_ends: Array


class Portfolio(LearnedPolicy):
    """A PPO controller that gives each turn to the move that it expects most from.

    `load_policy("portfolio")` is trained, and is the default policy.

    Attributes:
        moves: Which moves it may pick. One name runs that move alone.
        controller: "learned", or one of its baselines: "schedule" or "random".
        schedule: The move for each equal part of the budget. The weights are trained to depart
            from the default one.
        integer_schedule: Stands in for the network on long searches with both integers and
            constraints, if it is not empty and all its moves are allowed.
        explores: Whether it draws its moves as loosely as it does in training.
    """

    moves: tuple[str, ...] = static(DEFAULT_MOVES)
    controller: str = static("learned")
    schedule: tuple[str, ...] = static(SCHEDULE)
    integer_schedule: tuple[str, ...] = static(INTEGER_SCHEDULE)
    explores: bool = static(False)

    uses_gradient: ClassVar[bool] = True
    # One turn is a small part of the outcome, so advantages lean on the critic.
    ppo_defaults: ClassVar[dict[str, Any]] = {
        "gae_lambda": 0.6,
        "compare_rollouts": False,
        "haste": 0.15,
        "late_reward": True,
        "learning_rate": 1e-3,
        "final_rate": 0.05,
        "kl_target": 0.02,
        "entropy_weight": 0.01,
        "fading_entropy": True,
        "epochs": 5,
        "minibatch": 512,
        "critic": (128, 128),
    }

    def prepare(self, dimension: int, max_evals: int) -> Self:
        if self.controller not in CONTROLLERS:
            raise ValueError(f"controller must be one of {CONTROLLERS}, not {self.controller!r}")
        moves, schedule = tuple(self.moves), tuple(self.schedule)
        if not moves or not set(moves) <= set(MOVES):
            raise ValueError(f"moves must be a tuple of some of {MOVES}, not {self.moves!r}")
        usable = moves if self.controller == "schedule" else MOVES
        if not schedule or not set(schedule) <= set(usable):
            raise ValueError(f"schedule must name some of {usable}, not {self.schedule!r}")
        policy = super().prepare(dimension, max_evals)
        if policy.size > MOST_PARTICLES:
            raise ValueError(
                f"Portfolio takes n_particles up to {MOST_PARTICLES}, not {policy.size}; "
                "use PSO for larger swarms"
            )
        return policy.replace(
            moves=moves, schedule=schedule, integer_schedule=tuple(self.integer_schedule)
        )

    def default_particles(self, dimension: int, max_evals: int) -> int:
        # Large budgets afford larger clouds, which pass over more local minima.
        generosity = 1 << sum(max_evals >= each * dimension for each in (6000, 40_000))
        return generosity * 2 * math.ceil(2 + 1.5 * math.log(max(dimension, 3)))

    def init(self, search: Search) -> PortfolioMemory:
        threads = Threads.init(search, self.size, self.moves)
        opening = search.nfev + flock.SWARMS * self.size
        return PortfolioMemory(
            threads,
            Record.blank(search),
            jnp.zeros(N_OBSERVED, jnp.float32),
            jnp.int32(-1),
            opening,
        )

    def ask(self, memory: PortfolioMemory, search: Search) -> Proposal:
        return memory.threads.ask(memory.move, search)

    def tell(
        self, memory: PortfolioMemory, feedback: Feedback, search: Search
    ) -> tuple[PortfolioMemory, Decision]:
        memory = memory.replace(threads=memory.threads.tell(memory.move, feedback, search))
        due = search.nfev >= memory.turn_ends

        def hand_over(memory: PortfolioMemory) -> PortfolioMemory:
            memory = when(due, functools.partial(self._decide, search=search), memory)
            return memory.replace(threads=memory.threads.hand_over(memory.move, search))

        memory = when(due | memory.threads.finished(memory.move), hand_over, memory)
        made = due & (search.nfev < search.max_evals)
        return memory, Decision(made, memory.observation, memory.move)

    def _decide(self, memory: PortfolioMemory, search: Search) -> PortfolioMemory:
        vitals = memory.threads.vitals(memory.move, search)
        record = memory.record.after_turn(memory.move, thread_of(memory.move), vitals, search)
        observation = observe(record, memory.move, search)
        turn = jnp.minimum(search.nfev // _SHARE_OF_SPENT, search.max_evals // _SHARE_OF_BUDGET)
        return memory.replace(
            record=record,
            observation=observation,
            move=self.pick(observation, search),
            turn_ends=search.nfev + jnp.maximum(turn, 2 * self.size),
        )

    def pick(self, observation: Array, search: Search) -> Array:
        """The index in `choices` of the move that has the next turn."""
        if self.controller == "schedule":
            return _scheduled(self.schedule, observation)
        drawn = search.stream.categorical("move", self._logits(observation))
        mixed = search.box.integral is not None and search.best.violation is not None
        plan = self.integer_schedule if self.controller == "learned" and not self.explores else ()
        if not (mixed and plan and set(plan) <= set(self.moves)):
            return drawn
        long = search.max_evals // search.box.dimension >= _INTEGER_BUDGET
        return jnp.where(long, _scheduled(plan, observation), drawn)

    def _logits(self, observation: Array) -> Array:
        barred = np.where([name in self.moves for name in MOVES], 0, -1e9).astype(np.float32)
        if self.controller == "random":
            return jnp.broadcast_to(barred, (*observation.shape[:-1], len(MOVES)))
        logits: Any = _ACTOR.apply({"params": self.params}, observation)
        scheduled = _scheduled(self.schedule, observation)[..., None] == np.arange(len(MOVES))
        if self.explores:
            return logits + barred + np.float32(_LEAN) * scheduled
        return _SHARPNESS * (logits + np.float32(_LEAN + _FURTHER_LEAN) * scheduled) + barred

    def exploring(self, on: bool) -> Self:
        return self.replace(explores=on)

    def initial_params(self, seed: int) -> Any:
        return initial_weights(_ACTOR, N_OBSERVED, seed)

    def distribution(self, observation: Array) -> distrax.Distribution:
        import distrax

        if self.controller != "learned":
            raise ValueError(f'only controller="learned" can be trained, not {self.controller!r}')
        return distrax.Categorical(self._logits(observation))

    def max_decisions(self, dimension: int, max_evals: int) -> int:
        return 96  # Turns grow by a third, so under 60 reach their full length on any budget.

    @property
    def choices(self) -> tuple[str, ...]:
        return MOVES

    def choice(self, memory: PortfolioMemory) -> Array:
        return memory.move


def _scheduled(schedule: tuple[str, ...], observation: Array) -> Array:
    plan = jnp.asarray([MOVES.index(name) for name in schedule], jnp.int32)
    part = (progress_in(observation) * len(plan)).astype(jnp.int32)
    return take(plan, jnp.minimum(part, len(plan) - 1))
