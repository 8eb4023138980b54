"""The compiled program of a batch, for CPUs, accelerators and the user's own `jit`.

A tile's searches sit in a pool, one to a row. Each round sorts them by the stage that they are in,
and runs each stage's own loop on groups of its searches, side by side in the vector lanes. So no
search pays for a move that does not have its turn, and a finished one gives up its lane.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxswarm.core.score import take
from jaxswarm.core.stages import Stage
from jaxswarm.problem.traced import TracedObjective
from jaxswarm.running import loop
from jaxswarm.running.conclusion import conclude
from jaxswarm.running.lanes import Lanes, pick
from jaxswarm.running.packing import Blocks, Packing
from jaxswarm.running.result import Result
from jaxswarm.running.state import Row, Run, Setup, Tally

UNLIMITED = 2**31 - 1
_COHORTS = 256
_IN_RANGE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}
_STEPS_BETWEEN_WAITS = 8  # An accelerator waits for the host at each test of a loop's condition.
_LANES_FOR_EACH_WAITING = 8  # Settling costs several steps, so a CPU lets some lanes wait for it.

Outcome = tuple[Result, Tally | None]


class Ticket(NamedTuple):
    """What tells one search of a batch from the others."""

    policy: Any
    row: Any
    run: Any
    data: dict[int, Any]
    own: Row = Row()
    earlier: Tally | None = None  # What it found on a smaller budget.


class Shared(NamedTuple):
    """What all searches of a batch have in common."""

    setup: Setup
    objective: TracedObjective
    policies: Any  # The policies of a list, stacked; otherwise None.

    def setup_with(self, policy: Any, own: Row) -> Setup:
        return (self.setup if policy is None else self.setup.replace(policy=policy)).of_row(own)

    def setup_of(self, ticket: Ticket) -> Setup:
        return self.setup_with(self.policy_at(ticket.policy), ticket.own)

    def policy_at(self, index: Array) -> Any:
        return jax.tree.map(lambda leaf: jnp.asarray(leaf)[index], self.policies)


@dataclasses.dataclass(frozen=True)
class Geometry:
    """The shape of the program.

    Attributes:
        slots: The rows of the pool.
        lanes: The searches of a group. With 1, each search runs alone through all its stages.
        packing: How a search's state lies in its row.
    """

    slots: int
    lanes: int
    on_cpu: bool
    packing: Packing

    def runs_in(self, pool: Blocks) -> Run:
        """The searches, with the slots along a last axis."""
        return self.packing.unpack({name: block.T for name, block in pool.items()})

    def empty_pool(self, xp: Any = jnp) -> Blocks:
        blocks = self.packing.blocks.items()
        return {name: xp.zeros((self.slots, size), dtype) for name, (size, dtype) in blocks}


def family_of(path: Any) -> str:
    """Each move's memory has blocks of its own, which the other moves' groups leave in the pool."""
    return jax.tree_util.keystr(path[:3]) if len(path) > 3 and path[0].name == "memory" else ""


def work(
    shared: Shared,
    tickets: Ticket,
    pool: Blocks,
    fresh: Array,
    count: Array,
    effort: Array,
    *,
    geometry: Geometry,
    keep_tally: bool,
) -> tuple[Blocks, Outcome, Array]:
    """Fills the pool if `fresh`, and takes up to `effort` steps of a group on its first `count`.

    Returns the pool, each slot's outcome so far, and the effort that is left.
    """

    def begin(ticket: Ticket) -> Blocks:
        setup = shared.setup_of(ticket)
        return geometry.packing.pack(loop.start(setup, ticket.row, ticket.run, ticket.earlier))

    def fill(group: Array, pool: Blocks) -> Blocks:
        first, lanes = group * geometry.lanes, Lanes(geometry.lanes, on_cpu=geometry.on_cpu)
        own = jax.tree.map(
            lambda rows: jnp.moveaxis(lax.dynamic_slice_in_dim(rows, first, lanes.width), 0, -1),
            tickets._replace(data={}),
        )
        new = lax.optimization_barrier(lanes.map(begin, own))
        return {
            name: lax.dynamic_update_slice_in_dim(pool[name], new[name].T, first, 0)
            for name in pool
        }

    def outcome(ticket: Ticket, blocks: Blocks) -> Outcome:
        run = geometry.packing.unpack(blocks)
        result = conclude(shared.setup_of(ticket), run)
        return result, run.tally if keep_tally else None

    pool = lax.fori_loop(jnp.int32(0), jnp.where(fresh, -(-count // geometry.lanes), 0), fill, pool)
    serve = _in_turn if geometry.lanes == 1 else _in_rounds
    pool, effort = serve(shared, tickets, pool, count, effort, geometry)
    return pool, jax.vmap(outcome)(tickets, pool), effort


def whole_batch(shared: Shared, tickets: Ticket, rows: Any, *, geometry: Geometry) -> Result:
    """Every tile in turn, as one program for use inside the user's transformations."""
    shared, rows = lax.stop_gradient((shared, rows))
    total = len(tickets.row)
    size = -(-total // -(-total // geometry.slots))

    def tile(first: Array) -> Result:
        index = jnp.minimum(first + lax.iota(jnp.int32, geometry.slots), total - 1)
        own = jax.tree.map(lambda leaf: leaf[index], tickets)
        data, row = jax.tree.map(lambda array: array[own.row], rows)
        own = own._replace(data=data, own=row)
        state = geometry.empty_pool(), jnp.bool_(True)
        limits = jnp.minimum(size, total - first), jnp.int32(UNLIMITED)
        result, _ = work(shared, own, *state, *limits, geometry=geometry, keep_tally=False)[1]
        return jax.tree.map(lambda leaf: leaf[:size], result)

    results = lax.map(tile, jnp.arange(0, total, size, jnp.int32))
    return jax.tree.map(lambda leaf: leaf.reshape(-1, *leaf.shape[2:])[:total], results)


def _less(effort: Array, steps: Any) -> Array:
    return jnp.where(effort == UNLIMITED, effort, effort - steps)


def _in_turn(
    shared: Shared, tickets: Ticket, pool: Blocks, count: Array, effort: Array, geometry: Geometry
) -> tuple[Blocks, Array]:
    def serve(slot: Array, state: tuple[Blocks, Array]) -> tuple[Blocks, Array]:
        pool, effort = state
        row = functools.partial(lax.dynamic_index_in_dim, index=slot, keepdims=False)
        ticket, blocks = jax.tree.map(row, (tickets, pool))
        old = geometry.packing.unpack(blocks)
        evaluate = functools.partial(shared.objective.evaluate, ticket.data)
        run = loop.advance(shared.setup_of(ticket), old, evaluate, effort)
        put = functools.partial(lax.dynamic_update_index_in_dim, index=slot, axis=0)
        pool = jax.tree.map(put, pool, geometry.packing.pack(run))
        return pool, _less(effort, run.tally.steps - old.tally.steps)

    return lax.fori_loop(jnp.int32(0), count, serve, (pool, effort))


def _in_rounds(
    shared: Shared, tickets: Ticket, pool: Blocks, count: Array, effort: Array, geometry: Geometry
) -> tuple[Blocks, Array]:
    slot, width = lax.iota(jnp.int32, geometry.slots), geometry.lanes
    first_run = geometry.packing.unpack({name: block[0] for name, block in pool.items()})
    stages = loop.staging(shared.setup, first_run, split=True).stages

    def places(pool: Blocks) -> Array:
        """Each slot's stage and cohort as one number. A finished search is past the last stage."""

        def place(run: Run) -> Array:
            staging = loop.staging(shared.setup, run, split=True)
            stage, cohort = staging.stage_of(run.recalled), staging.cohort_of(run.recalled)
            place = _COHORTS * stage + cohort % _COHORTS
            return jnp.where(run.tally.status == 0, jnp.int32(place), _COHORTS * len(stages))

        found = jax.vmap(place, -1)(geometry.runs_in(pool))
        return jnp.where(slot < count, found, _COHORTS * len(stages))

    def round_(state: tuple[Blocks, Array, Array]) -> tuple[Blocks, Array, Array]:
        pool, effort, place = state
        order = lax.sort((place, slot), num_keys=1, is_stable=False)[1]
        # A stage's last group is filled up with searches that it leaves as they are.
        order = jnp.concatenate([order, order[:width]])
        ends = [(place < _COHORTS * i).sum(dtype=jnp.int32) for i in range(len(stages) + 1)]
        for index, stage in enumerate(stages):
            first, size = ends[index], ends[index + 1] - ends[index]
            if stage.ask is None:  # It waits for all the others, to serve them together.
                size = jnp.where(first == 0, size, 0)

            def serve(
                state: Any, index: int = index, first: Array = first, size: Array = size
            ) -> Any:
                pool, effort, done = state
                column = done + lax.iota(jnp.int32, width)
                group = _Group(shared, tickets, geometry, index, take(order, first + column))
                return *group.served(pool, column < size, effort, size > width), done + width

            pool, effort, _ = lax.while_loop(
                lambda state, size=size: (state[2] < size) & (state[1] > 0),  # type: ignore[misc]
                serve,
                (pool, effort, jnp.int32(0)),
            )
        return pool, effort, places(pool)

    def goes_on(state: tuple[Blocks, Array, Array]) -> Array:
        return (state[1] > 0) & (state[2].min() < _COHORTS * len(stages))

    return lax.while_loop(goes_on, round_, (pool, effort, places(pool)))[:2]


class _Group:
    """Some searches of one stage, out of the pool and side by side."""

    def __init__(
        self, shared: Shared, tickets: Ticket, geometry: Geometry, index: int, slots: Array
    ) -> None:
        self.shared, self.index, self.slots, self.packing = shared, index, slots, geometry.packing
        self.lanes = Lanes(geometry.lanes, on_cpu=geometry.on_cpu)
        policy = shared.policy_at(take(tickets.policy, slots))
        self.policy = jax.tree.map(lambda leaf: jnp.moveaxis(leaf, 0, -1), policy)
        self.rows = lax.optimization_barrier(
            jax.tree.map(self._gathered, (tickets.data, tickets.own))
        )

    def served(
        self, pool: Blocks, own: Array, effort: Array, crowded: Array
    ) -> tuple[Blocks, Array]:
        """The pool once they have left the stage. If others wait, stragglers are left for later."""
        old = self.packing.unpack(jax.tree.map(self._gathered, pool))
        new, effort = self._through_stage(old, own, effort, jnp.where(crowded, own.sum() // 4, 0))
        blocks = self.packing.pack(new)
        for name in sorted(self.packing.changed(old, new)):
            rows = pool[name].at[self.slots]
            pool = pool | {name: rows.set(blocks[name].T, unique_indices=True, **_IN_RANGE)}
        return pool, effort

    def _gathered(self, rows: Array) -> Array:
        return jnp.moveaxis(rows.at[self.slots].get(**_IN_RANGE), 0, -1)

    def _stage(self, setup: Setup, run: Run) -> Stage:
        return loop.staging(setup, run, split=True).stages[self.index]

    def _map(self, function: Callable[..., Any], runs: Run, active: Array | None = None) -> Any:
        """`function(setup, run, stage, data)` in each lane."""

        def one(run: Run, policy: Any, data: Any, own: Row) -> Any:
            setup = self.shared.setup_with(policy, own)
            return function(setup, run, self._stage(setup, run), data)

        return self.lanes._replace(active=active).map(one, runs, self.policy, *self.rows)

    def _changed(self, function: Callable[..., Run], runs: Run, active: Array) -> Run:
        return jax.tree.map(
            functools.partial(pick, active), self._map(function, runs, active), runs
        )

    def _settle(self, setup: Setup, run: Run, stage: Stage, data: Any) -> Run:
        return loop.settle(setup, run, stage)

    def _step(self, setup: Setup, run: Run, stage: Stage, data: Any) -> Run:
        evaluate = functools.partial(self.shared.objective.evaluate, data)
        return loop.step(setup, run, evaluate, stage)[0]

    def _standing(self, setup: Setup, run: Run, stage: Stage, data: Any) -> tuple[Array, ...]:
        """Whether it is still in this stage, whether it is unsettled, and its phase."""
        here = loop.staging(setup, run, split=True).stage_of(run.recalled) == self.index
        phase = stage.phase(run.recalled) if stage.phase else 0
        return here & (run.tally.status == 0), loop.is_unsettled(run, stage), jnp.int32(phase)

    def _through_stage(self, runs: Run, own: Array, effort: Array, few: Array) -> tuple[Run, Array]:
        stage = self._stage(self.shared.setup, jax.tree.map(lambda leaf: leaf[..., 0], runs))
        if stage.ask is None:
            return self._changed(self._settle, runs, own), effort

        def standing(runs: Run) -> tuple[Array, Array, Array]:
            here, unsettled, phase = self._map(self._standing, runs)
            here, ready = own & here, own & here & ~unsettled
            if self.lanes.on_cpu:
                ready &= phase == jnp.where(ready, phase, UNLIMITED).min()
            return here, here & unsettled, ready

        def step(state: Any) -> Any:
            runs, effort, (_, _, ready) = state
            runs = self._changed(self._step, runs, ready)
            return runs, _less(effort, 1), standing(runs)

        def goes_on(state: Any) -> Array:
            return (state[2][0].sum() > few) & (state[1] > 0)

        def few_wait(here: Array, unsettled: Array, ready: Array) -> Array:
            return _LANES_FOR_EACH_WAITING * unsettled.sum() < here.sum()

        def steps(state: Any) -> Any:
            if not self.lanes.on_cpu:
                return lax.fori_loop(0, _STEPS_BETWEEN_WAITS, lambda _, state: step(state), state)
            return lax.while_loop(lambda state: goes_on(state) & few_wait(*state[2]), step, state)

        def settle_and_steps(state: Any) -> Any:
            runs, effort, (_, unsettled, _) = state
            runs = self._changed(self._settle, runs, unsettled)
            return steps((runs, effort, standing(runs)))

        state = runs, effort, standing(runs)
        if stage.settle is None and self.lanes.on_cpu:
            return steps(state)[:2]
        return lax.while_loop(goes_on, settle_and_steps, state)[:2]
