"""Starts a search, and moves a compiled one forward."""

from __future__ import annotations

import functools
import time
from typing import Any

import jax
import numpy as np
from jax import Array

from jaxswarm.core.box import Box
from jaxswarm.core.evaluation import Evaluation
from jaxswarm.files.leaves import named_leaves, restore_leaves
from jaxswarm.problem.jaxprs import uses
from jaxswarm.problem.traced import TracedObjective
from jaxswarm.running import loop
from jaxswarm.running.conclusion import conclude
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
    """A search under a setup that has learned of sizes or noise, with the memory that needs."""
    fresh = jax.device_get(first_run(setup))
    shapes, old = {name: a.shape for name, a in named_leaves(fresh).items()}, named_leaves(run)
    kept = {name: leaf for name, leaf in old.items() if shapes.get(name) == leaf.shape}
    return restore_leaves(fresh, kept, "the search", fills=True)


def advance(setup: Setup, run: Run, objective: TracedObjective, steps: Array) -> tuple[Run, Result]:
    run = loop.advance(setup, run, functools.partial(objective.evaluate, {}), steps)
    return run, conclude(setup, run)


class CompiledStepper:
    """Runs many steps a call. One program does it, so where it pauses changes nothing."""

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

    def limit(self, setup: Setup) -> None:
        self.setup = jax.device_put(setup)

    def result(self) -> Result:
        return self.latest or run_compiled(conclude, self.setup, self.run)


def proposed(setup: Setup, run: Run) -> Batch:
    return stored(loop.propose(setup, run))


def snapped(box: Box, points: Any) -> np.ndarray:
    """`box.snap`, in NumPy."""
    box, points = jax.device_get((box, points))
    return (
        points
        if box.integral is None
        else np.where(box.integral, points.round().clip(box.least, box.most), points)
    )


def scatter(evaluation: Evaluation, live: np.ndarray, dtype: np.dtype) -> Evaluation:
    """Spreads the values of the live points over all columns."""

    def spread(values: np.ndarray) -> np.ndarray:
        full = np.zeros(values.shape[:-1] + live.shape, dtype)
        full[..., live] = values
        return full

    with np.errstate(over="ignore"):
        return jax.tree.map(spread, evaluation)
