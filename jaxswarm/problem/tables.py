"""pandas objects among the `args` of a compiled objective.

JAX cannot compute with them, and a bare array would give labels, alignment and `std` another
meaning. So each stands in as an array that leaves to pandas all that involves no traced value.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxswarm.problem.layout import is_traced

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_PROTOCOLS = ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert", "iter", "contains")
# What JAX and NumPy read of an array.
_ARRAY_FIELDS = {"dtype", "shape", "ndim", "size", "view", "tobytes", "flags", "strides", "pandas"}
_INDEXERS = {"loc", "iloc", "at", "iat"}


def is_table(value: Any) -> bool:
    """Whether it is a pandas Series or DataFrame."""
    return any(
        kind.__name__ == "NDFrame" and kind.__module__.startswith("pandas")
        for kind in type(value).__mro__
    )


def stand_in(value: Any) -> Any:
    """A Series or DataFrame as a `Table`, and anything else as it is."""
    if not is_table(value):
        return value
    try:
        numbers = np.asarray(value)
        numbers = value.to_numpy(float, na_value=np.nan) if numbers.dtype == object else numbers
    except (TypeError, ValueError):  # Its numeric columns can still be used.
        numbers = np.asarray(value, object)
    table = numbers.view(Table)
    table.pandas = value
    return table


def _unwrapped(tree: Any) -> Any:
    return jax.tree.map(lambda a: a.pandas if isinstance(a, Table) else a, tree)


def _bare(tree: Any) -> Any:
    return jax.tree.map(lambda a: a.view(np.ndarray) if isinstance(a, Table) else a, tree)


def _delegated(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*inputs: Any, **options: Any) -> Any:
        if is_traced((inputs, options)):
            inputs, options = jax.tree.map(_for_jax, (inputs, options))
        else:
            inputs, options = _unwrapped((inputs, options))
        return stand_in(function(*inputs, **options))

    return call


def _for_jax(value: Any) -> Any:
    return jax.numpy.asarray(_bare(value)) if isinstance(value, Table) else value


class _Indexer:
    def __init__(self, indexer: Any) -> None:
        self.indexer = indexer

    def __getitem__(self, key: Any) -> Any:
        return stand_in(self.indexer[_unwrapped(key)])


class Table(np.ndarray):
    """An array to JAX, and the pandas object to everything else."""

    pandas: Any

    def __array_finalize__(self, source: Any) -> None:
        self.pandas = self.view(np.ndarray)  # NumPy's own views and copies have no labels.

    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") or name in _ARRAY_FIELDS:
            return super().__getattribute__(name)
        if not hasattr(self.pandas, name):
            return getattr(_bare(self), name)
        found = getattr(self.pandas, name)
        if name in _INDEXERS:
            return _Indexer(found)
        if not callable(found):
            return stand_in(found)
        method = _delegated(lambda own, *inputs, **named: getattr(own, name)(*inputs, **named))
        return lambda *inputs, **named: method(self, *inputs, **named)

    def __getitem__(self, key: Any) -> Any:
        labels = self.pandas.axes[-1] if is_table(self.pandas) else None
        whole = isinstance(key, int | np.integer)
        # These mean nothing to pandas, and so can only mean what they do to an array.
        if labels is None or key is None or (whole and labels.dtype.kind not in "iuf"):
            return _bare(self)[key]
        if (whole and key < 0 and key not in labels) or (type(key) is tuple and labels.nlevels < 2):
            return _bare(self)[key]
        return _delegated(operator.getitem)(self, key)

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:  # type: ignore[override]
        return _delegated(getattr(ufunc, method))(*inputs, **options)

    def __array_function__(self, function: Any, kinds: Any, inputs: Any, options: Any) -> Any:
        return _delegated(function)(*inputs, **options)


def _operation(name: str, reflected: bool = False) -> Callable[..., Any]:
    function = _delegated(iter if name == "iter" else getattr(operator, f"__{name}__"))
    return lambda *inputs: function(*(inputs[::-1] if reflected else inputs))


for _name in _ARITHMETIC + _PROTOCOLS:
    setattr(Table, f"__{_name}__", _operation(_name))
for _name in _ARITHMETIC:
    setattr(Table, f"__r{_name}__", _operation(_name, reflected=True))
    setattr(Table, f"__i{_name}__", _operation(_name))


class Row(dict[Any, Any]):
    """One traced row of a DataFrame, read by the names of its columns."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]
