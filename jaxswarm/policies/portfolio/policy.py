"""The Portfolio policy: turns of several moves, one after another."""

from __future__ import annotations

import functools
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxswarm.core.minima import Minima
from jaxswarm.core.policy import SLOPES, Decision, Feedback, Proposal, Search
from jaxswarm.core.score import Score, select
from jaxswarm.core.stages import Stage, Staging
from jaxswarm.moves import model
from jaxswarm.moves.common import when
from jaxswarm.moves.flock import opening_size
from jaxswarm.policies.portfolio.controller import Controller
from jaxswarm.policies.portfolio.features import Record
from jaxswarm.policies.portfolio.roster import OPENING, Kin, Memories, Roster, lookup

MOST_PARTICLES = 1024  # A large cloud ranks eight swarms by comparing every pair.
_GENEROUS_BUDGETS = (6000, 40_000)  # Evaluations a variable from which the swarm doubles.
_REMEMBERED_MINIMA, _MOST_DIMENSIONS_TO_REMEMBER = 6, 1000
_MOST_IDLE_STEPS = 4  # That propose only repeats, before a turn ends.
# What is due before the next step.
_NOTHING, _ENTRY, _DECISION = range(3)


class PortfolioMemory(struct.PyTreeNode):
    moves: Memories
    record: Record
    move: Array  # An index into `choices`, or OPENING.
    turn_ends: Array
    due: Array
    minima: Minima
    arrived: Array  # Whether an attempt has ended that `minima` does not know of yet.


