"""Variables that say more of themselves than a `(low, high)` pair can. Each stands for a pair."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxswarm.problem.layout import Layout, is_traced
from jaxswarm.problem.tables import is_table


@dataclasses.dataclass(frozen=True)
class Float:
    """A real variable. With `log=True` every decade between its limits gets an equal share."""

    low: Any
    high: Any
    log: bool = dataclasses.field(default=False, kw_only=True)


@dataclasses.dataclass(frozen=True)
class Int:
    """A whole number from `low` to `high`, both included. The objective gets an integer."""

    low: Any
    high: Any
    log: bool = dataclasses.field(default=False, kw_only=True)


class Choice:
    """One of some labels, in no order. In a compiled search they must be numbers or arrays."""

    low, log = 0, False

    def __init__(self, labels: Iterable[Any]) -> None:
        if isinstance(labels, str | set | frozenset) or not isinstance(labels, Iterable):
            raise TypeError(f"a Choice takes a list of labels, not {labels!r}")
        self.labels = tuple(labels)
        self.high = len(self.labels) - 1
        if not self.labels:
            raise ValueError("a Choice needs at least one label")

    def __repr__(self) -> str:
        return f"Choice({list(self.labels)!r})"

    def index(self, label: Any) -> int | None:
        """The place of a label. One of the same type comes first, so that 1 is not True."""
        equal = [i for i, own in enumerate(self.labels) if own is label or _equal(own, label)]
        return min(equal, key=lambda i: type(self.labels[i]) is not type(label), default=None)


def _equal(one: Any, other: Any) -> bool:
    try:
        return np.array_equal(one, other)
    except ValueError:  # Ragged.
        return bool(one == other)


Variable = Float | Int | Choice


@dataclasses.dataclass(frozen=True, eq=False)
class Codec:
    """Between points of floats, which a search has, and those with integers and labels."""

    layout: Layout
    variables: Sequence[Variable | None]  # For each flat coordinate.
    is_list: bool  # Whether the bounds are a list, whose point then is one too.

    def mask(self, *kinds: type) -> np.ndarray:
        return np.array([isinstance(variable, kinds) for variable in self.variables])

    def decoded(self, x: Any) -> Any:
        """One point, or many along leading axes."""
        if self.is_list:
            if self.mask(Int).all() and (is_traced(x) or x.ndim > 1):
                return _decoded(self.variables[0], x)
            return [_decoded(own, x[..., i][()]) for i, own in enumerate(self.variables)]
        leaves = map(_decoded, self._of_leaves, self.layout.structure.flatten_up_to(x))
        return self.layout.structure.unflatten(leaves)

    def encoded(self, x: Any, name: str) -> Any:
        """One point, or several along a first axis, with the place of each label."""
        if not self.is_list:
            try:
                leaves = self.layout.structure.flatten_up_to(x)
            except ValueError:
                return x  # The layout names what is wrong with it.
            pairs = zip(self._of_leaves, leaves, strict=True)
            return self.layout.structure.unflatten(_encoded(*pair, name) for pair in pairs)
        if is_traced(x) or (isinstance(x, np.ndarray) and not self.mask(Choice).any()):
            return x
        count = len(self.variables)
        is_label = isinstance(first := self.variables[0], Choice) and any(
            isinstance(each, tuple) and first.index(each) is not None for each in x[:1]
        )
        rows = list if is_label else list | tuple
        if all(isinstance(point, rows) and len(point) == count for point in x):
            x = list(zip(*x, strict=True))
        if len(x) != count:
            raise ValueError(f"{name} must have {count} entries, as the bounds do, not {len(x)}")
        return np.transpose([_encoded(*pair, name) for pair in zip(self.variables, x, strict=True)])

    def saved(self) -> dict[str, Any]:
        """As plain data, if the labels are."""
        kinds = [
            list(v.labels) if isinstance(v, Choice) else isinstance(v, Int) for v in self.variables
        ]
        return {"kinds": kinds, "is_list": self.is_list}

    @classmethod
    def read(cls, layout: Layout, kinds: list[Any], is_list: bool) -> Codec:
        variables = [Choice(k) if isinstance(k, list) else Int(0, 0) if k else None for k in kinds]
        return cls(layout, variables, is_list)

    @property
    def _of_leaves(self) -> list[Variable | None]:
        firsts = np.cumsum([0, *(np.prod(shape, dtype=int) for shape in self.layout.shapes)])[:-1]
        return [self.variables[min(first, len(self.variables) - 1)] for first in firsts]


def read_points(
    points: Any, layout: Layout, codec: Codec | None, name: str, axes: Any = None
) -> Any:
    """Points as the user has them, as `Layout.flatten_points` gives them.

    A DataFrame has a column for each name in the bounds, and may have others.
    """
    if is_table(points) and isinstance(blank := layout.blank, dict):
        points = {key: np.asarray(points[key]) for key in blank if key in points}
    return layout.flatten_points(codec.encoded(points, name) if codec else points, name, axes)


def _decoded(variable: Variable | None, x: Any) -> Any:
    if not isinstance(variable, Int | Choice):
        return float(x) if isinstance(x, np.floating) else x
    whole = (jnp if is_traced(x) else np).nan_to_num(x).astype(int)
    if isinstance(variable, Int):
        return whole if is_traced(x) or whole.ndim else int(whole)
    if not is_traced(x) and not whole.ndim:
        return variable.labels[int(whole)]
    labels = variable.labels
    alike = (
        len({(np.shape(label), isinstance(label, bool)) for label in labels if _is_numeric(label)})
        == 1
    )
    if alike and all(map(_is_numeric, labels)):
        return (jnp if is_traced(x) else np).asarray(np.array(labels))[whole]
    if is_traced(x):
        raise TypeError(f"JAX cannot compute with the labels of {variable}; pass jit=False")
    return np.fromiter(labels, object, len(labels))[np.asarray(whole)]


def _is_numeric(label: Any) -> bool:
    return isinstance(label, int | float | complex | np.number | np.ndarray | jax.Array)


def _encoded(variable: Variable | None, x: Any, name: str) -> Any:
    if not isinstance(variable, Choice):
        return x
    if (place := variable.index(x)) is not None:
        return place
    places = (
        [None]
        if isinstance(x, str) or not isinstance(x, Iterable)
        else list(map(variable.index, x))
    )
    if None in places:
        raise ValueError(f"{name} has {x!r}, which is not among the labels of {variable}")
    return places
