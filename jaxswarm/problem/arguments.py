"""The user's `args`: which parts are data, which are mapped over rows, and do they fit."""

from __future__ import annotations

import dataclasses
import enum
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxswarm.problem.layout import is_key, is_number_list, is_traced
from jaxswarm.problem.precision import FLOAT64_REMEDY
from jaxswarm.problem.tables import Row, is_table, stand_in

_FEW = 8


@dataclasses.dataclass(frozen=True)
class Arguments:
    """`args` split into leaves. Leaves that are not numbers stay out of compiled programs."""

    original: tuple[Any, ...]
    structure: Any
    leaves: list[Any]
    data: dict[int, Any]  # Arrays that every search shares, by leaf index.
    rows: dict[int, Any]  # Mapped arrays, with the mapped axis first.
    axes: dict[int, int]  # Where that axis was.

    def rebuild(self, arrays: dict[int, Any], by_name: bool = False) -> tuple[Any, ...]:
        """`args` for tracing, with these leaves. With `by_name`, a frame's row is a `Row`."""
        leaves = list(map(stand_in, self.leaves))
        for index, array in arrays.items():
            leaf = self.leaves[index]
            if is_key(leaf):
                array = jax.random.wrap_key_data(array, impl=jax.random.key_impl(leaf))
            elif by_name and is_table(leaf) and leaf.ndim == 2:
                array = Row(zip(leaf.axes[1 - self.axes[index] % 2], array, strict=True))
            leaves[index] = array
        return self.structure.unflatten(leaves)

    def of_row(self, row: int) -> tuple[Any, ...]:
        """The `args` of one search, as a direct call would get them."""
        if not self.rows:
            return self.original
        leaves = list(self.leaves)
        for index, axis in self.axes.items():
            leaf = leaves[index]
            if is_table(leaf) or is_key(leaf):
                place = (*[slice(None)] * (axis % leaf.ndim), row)
                leaves[index] = (leaf if is_key(leaf) else leaf.iloc)[place]
            else:
                leaves[index] = self.rows[index][row]
        return self.structure.unflatten(leaves)


def read_arguments(args: Any, in_axes: Any, dtype: np.dtype | None) -> Arguments:
    """Splits `args` by `in_axes`. With a `dtype`, the arrays are checked for compiled use."""
    args = args if isinstance(args, tuple) else (args,)
    prefix = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    outline: Any
    axes, outline = jax.tree.flatten_with_path(prefix, is_leaf=lambda axis: axis is None)
    try:
        parts = outline.flatten_up_to(args)
    except ValueError:
        raise ValueError(
            f"in_axes must be None, an axis, or one entry for each of the {len(args)} args, as "
            f"in jax.vmap; got {in_axes!r}"
        ) from None
    data, rows, leaves, skeletons = {}, {}, list[Any](), list[Any]()
    mapped = {}
    for (path, axis), part in zip(axes, parts, strict=True):
        # A Python function gets its unmapped arguments unopened, whatever they are.
        unopened = dtype is None and axis is None
        named, structure = jax.tree.flatten_with_path(
            part, (lambda _: True) if unopened else _is_data_list
        )
        skeletons.append(structure)
        for rest, leaf in named:
            name = f"args{jax.tree_util.keystr(path + rest)}"
            # A shared table stays whole, and its columns are read as the function is traced.
            whole_table = axis is None and is_table(leaf)
            array = None if unopened or whole_table else _as_array(leaf, name, dtype)
            if whole_table and dtype == np.float32:
                _check_columns(leaf, name)
            if axis is not None:
                mapped[len(leaves)] = axis
                rows[len(leaves)] = _axis_first(array, axis, name, is_key(leaf))
            elif array is not None:
                data[len(leaves)] = array
            leaves.append(leaf)
    sizes = sorted({len(array) for array in rows.values()})
    if len(sizes) > 1 or sizes == [0]:
        raise ValueError(f"the args that in_axes maps need one size above 0; they have {sizes}")
    whole = outline.unflatten(s.unflatten([0] * s.num_leaves) for s in skeletons)
    return Arguments(args, jax.tree.structure(whole), leaves, data, rows, mapped)


def _is_data_list(node: Any) -> bool:
    """A regular list of numbers is one array, not thousands of arguments."""
    if not isinstance(node, list) or not is_number_list(node):
        return False
    try:
        np.shape(jax.tree.map(lambda _: 0, node))
    except ValueError:
        return False
    return True


def _as_array(leaf: Any, name: str, dtype: np.dtype | None) -> Any:
    if is_key(leaf):
        return jax.random.key_data(leaf)  # Plain words can be sliced and sent by NumPy.
    if is_traced(leaf):
        return jnp.asarray(leaf)
    if isinstance(leaf, jax.Array):
        narrowed = dtype is not None and leaf.dtype != jax.dtypes.canonicalize_dtype(leaf.dtype)
        if not narrowed and len(leaf.devices()) == 1:
            return leaf
    # These are switches, which `fun` compares and branches on.
    if isinstance(leaf, bool | enum.Enum | str | type):
        return None
    if isinstance(leaf, int) and dtype is not None and not -(2**63) <= leaf < 2**63:
        raise ValueError(f"{name} passes 2^63, the largest integer of JAX; pass it as a float")
    if is_table(leaf):
        leaf = np.asarray(stand_in(leaf))
    if isinstance(leaf, numbers.Number | list) or hasattr(leaf, "__array__"):
        array = np.asanyarray(leaf)
        return array if dtype is None else _for_compiling(array, name, dtype)
    return None


def _check_columns(table: Any, name: str) -> None:
    for label, column in table.items() if table.ndim == 2 else [(None, table)]:
        if (array := np.asarray(stand_in(column))).dtype.kind in "iuf":
            _for_compiling(array, name if label is None else f"{name}[{label!r}]", np.dtype("f4"))


def _axis_first(array: Any, axis: Any, name: str, holds_keys: bool) -> Any:
    rank = getattr(array, "ndim", 0) - holds_keys
    if not isinstance(axis, int | np.integer) or not -rank <= axis < rank:
        raise ValueError(f"in_axes maps axis {axis!r} of {name}, which has no such axis")
    xp = jnp if is_traced(array) else np
    return xp.moveaxis(array if xp is jnp else np.asanyarray(array), int(axis) % rank, 0)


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
    # Tiny entries of a long array are mostly tails that do not matter; of a short one, constants.
    sizes = abs(finite) if array.size <= _FEW else np.array(size)
    if ((sizes > 0) & (sizes < np.finfo(np.float32).tiny)).any():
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
