"""Calls ordinary Python functions on a swarm: in turn, all at once, or on workers."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import numpy as np

from jaxswarm.core.evaluation import Evaluation, Sizes
from jaxswarm.problem.constraints import (
    Constraint,
    constraint_fields,
    form_of,
    parts_of,
    real_values,
)
from jaxswarm.problem.functions import Functions, as_array, as_scalar, key_from
from jaxswarm.problem.output import Output
from jaxswarm.problem.workers import Workers, is_lost

# What is known so far of one step: by the kind of output, and then by point. A checkpoint keeps it.
# A call that failed has a lone NaN, and its words under "error".
Journal = dict[str, dict[int, Any]]


@dataclasses.dataclass(frozen=True)
class PythonObjective:
    """Evaluates rows of points. Each call gets a copy, which it may change.

    Attributes:
        after_call: Called whenever an output has been entered in the journal.
        catch: The errors that make a point a failure.
    """

    functions: Functions
    workers: Workers | None = None
    vectorized: bool = False
    after_call: Callable[[], None] | None = None
    catch: tuple[type[BaseException], ...] = ()

    def evaluate(
        self,
        points: np.ndarray,
        args: Any,
        journal: Journal,
        sizes: Sizes | None = None,
        keys: Any = None,
    ) -> Evaluation:
        """Makes the calls that the journal lacks. The result has the points along its last axis.

        Args:
            sizes: What earlier calls have shown, which stands in where all of these fail.
            keys: Two words for each point, if the objective takes a key.
        """
        functions, sizes = self.functions, sizes or Sizes()
        constraints, count = list(functions.constraints), len(points)
        values = self.constraint_values(constraints, points, args, journal)
        if any(rows is None for rows in values):
            return failures(count, sizes, functions)
        allowed: Any = range(count)
        if any(constraint.guards is not None for constraint in constraints):
            allowed = np.flatnonzero(
                self._fields(constraints, values, journal)["barred"] == 0
            ).tolist()
        self._call_fun(points, args, journal, allowed, keys)
        table = _table(
            journal["fun"], count, "fun", 1 + sizes.residuals if sizes.residuals else None
        )
        if table is None or table.ndim == 1:
            value, residuals = np.full(count, np.nan) if table is None else table, None
        else:
            value, residuals = table[:, 0], table[:, 1:].T

        place = len(constraints)
        known = (
            sizes.outline.layout.dimension - sum(v.shape[1] for v in values) if sizes.outline else 0
        )
        if known and f"form {place}" not in journal:
            blank = sizes.outline.layout.blank
            journal[f"form {place}"] = {0: blank[-1] if constraints else blank}
        if f"form {place}" in journal:  # The objective returns constraints of its own.
            rows = _table(
                journal.get(f"constraint {place}", {}), count, "constraints", known or None
            )
            constraints = functions.with_own_constraints
            # Where it was barred they are unknown, and do not count.
            values.append(np.where(np.isin(np.arange(count), allowed)[:, None], rows, 0))  # type: ignore[arg-type]
        features = None
        if functions.features is not None:
            self._each(functions.features, points, args, allowed, journal, "features", self._shaped)
            blank = np.zeros((functions.n_features, points.shape[1]))
            features = np.stack([blank + journal["features"].get(i, 0) for i in range(count)], -1)
        return Evaluation(
            value, residuals, features=features, **self._fields(constraints, values, journal)
        )

    @property
    def kinds(self) -> list[str]:
        """The entries of a journal that each take a call."""
        return [
            "fun",
            "features",
            *(f"constraint {i}" for i in range(len(self.functions.constraints))),
        ]

    def constraint_values(
        self, constraints: Sequence[Constraint], points: np.ndarray, args: Any, journal: Journal
    ) -> list[Any]:
        """For each constraint, a row of values for each point; or None if every call failed."""

        def values(place: int, constraint: Constraint) -> np.ndarray | None:
            if constraint.function is None:
                return points @ np.asarray(constraint.matrix).T
            name, given = f"constraint {place}", args if constraint.takes_args else ()
            self._each(
                constraint.function, points, given, range(len(points)), journal, name,
                lambda output: _row(output, journal, place),
            )  # fmt: skip
            return _table(journal[name], len(points), "constraints")

        return [values(*each) for each in enumerate(constraints)]

    def _fields(
        self, constraints: Sequence[Constraint], values: list[Any], journal: Journal
    ) -> dict[str, Any]:
        forms = [
            journal.get(f"form {place}", {}).get(0, np.zeros(rows.shape[1], bool))
            for place, rows in enumerate(values)
        ]
        with np.errstate(invalid="ignore"):
            return constraint_fields(constraints, values, forms)

    def _shaped(self, features: Any) -> np.ndarray:
        return np.array(self.functions.shaped_features(features, np), float)

    def _call_fun(
        self, points: np.ndarray, args: Any, journal: Journal, places: Iterable[int], keys: Any
    ) -> None:
        functions, done = self.functions, journal.setdefault("fun", {})
        if -1 in done:  # An earlier release kept the values of a vectorised call as one.
            done.update(enumerate(done.pop(-1)))
        if not self.vectorized:
            fun = _WithKey(functions.fun) if functions.takes_key else functions.fun
            return self._each(fun, points, args, places, journal, "fun", None, keys)
        if not (wanted := [i for i in places if i not in done]):
            return None
        named = {"key": key_from(keys[wanted[0]])} if functions.takes_key else {}
        try:
            output = Output.of(functions.fun(functions.point(points[wanted]), *args, **named))
        except self.catch as error:
            for i in wanted:
                _fail(journal, "fun", i, error)
            return None
        if functions.loss is None:
            values = real_values(as_array(output.value), "fun").astype(float).ravel()
        else:
            values = self._with_residuals(output.value, leading=1)
        if len(values) != len(wanted):
            raise ValueError(
                f"fun must return a scalar for each point; {len(wanted)} points gave "
                f"{len(values)} values"
            )
        for row, i in enumerate(wanted):
            own = jax.tree.map(lambda leaf, row=row: leaf[row], (output.constraints, output.extra))
            self._note(Output(None, *own), i, journal)
        done.update(zip(wanted, values, strict=True))
        return None if self.after_call is None else self.after_call()

    def _with_residuals(self, output: Any, leading: int = 0) -> np.ndarray:
        """A fit's value, and then its residuals."""
        assert self.functions.loss is not None
        with np.errstate(all="ignore"):
            residuals = self.functions.loss.residuals(output, float, np, leading)
            return np.concatenate([(residuals**2).sum(-1, keepdims=True), residuals], -1)

    def _value(self, output: Any, index: int, journal: Journal) -> Any:
        if isinstance(output, Output):
            self._note(output, index, journal)
            output = output.value
        if self.functions.loss is not None:
            return self._with_residuals(output)
        return float(output if isinstance(output, float) else as_scalar(output))

    def _note(self, output: Output, index: int, journal: Journal) -> None:
        if output.constraints is not None:
            place = len(self.functions.constraints)
            journal.setdefault(f"constraint {place}", {})[index] = _row(
                output.constraints, journal, place
            )
        if output.extra is not None:  # A simulator may hand back the same buffers every time.
            copied = jax.tree.map(
                lambda a: np.array(a)[()] if isinstance(a, np.ndarray | jax.Array) else a,
                output.extra,
            )
            journal.setdefault("extra", {})[index] = copied

    def _each(
        self,
        function: Callable[..., Any],
        points: np.ndarray,
        args: Any,
        places: Iterable[int],
        journal: Journal,
        name: str,
        read: Callable[[Any], Any] | None,
        keys: Any = None,
    ) -> None:
        """`read` copies an output, since a simulator may hand back the same buffer every time."""
        point, done, copies = self.functions.point, journal.setdefault(name, {}), points.copy()
        futures: dict[int, Any] = {}
        calls = {
            i: (point(copies[i]), *([] if keys is None else [keys[i]]), *args)
            for i in places
            if i not in done
        }

        def enter(i: int) -> None:
            try:
                output = futures[i].result() if futures else function(*calls[i])
            except BaseException as error:
                if isinstance(error, self.catch) or is_lost(error):
                    return _fail(journal, name, i, error)
                if isinstance(error, Exception):
                    error.add_note(f"jaxswarm was calling {name} at x = {point(points[i])!r}")
                raise
            done[i] = self._value(output, i, journal) if read is None else read(output)

        try:
            if self.workers is not None:
                futures = {i: self.workers.submit(function, *call) for i, call in calls.items()}
            for i in calls:
                enter(i)
                if self.after_call is not None:
                    self.after_call()
        except BaseException:
            for i, future in futures.items():
                if (
                    i not in done
                    and future.done()
                    and not future.cancelled()
                    and future.exception() is None
                ):
                    enter(i)
            raise


