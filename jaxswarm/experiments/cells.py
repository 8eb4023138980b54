"""A sweep's unit of work: the runs of one optimiser on one problem."""

import dataclasses
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from jaxswarm.experiments.statistics import target_share

METRICS = ("fun", "error", "score", "nfev", "seconds")


class Runs(NamedTuple):
    """What was measured, with a row for each run. The names are `Result`'s.

    `x` is flattened. `seconds` is an even share of the wall time of the call that did the run,
    compilation included. `history` is the best value within `history_nfev` evaluations, by when
    `history_nit` iterations were done and the policy had chosen `history_choice`.
    """

    x: np.ndarray
    fun: np.ndarray
    violation: np.ndarray
    nfev: np.ndarray
    njev: np.ndarray
    nit: np.ndarray
    seconds: np.ndarray
    history: np.ndarray
    history_nfev: np.ndarray
    history_nit: np.ndarray
    history_choice: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    """The runs of one optimiser on one instance of a problem."""

    optimizer: str
    problem: str
    dimension: int
    instance: int
    max_evals: int
    seed: int
    optimum: float | None
    settings: dict[str, Any]
    choices: tuple[str, ...]
    runs: Runs

    def values(self, metric: str) -> np.ndarray:
        """One of `METRICS` for each run. A run that found no feasible value counts as infinite."""
        if metric not in METRICS:
            raise ValueError(f"unknown metric {metric!r}; choose from {', '.join(METRICS)}")
        if metric in ("nfev", "seconds"):
            return getattr(self.runs, metric)
        valid = np.isfinite(self.runs.fun) & (self.runs.violation <= 0)
        return self._measure(np.where(valid, self.runs.fun, np.inf), metric)

    def curves(self, metric: str) -> np.ndarray:
        """`"fun"`, `"error"` or `"score"` over time, shaped (runs, entries)."""
        return self._measure(self.runs.history, metric)

    def _measure(self, fun: np.ndarray, metric: str) -> np.ndarray:
        if metric == "fun":
            return fun
        if self.optimum is None:
            raise ValueError(f"the {metric} needs an optimum, and {self.problem!r} states none")
        error = fun - self.optimum
        return error if metric == "error" else target_share(error)


def grouped(cells: Iterable[Cell], *fields: str) -> dict[tuple[Any, ...], list[Cell]]:
    """The cells that agree in the fields, in order of first appearance."""
    groups: dict[tuple[Any, ...], list[Cell]] = {}
    for cell in cells:
        groups.setdefault(tuple(getattr(cell, field) for field in fields), []).append(cell)
    return groups
