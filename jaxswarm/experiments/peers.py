"""Running an outside optimiser under a sweep's budget."""

import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxswarm.core.evaluation import Evaluation
from jaxswarm.experiments.cells import Runs
from jaxswarm.objectives import Problem
from jaxswarm.problem.bounds import read_bounds
from jaxswarm.problem.boxes import make_box
from jaxswarm.problem.constraints import (
    TOLERANCE_SAMPLES,
    equality_tolerances,
    read_constraints,
    signed,
)
from jaxswarm.problem.conversions import x64_switched
from jaxswarm.problem.functions import Functions
from jaxswarm.problem.python import PythonObjective
from jaxswarm.problem.variables import Choice, Int

Peer = Callable[[Callable[[np.ndarray], float], Problem, int, int], Any]


class _Finished(BaseException):
    """Ends a peer's run. Not an `Exception`, which a peer might catch and carry on."""


class _CountedObjective:
    """Counts evaluations, keeps the best admissible point and stops the run when it is over."""

    def __init__(
        self, problem: Problem, max_evals: int, target: float | None, tolerance: float | None
    ) -> None:
        layout, lower, upper, *_ = limits = read_bounds(problem.bounds)
        constraints = read_constraints(problem.constraints, layout.dimension)
        functions = Functions(problem.fun, constraints, None, 0, layout, codec=limits.codec)

        def value(x: np.ndarray) -> Any:
            return problem.fun(functions.point(x), *problem.args)

        self._value = jax.jit(value) if problem.jit else value
        self._python, self._args = PythonObjective(functions), problem.args
        self._tolerance = None
        if equalities := functions.with_equalities:
            box = make_box(limits, problem.integrality, None, np.dtype(float))
            points = np.asarray(box.spread_points(TOLERANCE_SAMPLES)).T
            samples = self._python.constraint_values(equalities, points, (), {})
            self._tolerance = equality_tolerances(equalities, samples, tolerance, np)
        self._max_evals, self._target = max_evals, -np.inf if target is None else target
        self._lower, self._upper = lower, upper
        whole = layout.flatten_mask(problem.integrality, "integrality")
        if limits.codec is not None:
            whole = limits.codec.mask(Int, Choice) | (False if whole is None else whole)
        self.flat_problem = dataclasses.replace(
            problem,
            fun=lambda x, *_: self(x),
            bounds=np.column_stack([lower, upper]),
            optimum=None,
            solution=None,
            x0=None if problem.x0 is None else layout.flatten_points(problem.x0, "x0"),
            integrality=whole,
            periodic=layout.flatten_mask(problem.periodic, "periodic"),
        )
        self.restart()

    def restart(self) -> None:
        self.nfev, self.finished = 0, False
        self.x, self.best, self.violation = np.full(len(self._lower), np.nan), np.inf, np.inf
        self.improvements = [(0, np.inf)]

    def __call__(self, point: np.ndarray) -> float:
        if self.nfev >= self._max_evals or self.improvements[-1][1] <= self._target:
            self.finished = True
            raise _Finished
        x = np.array(point, dtype=float)
        if x.shape != self._lower.shape:
            raise ValueError(f"a peer passed shape {x.shape} for a point of {self._lower.shape}")
        value = np.asarray(self._value(x.copy()), dtype=float).item()
        self.nfev += 1
        if (value < self.best or self.violation > 0) and np.isfinite(value) and self._admits(x):
            self._keep_if_best(x, value)
        return value

    def _admits(self, x: np.ndarray) -> bool:
        whole = self.flat_problem.integrality
        inside = ((self._lower <= x) & (x <= self._upper)).all()
        return bool(inside and (whole is None or (x[whole] == np.round(x[whole])).all()))

    def _keep_if_best(self, x: np.ndarray, value: float) -> None:
        violation = 0.0
        if constraints := self._python.functions.constraints:
            values = self._python.constraint_values(constraints, x[None], self._args, {})
            both = (a if a is None else a.T for a in signed(constraints, values))
            violation = Evaluation(value, None, *both).violation(self._tolerance, np).item()
        if (violation, value) < (self.violation, self.best):
            self.x, self.best, self.violation = x, value, violation
            if violation == 0:
                self.improvements.append((self.nfev, value))


def run_peer(
    peer: Peer,
    problem: Problem,
    *,
    runs: int,
    seed: int,
    max_evals: int,
    target: float | None,
    history: int,
    equality_tolerance: float | None = None,
) -> Runs:
    """Call `peer(fun, problem, max_evals, seed)` once a run; what it returns is ignored."""
    with x64_switched(True):
        objective = _CountedObjective(problem, max_evals, target, equality_tolerance)
    grid = np.minimum(math.ceil(max_evals / history) * np.arange(1, history + 1), max_evals)
    no_iterations, no_choice = np.zeros(history, int), np.full(history, -1)
    rows = []
    for run_seed in np.random.default_rng(seed).integers(1, 2**31 - 1, runs):
        objective.restart()
        start = time.perf_counter()
        try:
            with x64_switched(True):
                peer(objective, objective.flat_problem, max_evals, int(run_seed))
        except (_Finished, Exception):  # a compiled peer may wrap ours in its own
            if not objective.finished:
                raise
        seconds = time.perf_counter() - start
        counts, values = np.transpose(objective.improvements)
        curve = values[np.searchsorted(counts, grid, side="right") - 1]
        totals = (objective.x, objective.best, objective.violation, objective.nfev, 0, 0, seconds)
        rows.append((*totals, curve, grid, no_iterations, no_choice))
    return Runs(*map(np.array, zip(*rows, strict=True)))