@dataclasses.dataclass(frozen=True)
class _WithKey:
    function: Callable[..., Any]

    def __call__(self, x: Any, words: np.ndarray, *args: Any) -> Any:
        return self.function(x, *args, key=key_from(words))


def failures(count: int, sizes: Sizes, functions: Functions) -> Evaluation:
    """Points that have shown nothing, shaped like those that have."""

    def rows(size: int) -> np.ndarray:
        return np.full((size, count), np.nan)

    evaluation = Evaluation(
        rows(1)[0], rows(sizes.residuals) if sizes.residuals else None, outline=sizes.outline
    )
    if functions.features is not None:
        evaluation = evaluation.replace(
            features=np.zeros((functions.n_features, functions.layout.dimension, count))
        )
    if sizes.outline is not None:
        return evaluation.replace(
            inequalities=rows(sizes.inequalities),
            equalities=rows(sizes.equalities) if sizes.equalities else None,
            constraints=rows(sizes.outline.layout.dimension),
            barred=np.zeros(count)
            if any(c.guards is not None for c in functions.constraints)
            else None,
        )
    return evaluation.replace(inequalities=rows(0)) if functions.constraints else evaluation


def _fail(journal: Journal, name: str, index: int, error: BaseException) -> None:
    journal.setdefault("error", {})[index] = f"{type(error).__name__}: {error}"
    journal[name][index] = np.nan


def _row(output: Any, journal: Journal, place: int) -> np.ndarray:
    parts = [real_values(as_array(part), "constraints") for part in parts_of(output)]
    if f"form {place}" not in journal:
        journal[f"form {place}"] = {0: form_of(output)}
    return np.concatenate(parts, axis=None, dtype=float)


def _table(
    outputs: dict[int, Any], count: int, name: str, width: int | None = None
) -> np.ndarray | None:
    """A row for each point, with NaN where there is none; or None if nothing shows their shape."""
    rows = [outputs.get(i, np.nan) for i in range(count)]
    shapes = {row.shape for row in rows if not isinstance(row, float)}
    if len(shapes) > 1:
        raise ValueError(f"{name} must return as many values at every point")
    if not shapes and width is None:
        return np.array(rows) if name == "fun" else None
    table = np.empty((count, *(shapes.pop() if shapes else (width,))))  # type: ignore[arg-type]
    for i, row in enumerate(rows):
        table[i] = row
    return table
