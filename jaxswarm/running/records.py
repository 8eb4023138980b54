"""The table of what a search has tried, and the points that it knew of before."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from jaxswarm.problem.layout import named_entries

# What `Evaluations.move` calls the points that no move of the policy's proposed, from -2 down.
_OTHER_MOVES = ("known", "confirmation", "repeat", "improvised", "told")
KNOWN, CONFIRMATION, REPEAT, IMPROVISED, TOLD = range(-2, -7, -1)


class Notes(NamedTuple):
    """What a Python objective gave beside numbers."""

    extra: Any = None  # At the result's point.
    each: Any = ()  # With `record`, the error and the extra of each evaluation.
    failure: str = ""  # The words of a failed call, if no value was finite.


class Record(struct.PyTreeNode):
    """Evaluations along the last axis, with NaN in the places that are still to come."""

    x: Array
    fun: Array
    violation: Array
    move: Array
    extra: Any

    @classmethod
    def blank(cls, size: int, point: Array, extra: Any) -> Record:
        unset = jnp.full(size, jnp.nan, point.dtype)
        extras = jax.tree.map(lambda leaf: jnp.repeat(leaf[..., None], size, -1), extra)
        return cls(point + unset, unset, unset, jnp.full(size, -1, jnp.int32), extras)

    def written(self, places: Array, new: Record) -> Record:
        """Places past the end are left out."""
        return jax.tree.map(lambda old, new: old.at[..., places].set(new, mode="drop"), self, new)


class Evaluations(struct.PyTreeNode):
    """Every evaluation in order, along an axis after the batch's. `known` points come first.

    A batch, or a search inside `jax.jit`, fills the places that it did not use with NaN.

    Attributes:
        x, fun: The points, in the structure of the bounds, and their values as returned.
        violation: Summed over the constraints; 0 is feasible.
        move: What proposed each. Inside `jax.jit` it is an index into the policy's `choices`.
        error: The words of a failed call, or "".
        extra: What an `Output` carried.
    """

    x: Any
    fun: Any
    violation: Any
    move: Any
    error: Any = None
    extra: Any = None
    used: Any = None  # Which places hold an evaluation.

    def __len__(self) -> int:
        return np.shape(self.fun)[-1]

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each evaluation."""
        import pandas

        shape = np.shape(self.fun)
        figures = {name: getattr(self, name) for name in ("fun", "violation", "move", "error")}
        columns = {
            f"x.{n}" if n in figures else n: a for n, a in named_entries(self.x, len(shape)).items()
        } | figures
        if self.extra is not None:
            extras = named_entries(
                self.extra if isinstance(self.extra, dict) else {"extra": self.extra}, len(shape)
            )
            columns |= {f"extra.{n}" if n in columns else n: a for n, a in extras.items()}
        index = pandas.MultiIndex.from_product(map(range, shape)) if len(shape) > 1 else None
        return pandas.DataFrame({n: np.ravel(a) for n, a in columns.items()}, index)[
            np.ravel(self.used)
        ]


def in_words(evaluations: Evaluations, moves: Sequence[str], notes: Sequence[Notes]) -> Evaluations:
    """The evaluations with the names of their moves, and each Python search's errors and extras."""
    shape = np.shape(evaluations.fun)
    names = np.array([*moves, *_OTHER_MOVES[::-1], "opening" * bool(moves)], object)
    evaluations = evaluations.replace(
        move=names[np.asarray(evaluations.move)], error=np.full(shape, "", object)
    )
    each = [note for own in notes for note in [*own.each, *[("", None)] * shape[-1]][: shape[-1]]]
    if not each:
        return evaluations
    errors, extras = zip(*each, strict=True)
    return evaluations.replace(
        error=np.array(errors, object).reshape(shape), extra=stacked(list(extras), shape)
    )


def stacked(extras: list[Any], shape: tuple[int, ...]) -> Any:
    """Python objectives' extras as arrays of this shape: one, or a dict of them if they are dicts.

    A missing number is NaN, and what is not a number is kept as an object.
    """
    present = [extra for extra in extras if extra is not None]
    if not present:
        return None
    if all(isinstance(extra, dict) for extra in present):
        names = dict.fromkeys(name for extra in present for name in extra)
        return {
            name: stacked([extra and extra.get(name) for extra in extras], shape) for name in names
        }
    numeric = all(isinstance(extra, int | float | np.number | np.ndarray) for extra in present)
    if numeric and len(set(map(np.shape, present))) == 1:
        table = np.array(
            [np.full(np.shape(present[0]), np.nan) if e is None else e for e in extras]
        )
        return table.reshape(shape + table.shape[1:])
    return np.fromiter(extras, object, len(extras)).reshape(shape)
