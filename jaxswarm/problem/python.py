"""Calls ordinary Python functions on a swarm: in turn, all at once, or on workers."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxswarm.problem.constraints import parts_of, real_values
from jaxswarm.problem.traced import Evaluation, Functions

MAX_WORKERS = 1024


@contextlib.contextmanager
def open_workers(workers: Any) -> Iterator[Any]:
    """The executor that `workers` stands for, or None to call in this process."""
    if workers is None or workers == 1:
        yield None
    elif hasattr(workers, "submit"):
        yield workers
    elif isinstance(workers, numbers.Integral) and (
        workers == -1 or 1 < int(workers) <= MAX_WORKERS
    ):
        # loky starts fresh interpreters, as forking beside JAX's threads can deadlock, and it
        # can send them lambdas.
        import loky

        pool = loky.ProcessPoolExecutor(loky.cpu_count() if workers == -1 else int(workers))
        try:
            yield pool
        except BaseException:
            pool.shutdown(kill_workers=True)
            raise
        pool.shutdown()
    else:
        raise ValueError(
            f"workers must be a process count from 1 to {MAX_WORKERS}, -1 for every core, or a "
            f"concurrent.futures.Executor; got {workers!r}"
        )


class PythonObjective:
    """Evaluates rows of float64 points. Each call gets a copy, which it may change."""

    def __init__(self, functions: Functions, executor: Any, vectorized: bool) -> None:
        self.functions, self.executor, self.vectorized = functions, executor, vectorized

    def evaluate(self, points: np.ndarray, args: tuple[Any, ...]) -> Evaluation:
        functions = self.functions
        violation = features = None
        values = self._values(points, args)
        if functions.constraints:
            violation = self.violation(points, args)
        if functions.features is not None:
            outputs = self._each(functions.features, points, args)
            features = np.stack([functions.shaped_features(out, np) for out in outputs], -1)
        return Evaluation(values, violation, features)

    def violation(self, points: np.ndarray, args: tuple[Any, ...]) -> np.ndarray:
        total = np.zeros(len(points))
        for constraint in self.functions.constraints:
            if constraint.function is None:
                values = points @ np.asarray(constraint.matrix).T
            else:
                given = args if constraint.takes_args else ()
                outputs = self._each(constraint.function, points, given)
                rows = [_joined(parts_of(output), "constraints") for output in outputs]
                if len(set(map(len, rows))) > 1:
                    raise ValueError("constraints must return as many values at every point")
                values = np.stack(rows)
            with np.errstate(invalid="ignore"):
                total += constraint.violation(values, np)
        return total

    def _values(self, points: np.ndarray, args: tuple[Any, ...]) -> np.ndarray:
        fun = self.functions.fun
        if self.vectorized:
            outputs = [_detached(fun(self.functions.layout.unflatten(points.copy()), *args))]
        else:
            outputs = self._each(fun, points, args)
        values = _joined(outputs, "fun")
        if values.size != len(points):
            raise ValueError(
                f"fun must return a scalar for each point; {len(points)} points gave "
                f"{values.size} values"
            )
        return values

    def _each(self, function: Callable[..., Any], points: np.ndarray, args: Any) -> list[Any]:
        xs = [self.functions.layout.unflatten(point) for point in points.copy()]
        if self.executor is None:
            return [_detached(function(x, *args)) for x in xs]
        futures = [self.executor.submit(function, x, *args) for x in xs]
        try:
            return [_detached(future.result()) for future in futures]
        except BaseException:
            for future in futures:
                future.cancel()
            raise


def _detached(output: Any) -> Any:
    if isinstance(output, list | tuple | dict):
        return jax.tree.map(_detached, output)
    if not isinstance(output, np.ndarray):
        return output
    # A simulator may hand back the same buffer every time. A masked value is a failure.
    return np.ma.filled(output.astype(float), np.nan) if np.ma.is_masked(output) else output.copy()


def _joined(outputs: list[Any], name: str) -> np.ndarray:
    return real_values(np.concatenate(outputs, axis=None), name).astype(float)
