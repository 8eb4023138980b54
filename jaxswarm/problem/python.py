"""Calls ordinary Python functions on a swarm: in turn, all at once, or on workers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxswarm.core.evaluation import Evaluation
from jaxswarm.problem.constraints import Constraint, parts_of, real_values, signed
from jaxswarm.problem.functions import Functions, as_array, as_scalar
from jaxswarm.problem.workers import Submit

# The outputs so far of one step, by function and then by point. A checkpoint keeps it.
Journal = dict[str, dict[int, Any]]


@dataclasses.dataclass(frozen=True)
class PythonObjective:
    """Evaluates rows of points. Each call gets a copy, which it may change.

    Attributes:
        after_call: Called whenever an output has been entered in the journal.
    """

    functions: Functions
    submit: Submit | None = None
    vectorized: bool = False
    after_call: Callable[[], None] | None = None

    def evaluate(self, points: np.ndarray, args: Any, journal: Journal) -> Evaluation:
        """Makes the calls that the journal lacks. The result has the points along its last axis."""
        functions, features = self.functions, None
        if self.vectorized:
            values = self._all_at_once(points, args, journal.setdefault("fun", {}))
        else:
            done = journal.setdefault("fun", {})
            read = _value if functions.loss is None else self._with_residuals
            values = _stacked(self._each(functions.fun, points, args, read, done), "fun")
        values, residuals = (values, None) if values.ndim == 1 else (values[:, 0], values[:, 1:].T)
        constraints = self.constraint_values(functions.constraints, points, args, journal)
        with np.errstate(invalid="ignore"):
            both = [None if a is None else a.T for a in signed(functions.constraints, constraints)]
        if functions.features is not None:
            done = journal.setdefault("features", {})
            features = np.stack(
                self._each(functions.features, points, args, self._shaped, done), -1
            )
        return Evaluation(values, residuals, both[0], both[1], features)

    def constraint_values(
        self, constraints: Sequence[Constraint], points: np.ndarray, args: Any, journal: Journal
    ) -> list[np.ndarray]:
        """For each constraint, a row of values for each point."""

        def values(place: int, constraint: Constraint) -> np.ndarray:
            if constraint.function is None:
                return points @ np.asarray(constraint.matrix).T
            done = journal.setdefault(f"constraint {place}", {})
            given = args if constraint.takes_args else ()
            rows = self._each(constraint.function, points, given, _constraint_row, done)
            return _stacked(rows, "constraints")

        return [values(*each) for each in enumerate(constraints)]

    def _shaped(self, features: Any) -> np.ndarray:
        return np.array(self.functions.shaped_features(features, np), float)

    def _with_residuals(self, output: Any, leading: int = 0) -> np.ndarray:
        """A fit's value, and then its residuals."""
        assert self.functions.loss is not None
        with np.errstate(all="ignore"):
            residuals = self.functions.loss.residuals(output, float, np, leading)
            return np.concatenate([(residuals**2).sum(-1, keepdims=True), residuals], -1)

    def _all_at_once(self, points: np.ndarray, args: Any, done: dict[int, Any]) -> np.ndarray:
        if not done:
            output = self.functions.fun(self.functions.layout.unflatten(points.copy()), *args)
            if self.functions.loss is None:
                values = real_values(as_array(output), "fun").astype(float).ravel()
            else:
                values = self._with_residuals(output, leading=1)
            if len(values) != len(points):
                raise ValueError(
                    f"fun must return a scalar for each point; {len(points)} points gave "
                    f"{len(values)} values"
                )
            done[-1] = values
            if self.after_call is not None:
                self.after_call()
        return done[-1]

    def _each(
        self,
        function: Callable[..., Any],
        points: np.ndarray,
        args: Any,
        read: Callable[[Any], Any],
        done: dict[int, Any],
    ) -> list[Any]:
        """`read` copies an output, since a simulator may hand back the same buffer every time."""
        unflatten, futures = self.functions.layout.unflatten, {}
        wanted = {i: unflatten(point) for i, point in enumerate(points.copy()) if i not in done}
        try:
            if self.submit is not None:
                futures = {i: self.submit(function, x, *args) for i, x in wanted.items()}
            for i, x in wanted.items():
                done[i] = read(futures[i].result() if futures else function(x, *args))
                if self.after_call is not None:
                    self.after_call()
        except BaseException:
            for i, future in futures.items():
                if future.done() and not future.cancelled() and future.exception() is None:
                    done[i] = read(future.result())
            raise
        return [done[i] for i in range(len(points))]


def _stacked(outputs: list[Any], name: str) -> np.ndarray:
    try:
        return np.array(outputs)
    except ValueError:
        raise ValueError(f"{name} must return as many values at every point") from None


def _value(output: Any) -> float:
    return float(output if isinstance(output, float) else as_scalar(output))


def _constraint_row(output: Any) -> np.ndarray:
    parts = [real_values(as_array(part), "constraints") for part in parts_of(output)]
    return np.concatenate(parts, axis=None, dtype=float)