class Portfolio(Controller):
    """A PPO controller that gives each turn to the move that it expects most from.

    `load_policy("portfolio")` is trained, and is the default policy. `Controller` has the settings.
    """

    keeps_minima: ClassVar[bool] = True
    lane_bytes: ClassVar[int] = 2**13  # Many of its steps are of one point.

    def prepare(self, dimension: int, max_evals: int) -> Self:
        policy = super().prepare(dimension, max_evals)
        if policy.size > MOST_PARTICLES:
            raise ValueError(
                f"Portfolio takes n_particles up to {MOST_PARTICLES}, not {policy.size}; "
                "use PSO for larger swarms"
            )
        return policy

    def default_particles(self, dimension: int, max_evals: int) -> int:
        """CMA-ES's 4 + 3 log(dimension), made even. Large budgets afford larger clouds."""
        generosity = 1 << sum(max_evals >= each * dimension for each in _GENEROUS_BUDGETS)
        return generosity * 2 * math.ceil(2 + 1.5 * math.log(max(dimension, 3)))

    def slopes(self, shows: frozenset[str]) -> frozenset[str]:
        wanted = (move.needs | move.uses for move in self.usable(shows))
        return SLOPES & frozenset().union(*wanted)

    def makes_use_of(self, shown: str) -> bool:
        return any(shown in move.needs for move in self.allowed)

    def archive_size(self, search: Search) -> int:
        sizes = (move.archive_size(search) for move in self._roster(search, True).moves.values())
        return max(*sizes, model.ARCHIVE_SIZE * _improvises_by_model(search), 0)

    def init(self, search: Search) -> PortfolioMemory:
        opening = search.nfev + opening_size(search, self.opening_swarms)
        record = Record.blank(search, len(self.choices), len(self.reports))
        memories = self._roster(search, True).init(search)
        remembered = (
            _REMEMBERED_MINIMA if search.box.dimension <= _MOST_DIMENSIONS_TO_REMEMBER else 1
        )
        minima = Minima.empty(max(remembered, search.n_minima), search.best_x, search.best)
        move, due = jnp.int32(OPENING), jnp.int32(_NOTHING)
        return PortfolioMemory(memories, record, move, opening, due, minima, jnp.bool_(False))

    def ask(self, memory: PortfolioMemory, search: Search) -> Proposal:
        return self._ask(self._roster(search, True), memory, search)

    def tell(
        self, memory: PortfolioMemory, feedback: Feedback, search: Search
    ) -> tuple[PortfolioMemory, Decision]:
        memory = self._tell(self._roster(search), memory, feedback, search)
        made = memory.due == _DECISION
        memory, observation = self._settle(memory, search)
        return memory, Decision(made, observation, memory.move)

    def choice(self, memory: PortfolioMemory) -> Array:
        return memory.move

    def improvise(self, memory: PortfolioMemory, search: Search, busy: Array) -> Array:
        way = functools.partial(super().improvise, memory, search, busy)
        if _improvises_by_model(search):
            way = functools.partial(model.improvised, memory.moves.get("model"), search, busy)
        for kin in self._roster(search, True).kins:
            state = memory.moves[kin.memory_name]
            own = jax.jit(functools.partial(kin.first.improvise, state, search, busy))
            if own.eval_shape() is not None:
                way = functools.partial(lax.cond, kin.has(memory.move), own, way)
        return way()

    def estimate(self, memory: PortfolioMemory, search: Search) -> tuple[Array, Score]:
        """The best of the moves' own, whichever has the turn; until there is one, the luckiest."""
        found = search.best_x, search.best.worst()
        for kin in self._roster(search, True).kins:
            if own := kin.first.estimate(memory.moves[kin.memory_name], search):
                found = select((own[1].value < jnp.inf) & own[1].beats(found[1]), own, found)
        return select(found[1].value < jnp.inf, found, (search.best_x, search.best))

    def minima(self, memory: PortfolioMemory) -> Minima:
        return memory.minima

    def staging(self, search: Search, split: bool) -> Staging:
        """A stage for each mode of each kin of moves, and then one for decisions."""
        if (type(self).ask, type(self).tell) != (Portfolio.ask, Portfolio.tell):
            return super().staging(search, split)
        roster = self._roster(search, opens=split)
        if not split:
            return Staging((self._stage(roster, lambda *state: self._settle(*state)[0]),))
        stages, firsts = [self._stage(roster.kins[0], None)], []
        for kin in roster.kins[1:]:
            firsts.append(len(stages))
            for mode in kin.modes(search):
                stage = self._stage(mode, functools.partial(_book_and_enter, mode))
                stages.append(stage._replace(phase=functools.partial(_phase, mode), opens=False))

        def decide(memory: PortfolioMemory, search: Search) -> PortfolioMemory:
            return self._decide(_book(roster, memory, search), search)[0]

        stages.append(Stage(unsettled=_is_due, settle=decide))

        def stage_of(memory: PortfolioMemory) -> Array:
            stage = jnp.int32(0)
            for kin, first in zip(roster.kins[1:], firsts, strict=True):
                mode = kin.first.mode(memory.moves[kin.memory_name], search)
                stage = jnp.where(kin.has(memory.move), first + mode, stage)
            return jnp.where(memory.due == _DECISION, len(stages) - 1, stage)

        return Staging(tuple(stages), stage_of, lambda memory: memory.move - OPENING)

    def _roster(self, search: Search, opens: bool = False) -> Roster:
        """The opening needs no move, so it may come before the problem shows what they need."""
        if not (moves := self.usable(search.shows)) and not (opens and "unsized" in search.shows):
            needs = {move.name: sorted(move.needs) for move in self.allowed}
            raise ValueError(f"this problem shows none of what the moves need: {needs}")
        return Roster(moves, self.choices)

    def _stage(self, movers: Roster | Kin, settle: Any) -> Stage:
        ask, tell = (functools.partial(step, movers) for step in (self._ask, self._tell))
        return Stage(ask, tell, settle and _is_due, settle)

    def _ask(self, movers: Roster | Kin, memory: PortfolioMemory, search: Search) -> Proposal:
        return movers.ask(memory.move, memory.moves, search)

    def _tell(
        self, movers: Roster | Kin, memory: PortfolioMemory, feedback: Feedback, search: Search
    ) -> PortfolioMemory:
        search = search.replace(minima=memory.minima)
        memories = movers.tell(memory.move, memory.moves, feedback, search)
        arrived = jnp.bool_(movers.finished(memory.move, memories))
        due = jnp.where(arrived, _ENTRY, jnp.int32(_NOTHING))
        barren = search.idle is not None and search.idle >= _MOST_IDLE_STEPS
        over = ((search.nfev >= memory.turn_ends) | barren) & (search.nfev < search.max_evals)
        due = jnp.where(over, _DECISION, due)
        return memory.replace(moves=memories, due=due, arrived=arrived)

    def _settle(self, memory: PortfolioMemory, search: Search) -> tuple[PortfolioMemory, Array]:
        """The memory with nothing due, and the observation behind any decision."""

        def settle(state: tuple[PortfolioMemory, Array]) -> tuple[PortfolioMemory, Array]:
            state = _book(self._roster(search), state[0], search), state[1]
            memory, observation = when(
                state[0].due == _DECISION, lambda state: self._decide(state[0], search), state
            )
            return _enter(self._roster(search), memory, search), observation

        return when(_is_due(memory), settle, (memory, jnp.zeros(len(self.inputs), jnp.float32)))

    def _decide(self, memory: PortfolioMemory, search: Search) -> tuple[PortfolioMemory, Array]:
        roster = self._roster(search)
        rows = {index: self.reports.index(move.report_name) for index, move in roster.moves.items()}
        report = roster.report(memory.move, memory.moves, search)
        record = memory.record.after_turn(memory.move, lookup(rows, memory.move), report, search)
        observation = self.observation(record, memory.move, search.replace(minima=memory.minima))
        turn = jnp.minimum(
            search.nfev // self.turn_of_spent, search.max_evals // self.turn_of_budget
        )
        swarms = 1 if "dear" in search.shows else self.turn_swarms
        return memory.replace(
            record=record,
            move=self.pick(observation, search),
            turn_ends=search.nfev + jnp.maximum(turn, swarms * self.size),
            due=jnp.int32(_ENTRY),
        ), observation


def _improvises_by_model(search: Search) -> bool:
    return "loose" in search.shows and search.box.dimension <= model.MOST_DIMENSIONS


def _is_due(memory: PortfolioMemory) -> Array:
    return memory.due != _NOTHING


def _book(movers: Roster | Kin, memory: PortfolioMemory, search: Search) -> PortfolioMemory:
    book = functools.partial(movers.booked, memory.move, memory.moves, search=search)
    return memory.replace(
        minima=when(memory.arrived, book, memory.minima), arrived=jnp.bool_(False)
    )


def _book_and_enter(kin: Kin, memory: PortfolioMemory, search: Search) -> PortfolioMemory:
    return _enter(kin, _book(kin, memory, search), search)


def _enter(movers: Roster | Kin, memory: PortfolioMemory, search: Search) -> PortfolioMemory:
    memories = movers.enter(memory.move, memory.moves, search.replace(minima=memory.minima))
    return memory.replace(moves=memories, due=jnp.int32(_NOTHING))


def _phase(kin: Kin, memory: PortfolioMemory) -> Array | int:
    return kin.move(memory.move).phase(memory.moves[kin.memory_name])
