"""Calls ordinary Python functions on a swarm: in turn, all at once, or on workers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jaxswarm.core.evaluation import Evaluation
from jaxswarm.problem.constraints import (
    Constraint,
    constraint_fields,
    form_of,
    parts_of,
    real_values,
)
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

    def evaluate(
        self, points: np.ndarray, args: Any, journal: Journal, n_residuals: int = 0
    ) -> Evaluation:
        """Makes the calls that the journal lacks. The result has the points along its last axis.

        `n_residuals` is how many a fit is known to have, should no call show it.
        """
        functions, features = self.functions, None
        values = self.constraint_values(functions.constraints, points, args, journal)
        forms = [journal[f"form {place}"][0] for place in range(len(values))]
        with np.errstate(invalid="ignore"):
            limits = constraint_fields(functions.constraints, values, forms)
        allowed = (
            np.ones(len(points), bool) if limits.get("barred") is None else limits["barred"] == 0
        )
        done = journal.setdefault("fun", {})
        if self.vectorized:
            outputs = self._all_at_once(points[allowed], args, done) if allowed.any() else []
        else:
            read = _value if functions.loss is None else self._with_residuals
            outputs = self._each(functions.fun, points, args, read, done, allowed)
        table = _spread(outputs, allowed, (1 + n_residuals,) if n_residuals else (), "fun")
        value, residuals = (table, None) if table.ndim == 1 else (table[:, 0], table[:, 1:].T)
        if functions.features is not None:
            done, shape = (
                journal.setdefault("features", {}),
                (functions.n_features, points.shape[1]),
            )
            outputs = self._each(functions.features, points, args, self._shaped, done, allowed)
            features = np.moveaxis(_spread(outputs, allowed, shape, "features", 0), 0, -1)
        return Evaluation(value, residuals, features=features, **limits)

    def constraint_values(
        self, constraints: Sequence[Constraint], points: np.ndarray, args: Any, journal: Journal
    ) -> list[np.ndarray]:
        """For each constraint, a row of values for each point. The journal gets their forms."""

        def values(place: int, constraint: Constraint) -> np.ndarray:
            form = journal.setdefault(f"form {place}", {})
            if constraint.function is None:
                form[0] = np.zeros(len(constraint.matrix), bool)  # type: ignore[arg-type]
                return points @ np.asarray(constraint.matrix).T

            def read(output: Any) -> np.ndarray:
                parts = [real_values(as_array(part), "constraints") for part in parts_of(output)]
                if not form:
                    form[0] = form_of(output)
                return np.concatenate(parts, axis=None, dtype=float)

            done = journal.setdefault(f"constraint {place}", {})
            given = args if constraint.takes_args else ()
            rows = _stacked(
                self._each(constraint.function, points, given, read, done), "constraints"
            )
            form.setdefault(0, np.zeros(rows.shape[1], bool))
            return rows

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
        if len(done.get(-1, ())) != len(points):  # A new budget may change how many are live.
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
        allowed: np.ndarray | None = None,
    ) -> list[Any]:
        """`read` copies an output, since a simulator may hand back the same buffer every time."""
        unflatten, futures = self.functions.layout.unflatten, {}
        places, points = (
            range(len(points)) if allowed is None else np.flatnonzero(allowed).tolist(),
            points.copy(),
        )
        wanted = {i: unflatten(points[i]) for i in places if i not in done}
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
        return [done[i] for i in places]


def _stacked(outputs: list[Any], name: str) -> np.ndarray:
    try:
        return np.array(outputs)
    except ValueError:
        raise ValueError(f"{name} must return as many values at every point") from None


def _spread(
    outputs: Any, allowed: np.ndarray, shape: tuple[int, ...], name: str, filler: float = np.nan
) -> np.ndarray:
    """The outputs of the allowed points, among rows for all. `shape` is theirs if there are none."""
    table = _stacked(outputs, name)
    if len(table) == len(allowed):
        return table
    whole = np.full((len(allowed), *(table.shape[1:] if len(table) else shape)), filler)
    whole[allowed] = table.reshape(len(table), *whole.shape[1:])
    return whole


def _value(output: Any) -> float:
    return float(output if isinstance(output, float) else as_scalar(output))
