"""What a fit returns."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from flax import struct

from jaxswarm.problem.layout import is_traced, named_entries
from jaxswarm.running.result import Result

_ROWS_SHOWN = 10


@dataclasses.dataclass(frozen=True, eq=False)
class Labels:
    """A pandas index, compared by identity so that a pytree can carry it."""

    index: Any


class Fit(Result):
    """A `Result` whose `fun` is the sum of squares, or of the robust loss.

    Attributes:
        stderr: Standard errors, shaped like `x`. Infinite where the data cannot determine a
            parameter, and 0 where it is fixed or an integer.
        covariance: A matrix over `names`.
        dof: The readings less the free parameters.
        on_limit: Shaped like `x`: whether a parameter rests on a bound, where its error misleads.
        names: The parameters, in the order of the bounds.
        rows_axis: Where the axes of the data's rows begin: 1 after a list of policies.
    """

    stderr: Any = None
    covariance: Any = None
    dof: Any = None
    on_limit: Any = None
    names: tuple[str, ...] = struct.field(pytree_node=False, default=())
    rows_axis: int = struct.field(pytree_node=False, default=0)
    labels: Labels | None = struct.field(pytree_node=False, default=None)

    def entries(self, tree: Any) -> dict[str, Any]:
        """Each parameter's part of `x`, `stderr` or `on_limit`, by `names`."""
        found = named_entries(tree, np.ndim(self.fun))
        if found.keys() == set(self.names):
            return {name: found[name] for name in self.names}
        return dict(zip(self.names, found.values(), strict=True))

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each fit. It keeps the labels of a fitted DataFrame."""
        frame = super().to_pandas()
        if self.labels is not None and np.shape(self.fun) == self.labels.index.shape:
            frame.index = self.labels.index
        return frame

    def _variables(self) -> dict[str, Any]:
        errors, columns = self.entries(self.stderr), dict[str, Any]()
        for name, value in self.entries(self.x).items():
            columns |= {name: value, f"{name}_stderr": errors[name]}
        marks = {f"{name}_on_limit": mark for name, mark in self.entries(self.on_limit).items()}
        return columns | marks | {"dof": self.dof}

    def summary(self) -> str:
        """A table of the parameters, or of the first and last fits of a batch."""
        from tabulate import tabulate

        if is_traced(self) or not hasattr(self.status, "__array__"):
            return f"Fit(x={self.x}, fun={self.fun}, ...)"
        parts = (self.entries(tree).values() for tree in (self.x, self.stderr, self.on_limit))
        columns = list(zip(*parts, strict=True))
        if not np.ndim(self.fun):
            rows = [
                [
                    name,
                    value,
                    error,
                    "on a limit" if mark else "not determined" * bool(error == np.inf),
                ]
                for name, (value, error, mark) in zip(self.names, columns, strict=True)
            ]
            table = tabulate(
                rows,
                ["parameter", "value", "stderr", ""],
                floatfmt=("", ".6g", ".3g"),
                disable_numparse=[0],
            )
            return (
                f"{table}\n\nSum of squares {self.fun:.6g} with {self.dof} degrees of freedom, "
                f"from {self.nfev:,} evaluations.\n{self._outcome()}"
            )
        shape, total = np.shape(self.fun), np.size(self.fun)
        half, lines = _ROWS_SHOWN // 2, []
        for place in (
            range(total)
            if total <= _ROWS_SHOWN
            else [*range(half), -1, *range(total - half, total)]
        ):
            if place < 0:
                lines.append(["..."])
                continue
            at = np.unravel_index(place, shape)
            labelled = self.labels is not None and shape == self.labels.index.shape
            label = (
                self.labels.index[place] if self.labels and labelled else ", ".join(map(str, at))
            )
            cells = [
                f"{x[at]:.5g} +- {error[at]:.2g}{' *' * bool(mark[at])}"
                for x, error, mark in columns
            ]
            lines.append([label, *cells, f"{self.fun[at]:.5g}"])
        table = tabulate(lines, ["", *self.names, "sum of squares"], disable_numparse=True)
        return f"{table}\n\n{'* is on a limit. ' * (' *' in table)}{self._outcome()}."


Fit.__repr__ = Fit.summary  # type: ignore[method-assign, assignment]
