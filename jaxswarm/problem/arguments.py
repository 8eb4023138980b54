"""The user's `args`: which parts are data, which are mapped over rows, and do they fit."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxswarm.problem.bounds import FLOAT64_REMEDY
from jaxswarm.problem.layout import is_traced


@dataclasses.dataclass(frozen=True)
class Arguments:
    """`args` split into leaves. Leaves that are not numbers stay out of compiled programs."""

    original: tuple[Any, ...]
    structure: Any
    leaves: list[Any]
    data: dict[int, Any]  # Arrays that every search shares, by leaf index.
    rows: dict[int, Any]  # Mapped arrays, with the mapped axis first.

    @property
    def n_rows(self) -> int | None:
        return next((len(rows) for rows in self.rows.values()), None)

    def rebuild(self, arrays: dict[int, Any]) -> tuple[Any, ...]:
        """`args` with some leaves replaced."""
        return self.structure.unflatten([arrays.get(i, leaf) for i, leaf in enumerate(self.leaves)])

    def of_row(self, row: int) -> tuple[Any, ...]:
        """The `args` of one search."""
        if not self.rows:
            return self.original
        return self.rebuild({i: rows[row] for i, rows in self.rows.items()})


def read_arguments(args: Any, in_axes: Any, dtype: np.dtype | None) -> Arguments:
    """Splits `args` by `in_axes`. With a `dtype`, the arrays are checked for compiled use."""
    args = args if isinstance(args, tuple) else (args,)
    leaves, structure = jax.tree.flatten(args)
    try:
        prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        spread = jax.tree.broadcast(prefix, args, is_leaf=lambda axis: axis is None)
    except ValueError:
        raise ValueError(
            f"in_axes must be None, an axis, or one entry for each of the {len(args)} args, as "
            f"in jax.vmap; got {in_axes!r}"
        ) from None
    data, rows = {}, {}
    axes = structure.flatten_up_to(spread)
    for index, (path, leaf) in enumerate(jax.tree.leaves_with_path(args)):
        name, axis, array = f"args{jax.tree_util.keystr(path)}", axes[index], _as_array(leaf)
        if dtype is not None and isinstance(array, np.ndarray):
            array = _for_compiling(array, name, dtype)
        if axis is not None:
            rank = getattr(array, "ndim", 0)
            if not isinstance(axis, numbers.Integral) or not -rank <= int(axis) < rank:
                raise ValueError(f"in_axes maps axis {axis!r} of {name}, which has no such axis")
            rows[index] = (np if isinstance(array, np.ndarray) else jnp).moveaxis(array, axis, 0)
        elif array is not None:
            data[index] = array
    sizes = sorted({len(array) for array in rows.values()})
    if len(sizes) > 1 or sizes == [0]:
        raise ValueError(f"the args that in_axes maps need one size above 0; they have {sizes}")
    return Arguments(args, structure, leaves, data, rows)


def _as_array(leaf: Any) -> Any:
    if is_traced(leaf) or isinstance(leaf, jax.Array):
        return leaf
    if isinstance(leaf, numbers.Number) or hasattr(leaf, "__array__"):
        return np.asanyarray(leaf)
    return None


def _for_compiling(array: np.ndarray, name: str, dtype: np.dtype) -> np.ndarray:
    if array.dtype.kind in "OUSmM" or np.ma.isMaskedArray(array):
        raise TypeError(
            f"{name} is masked or holds {array.dtype} values, which JAX cannot compute with; "
            "convert it to plain numbers, or pass jit=False"
        )
    if dtype == np.float32 and array.dtype.kind in "iuf" and array.dtype != np.float32:
        with np.errstate(all="ignore"):
            harm = _harm_of_32_bits(array)
        if harm:
            raise ValueError(
                f"{name} {harm}; rescale it or subtract an origin, or {FLOAT64_REMEDY}"
            )
    return np.asarray(array, jax.dtypes.canonicalize_dtype(array.dtype))


def _harm_of_32_bits(array: np.ndarray) -> str | None:
    finite = array[np.isfinite(array)]
    if finite.size == 0:
        return None
    low, high = float(finite.min()), float(finite.max())
    size = max(-low, high)
    narrow = jax.dtypes.canonicalize_dtype(array.dtype)
    if size > float((np.finfo if narrow.kind == "f" else np.iinfo)(narrow).max):
        return f"overflows {narrow}"
    if 0 < size < float(np.finfo(np.float32).tiny):
        return "underflows float32"
    series = [finite] if size > 16 * (high - low) else []
    if array.ndim == 2 and size > 2**24:
        # One column or row of a table may hold timestamps while the rest is harmless.
        for table in (array, array.T):
            series += [table[i] for i in np.flatnonzero(abs(table[:, 0]) > 2**24)[:16]]
    if any(_collapses(values[np.isfinite(values)].astype(np.float64)) for values in series):
        return "has values that float32 cannot tell apart, as Unix timestamps do"
    return None


def _collapses(values: np.ndarray) -> bool:
    """Whether an offset swamps the differences, and these are more than float64's rounding."""
    if values.size < 2 or not 16 * np.ptp(values) < abs(values).max() < 1e13 * np.ptp(values):
        return False
    sample = np.unique(values[:4096])
    merged = len(np.unique(sample.astype(np.float32))) < len(sample) / 2
    if abs(values).max() > 2**24 and merged:
        return True
    return bool(abs(values.astype(np.float32) - values).max() > 1e-3 * np.ptp(values))
