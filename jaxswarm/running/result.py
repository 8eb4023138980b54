"""What a search returns."""

from __future__ import annotations

import collections
import enum
from typing import Any

import numpy as np
from flax import struct

from jaxswarm.problem.layout import is_traced, named_entries
from jaxswarm.running.records import Evaluations


class Status(enum.IntEnum):
    """Why a search stopped. Checkpoints hold these numbers, so they never change."""

    RUNNING = 0
    MAX_EVALS = 1
    TARGET = 2
    PATIENCE = 3
    CALLBACK = 4
    NO_FINITE_VALUE = 5
    INFEASIBLE = 6
    INVALID_INPUT = 7
    REFUSED = 8
    AGREEMENT = 9
    UNBOUNDED = 10
    TOO_FEW_READINGS = 11
    MAX_TIME = 12
    EXHAUSTED = 13


_MESSAGES = {
    Status.RUNNING: "The search is still running.",
    Status.MAX_EVALS: "Used all of max_evals.",
    Status.TARGET: "Reached the target.",
    Status.PATIENCE: "No improvement within patience.",
    Status.CALLBACK: "Stopped by the callback.",
    Status.NO_FINITE_VALUE: "Every evaluation was NaN or infinite; none was finite.",
    Status.INFEASIBLE: "No feasible point was found; x is the least infeasible.",
    Status.INVALID_INPUT: "Nothing was evaluated: bounds, x0, seed or a limit is invalid.",
    Status.REFUSED: "The policy is undefined for this objective's negative values.",
    Status.AGREEMENT: "Enough starts reached this value, and none a better one.",
    Status.UNBOUNDED: "x ran to the far end of an open side; there may be no minimum.",
    Status.TOO_FEW_READINGS: "Nothing was fitted: there are fewer readings than parameters.",
    Status.MAX_TIME: "Used all of max_time.",
    Status.EXHAUSTED: "The search proposes only points that it has evaluated.",
}
_COLUMNS = ("fun", "success", "message", "violation", "nfev", "njev", "nit", "n_nonfinite")
_FLAT = " Every point had the same value, so x is arbitrary: does fun depend on x?"


class Timeline(struct.PyTreeNode):
    """The state of the search at each entry of `Result.history`."""

    nfev: Any  # An even grid of evaluations, up to max_evals.
    nit: Any
    choice: Any  # An index into the policy's `choices`, or -1.


class LocalMinima(struct.PyTreeNode):
    """Distinct minima along an axis after the batch's, best first.

    A batch, or a search inside `jax.jit`, fills the places that are left with NaN and infinity.
    """

    x: Any
    fun: Any


class Result(struct.PyTreeNode):
    """The best point of a search. In a batch every field has the batch's leading axes.

    Attributes:
        x: The best point evaluated, in the structure of the bounds.
        fun: Its value, or infinity if no value was finite.
        nfev, njev, nit: Points evaluated, gradients evaluated, and iterations.
        status: A `Status`, as an integer.
        violation: The summed constraint violation at `x`; 0 is feasible.
        n_nonfinite: How many evaluations were NaN or infinite.
        flat: Whether several points were evaluated, and all had the same finite value.
        history: The best feasible value in the first `timeline.nfev` evaluations, if asked for.
        minima: The best distinct local minima, if asked for.
        constraints: What each constraint gave at `x`, in a list if they were given in one.
        worst_constraint: The place among those values, flattened, of the most violated; or -1.
        fun_stderr: Under noise, that of `fun`, which is then a mean of fresh evaluations at `x`.
        extra: What the `Output` at `x` carried.
        evaluations: With `record=True`, all that was tried.
        failure: If a Python search found no finite value, the words of a call that failed.
    """

    x: Any
    fun: Any
    nfev: Any
    njev: Any
    nit: Any
    status: Any
    violation: Any
    n_nonfinite: Any
    flat: Any = False
    history: Any = None
    timeline: Timeline | None = None
    minima: LocalMinima | None = None
    constraints: Any = None
    worst_constraint: Any = None
    fun_stderr: Any = None
    extra: Any = None
    evaluations: Evaluations | None = None
    failure: str = struct.field(pytree_node=False, default="")

    @property
    def success(self) -> Any:
        """Whether `x` has a finite value and is feasible."""
        sound = (self.status != int(Status.REFUSED)) & (self.status != int(Status.UNBOUNDED))
        return (self.fun < np.inf) & (self.violation == 0) & sound

    @property
    def message(self) -> Any:
        """The status in words: a string, or an array of strings for a batch."""
        texts = [[_MESSAGES[status] + note for status in Status] for note in ("", _FLAT)]
        messages = np.array(
            np.array(texts, object)[np.asarray(self.flat, int), np.asarray(self.status)], object
        )
        if self.failure:
            barren = np.asarray(self.status) == Status.NO_FINITE_VALUE
            messages[barren] += f" A call failed with {self.failure}."
        infeasible = np.asarray(self.status) == Status.INFEASIBLE
        if self.constraints is not None and infeasible.any():
            named = named_entries([self.constraints], messages.ndim)
            names = [f"constraints{name.removeprefix('x[0]')}" for name in named]
            values, worst = list(named.values()), np.asarray(self.worst_constraint)
            for place in map(tuple, np.argwhere(infeasible & (worst >= 0))):
                messages[place] += (
                    f" The worst is {names[worst[place]]} = {values[worst[place]][place]:.6g}."
                )
        return messages[()]

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each search, and a column for each variable."""
        import pandas

        figures = {name: getattr(self, name) for name in _COLUMNS}
        variables = {f"x.{n}" if n in figures else n: a for n, a in self._variables().items()}
        shape = np.shape(self.fun)
        index = pandas.MultiIndex.from_product(map(range, shape)) if len(shape) > 1 else None
        return pandas.DataFrame({n: np.ravel(a) for n, a in (variables | figures).items()}, index)

    def _variables(self) -> dict[str, Any]:
        return named_entries(self.x, np.ndim(self.fun))

    def _outcome(self) -> str:
        counts = collections.Counter(np.ravel(self.message).tolist())
        tally = "; ".join(f"{n:,} x {text.rstrip('.')}" for text, n in counts.items())
        return tally if np.ndim(self.status) else self.message

    def summary(self) -> str:
        """The text that printing a result shows."""
        if is_traced(self) or not hasattr(self.status, "__array__"):
            return f"Result(x={self.x}, fun={self.fun}, ...)"
        fields = {"message": self._outcome()}
        for name in ("success", "fun", "x", "violation", "nfev", "njev", "nit", "n_nonfinite"):
            fields[name] = getattr(self, name)
        if self.fun_stderr is not None and np.any(self.fun_stderr):
            fields["fun"] = f"{self.fun} +- {self.fun_stderr}"
        with np.printoptions(threshold=24, edgeitems=3, linewidth=86):
            lines = (f"{name:>11}: {_text(value)}" for name, value in fields.items())
            return "\n".join(line.replace("\n", "\n" + " " * 13) for line in lines)


def _text(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ",\n ".join(f"{key!r}: {_text(part)}" for key, part in value.items()) + "}"
    return str(value)


# Set here because flax's dataclass transform overwrites a `__repr__` in the class body.
Result.__repr__ = Result.summary  # type: ignore[method-assign, assignment]
