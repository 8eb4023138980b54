"""The two ways to move one search forward: compiled, or with a Python objective."""

from __future__ import annotations

import functools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxswarm.core.evaluation import Evaluation
from jaxswarm.files.leaves import named_leaves, restore_leaves
from jaxswarm.problem.jaxprs import uses
from jaxswarm.problem.python import Journal, PythonObjective
from jaxswarm.problem.traced import TracedObjective
from jaxswarm.running import loop
from jaxswarm.running.conclusion import conclude
from jaxswarm.running.identity import Witness
from jaxswarm.running.packing import Blocks, Packing
from jaxswarm.running.programs import program_for, run_compiled
from jaxswarm.running.result import Result
from jaxswarm.running.state import Batch, Run, Setup, Tally, stored

# Compiled code cannot be interrupted, so it returns to Python about this often.
_SECONDS_PER_CALL = 0.1
_FIRST_CALL_WORK = 2**26  # Numbers computed, before there is a time to go by.
_MOST_GROWTH, _MOST_STEPS = 16, 2**30


class Pace:
    """How many steps one compiled call should take."""

    def __init__(self, objective: TracedObjective, n_points: int, lanes: int = 1) -> None:
        self.steps = max(_FIRST_CALL_WORK // (lanes * objective.work(n_points)), 1)
        if objective.plain.is_foreign or uses(objective.plain.jaxpr, {"while"}):
            self.steps = 1  # Nothing in the program says how long these take.

    def took(self, steps: int, seconds: float) -> None:
        affordable = steps * _SECONDS_PER_CALL / (seconds + 1e-6)
        self.steps = int(np.clip(affordable, 1, min(self.steps * _MOST_GROWTH, _MOST_STEPS)))


def first_run(setup: Setup, row: int = 0, run: int = 0, earlier: Tally | None = None) -> Run:
    return run_compiled(loop.start, setup, np.int32(row), np.int32(run), earlier)


def regrown(setup: Setup, run: Run) -> Run:
    """A search begun before the sizes of its outputs were known, with the memory that they allow."""
    fresh = jax.device_get(first_run(setup))
    shapes, old = {name: a.shape for name, a in named_leaves(fresh).items()}, named_leaves(run)
    kept = {name: leaf for name, leaf in old.items() if shapes.get(name) == leaf.shape}
    return restore_leaves(fresh, kept, "the search", fills=True)


def advance(setup: Setup, run: Run, objective: TracedObjective, steps: Array) -> tuple[Run, Result]:
    run = loop.advance(setup, run, functools.partial(objective.evaluate, {}), steps)
    return run, conclude(setup, run)


class CompiledStepper:
    """Runs many steps a call. One program does it, so where it pauses changes nothing."""

    under_way = None

    def __init__(self, setup: Setup, objective: TracedObjective, run: Run | None) -> None:
        self.pace = Pace(objective, setup.policy.n_points)
        self.setup, self.objective = setup, objective = jax.device_put((setup, objective))
        self.run = first_run(setup) if run is None else run_compiled(loop.reopen, setup, run)
        self.program = program_for(advance, setup, self.run, objective, np.int32(0), alone=True)
        self.latest: Result | None = None

    @property
    def done(self) -> bool:
        return int(self.run.tally.status) != 0

    @property
    def nfev(self) -> int:
        return int(self.run.tally.nfev)

    def advance(self, single_step: bool) -> None:
        steps, began = np.int32(1 if single_step else self.pace.steps), time.monotonic()
        outputs = self.program(self.setup, self.run, self.objective, steps)
        self.run, self.latest = jax.block_until_ready(outputs)
        self.pace.took(int(steps), time.monotonic() - began)

    def result(self) -> Result:
        return self.latest or run_compiled(conclude, self.setup, self.run)


def _hand_over(setup: Setup, run: Run, batch: Batch) -> tuple[Blocks, Array]:
    """The packed search, and a row for each point with its live flag as a last column."""
    request = jnp.concatenate([setup.box.snap(batch.points), batch.live[None]]).T
    search = run, stored(batch)
    return Packing.of(search).pack(search), request


def _open(setup: Setup, run: Run, points: Array | None) -> tuple[Any, ...]:
    run = loop.reopen(setup, run)
    batch = loop.propose(setup, run)
    if points is not None:  # Another program proposed these, and may have rounded them otherwise.
        batch = batch.replace(points=points)
    return batch, Packing.of(setup).pack(setup), *_hand_over(setup, run, batch)


def _tell_and_ask(fixed: Blocks, packed: Blocks, evaluation: Evaluation, *, packings: Any) -> Any:
    setup, (run, batch) = packings[0].unpack(fixed), packings[1].unpack(packed)
    run, _ = loop.absorb(setup, run, batch, evaluation)
    return _hand_over(setup, run, loop.propose(setup, run))


def scatter(evaluation: Evaluation, live: np.ndarray, dtype: np.dtype) -> Evaluation:
    """Spreads the values of the live points over all columns."""

    def spread(values: np.ndarray) -> np.ndarray:
        full = np.zeros(values.shape[:-1] + live.shape, dtype)
        full[..., live] = values
        return full

    with np.errstate(over="ignore"):
        return jax.tree.map(spread, evaluation)


class _Moment(NamedTuple):
    """Replaced whole, so that Ctrl-C cannot land between two halves of a step."""

    packed: Blocks
    points: np.ndarray
    live: np.ndarray
    nfev: int
    journal: Journal

    @classmethod
    def of(cls, packed: Blocks, request: Array, nfev: int) -> _Moment:
        rows = np.asarray(request)
        live = rows[:, -1] > 0
        return cls(packed, rows[live, :-1], live, nfev, {})


class PythonStepper:
    """Calls the objective from Python between compiled steps.

    `under_way`, as saved from an earlier stepper, has the outputs of an unfinished step.
    """

    def __init__(
        self, setup: Setup, objective: PythonObjective, args: Any, run: Run, under_way: Any = None
    ) -> None:
        self.objective, self.args = objective, args
        self._open(setup, run, under_way)

    def _open(self, setup: Setup, run: Run, under_way: Any) -> None:
        points, journal = under_way or (None, {})
        batch, fixed, packed, request = run_compiled(_open, setup, run, points)
        now = _Moment.of(packed, request, int(run.tally.nfev))
        now.journal.update(journal)
        self.program: Any = None
        packings = Packing.of(setup), Packing.of((run, batch))
        self.setup, self.fixed, self.packings, self.now = setup, fixed, packings, now

    @property
    def run(self) -> Run:
        return self.packings[1].unpack(jax.device_get(self.now.packed))[0]

    @property
    def under_way(self) -> tuple[np.ndarray, Journal]:
        now = self.now
        return self.packings[1].unpack(jax.device_get(now.packed))[1].points, now.journal

    @property
    def witness(self) -> Witness:
        """A point of this step whose value is in, or one whose value is NaN."""
        for index, value in self.now.journal.get("fun", {}).items():
            if index < len(self.now.points) and (index >= 0 or len(value) == len(self.now.points)):
                return Witness(self.now.points[max(index, 0)], np.ravel(value)[0])
        return Witness(None, np.nan)

    @property
    def done(self) -> bool:
        return not len(self.now.points)

    @property
    def nfev(self) -> int:
        return self.now.nfev

    def advance(self, single_step: bool) -> None:
        now = self.now
        evaluation = self.objective.evaluate(
            now.points, self.args, now.journal, self.setup.sizes.residuals
        )
        if evaluation.sizes != self.setup.sizes:
            known = zip(self.setup.sizes[:-1], evaluation.sizes, strict=False)
            if now.nfev and any(old and old != new for old, new in known):
                raise ValueError("fun and constraints must return as many values at every point")
            setup = self.setup.sized(evaluation.sizes)
            self._open(setup, regrown(setup, self.run), self.under_way)
            now = self.now
        inputs = self.fixed, now.packed, scatter(evaluation, now.live, now.points.dtype)
        if self.program is None:
            self.program = program_for(_tell_and_ask, *inputs, packings=self.packings, alone=True)
        packed, request = self.program(*inputs)
        self.now = _Moment.of(packed, request, now.nfev + len(now.points))

    def result(self) -> Result:
        return run_compiled(conclude, self.setup, self.run)
