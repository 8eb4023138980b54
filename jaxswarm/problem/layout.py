"""The structure of a point, and the way between it and a flat vector."""

from __future__ import annotations

import dataclasses
import math
import numbers
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def is_key(value: Any) -> bool:
    return isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)


def is_number_list(node: Any) -> bool:
    """Whether a plain list or tuple holds numbers alone, at any depth: an array, not a pytree."""
    if type(node) not in (list, tuple) or not node:
        return False
    return all(
        isinstance(item, numbers.Number)
        or getattr(item, "shape", None) == ()
        or is_number_list(item)
        for item in node
    )


def as_numbers(value: Any, name: str) -> Any:
    """A float64 NumPy array with NaN for masked entries, or a JAX array if the value is traced."""
    if is_traced(value):
        return jnp.asarray(value, float)
    try:
        array = np.asanyarray(value)
        if array.dtype.kind in "biufO":
            return np.asarray(np.ma.filled(array.astype(np.float64), np.nan))
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be real numbers in a regular array: {error}") from None
    raise TypeError(f"{name} must be real numbers, not {array.dtype} values")


def join(pieces: list[Any]) -> Any:
    """Concatenates along the last axis, in NumPy unless a piece is traced."""
    return (jnp if is_traced(pieces) else np).concatenate(pieces, axis=-1)


def joined_rows(trees: list[Any]) -> Any:
    """Concatenates like pytrees along the first axis, in NumPy."""
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *trees)


def named_entries(tree: Any, leading: int = 0, name: str = "") -> dict[str, Any]:
    """Each scalar of a point by a name such as "x[0]" or "peak.width". Dicts keep their order."""
    entries: dict[str, Any] = {}
    if isinstance(tree, Mapping):
        for key, part in tree.items():
            entries |= named_entries(part, leading, f"{name}.{key}" if name else str(key))
        return entries
    for path, leaf in jax.tree.leaves_with_path(tree, lambda node: node is None):
        for index in np.ndindex(np.shape(leaf)[leading:]):
            label = f"{name or 'x'}{jax.tree_util.keystr(path)}{list(index) or ''}"
            entries[label] = np.asarray(leaf)[..., *index][()]
    return entries


def rows_first(tree: Any, axes: Any, name: str) -> list[Any]:
    """The arrays of a tree, each with a first axis of rows. Numbers are the same in every row.

    `axes` is an axis, or a prefix of the tree with an axis or None for each part, as in `jax.vmap`.
    """
    xp, leaves = jnp if is_traced(tree) else np, jax.tree.leaves(tree)
    try:
        each = jax.tree.broadcast(axes, tree, lambda axis: axis is None)
        places = jax.tree.leaves(each, lambda axis: axis is None)
        mapped = {
            index: xp.moveaxis(leaf, axis, 0)
            for index, (leaf, axis) in enumerate(zip(leaves, places, strict=True))
            if axis is not None and leaf.ndim
        }
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name}_axes={axes!r} does not fit {name}: {error}") from None
    sizes = sorted({len(leaf) for leaf in mapped.values()})
    if len(sizes) != 1 or sizes == [0]:
        raise ValueError(
            f"the parts of {name} that {name}_axes maps need one size above 0, not {sizes}"
        )
    return [
        mapped[index] if index in mapped else xp.broadcast_to(leaf, (*sizes, *leaf.shape))
        for index, leaf in enumerate(leaves)
    ]


@dataclasses.dataclass(frozen=True)
class Layout:
    """A pytree's structure and the shapes of its leaves."""

    structure: Any
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tree: Any) -> Layout:
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(map(np.shape, leaves)))

    @property
    def blank(self) -> Any:
        """A point that files can hold, from which `of` gives this layout again."""
        return self.unflatten(np.zeros(self.dimension, bool))

    @property
    def dimension(self) -> int:
        return sum(map(math.prod, self.shapes))

    def unflatten(self, flat: Any) -> Any:
        """Gives the last axis the user's structure, and keeps any leading axes."""
        if self.shapes == (flat.shape[-1:],):
            return self.structure.unflatten([flat])
        leaves, start = [], 0
        for shape in self.shapes:
            stop = start + math.prod(shape)
            # Indexing by () turns NumPy's 0-d arrays into floats.
            leaves.append(flat[..., start:stop].reshape(flat.shape[:-1] + shape)[()])
            start = stop
        return self.structure.unflatten(leaves)

    def flatten_points(self, points: Any, name: str, axes: Any = None) -> Any:
        """One point, or several along a leading axis, as an array (points, dimension).

        With `axes`, each row has its own, and the array has a first axis of rows.
        """
        pieces, leaves, rank = [], self._leaves(points, name), int(axes is not None)
        if axes is not None:
            leaves = rows_first(self.structure.unflatten(leaves), axes, name)
        for leaf, shape in zip(leaves, self.shapes, strict=True):
            if shape not in (leaf.shape[rank:], leaf.shape[rank + 1 :]) or leaf.size == 0:
                raise ValueError(
                    f"{name} has shape {leaf.shape[rank:]} where the bounds have {shape}; give one "
                    "point shaped like the bounds, or several along a first axis"
                )
            pieces.append(leaf.reshape(*leaf.shape[:rank], -1, math.prod(shape)))
        if len({piece.shape[-2] for piece in pieces}) > 1:
            raise ValueError(f"the parts of {name} hold different numbers of points")
        return join(pieces)

    def flatten_mask(self, mask: Any, name: str) -> np.ndarray | None:
        """A boolean vector, or None if nothing is set. A dict may leave out names."""
        if mask is None:
            return None
        if is_traced(mask):
            raise TypeError(f"{name} fixes the compiled program, so it cannot be traced")
        if isinstance(mask, bool | np.bool_):
            return np.ones(self.dimension, bool) if mask else None
        blank = self.unflatten(np.zeros(self.dimension))
        leaves = self._leaves(_filled(blank, mask), name)
        for leaf, shape in zip(leaves, self.shapes, strict=True):
            if leaf.shape not in (shape, ()) or not np.isin(leaf, (0, 1)).all():
                raise ValueError(
                    f"{name} must hold True or False for each variable, in the shape {shape} "
                    f"of the bounds; got {leaf.tolist()}"
                )
        pairs = zip(leaves, self.shapes, strict=True)
        flat = join([np.broadcast_to(leaf, shape).ravel() for leaf, shape in pairs]) == 1
        return flat if flat.any() else None

    def describe(self, index: int | np.integer) -> str:
        """Names a flat coordinate as the user would write it."""
        for path, leaf in jax.tree.leaves_with_path(self.unflatten(np.arange(self.dimension))):
            for position in np.argwhere(leaf == index):
                return f"x{jax.tree_util.keystr(path)}{position.tolist() or ''}"
        raise IndexError(index)

    def _leaves(self, tree: Any, name: str) -> list[Any]:
        try:
            leaves = self.structure.flatten_up_to(tree)
        except ValueError as error:
            raise ValueError(f"{name} must have the structure of the bounds: {error}") from None
        return [as_numbers(leaf, name) for leaf in leaves]


def _filled(blank: Any, given: Any) -> Any:
    if isinstance(blank, dict) and isinstance(given, Mapping):
        return blank | {key: _filled(blank.get(key), value) for key, value in given.items()}
    return given
