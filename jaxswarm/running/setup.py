"""Turns a call's options into the inputs of the loop."""

from __future__ import annotations

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxswarm.core.box import Box
from jaxswarm.core.policy import Policy
from jaxswarm.files.policies import resolve_policy
from jaxswarm.problem.bounds import make_box, round_up
from jaxswarm.problem.layout import Layout, as_numbers, is_traced
from jaxswarm.running.options import MOST_EVALS, Options, read_count, read_seed
from jaxswarm.running.state import Setup

MOST_HISTORY = 1_000_000
_DEFAULT_HISTORY = 10_000


def make_setup(limits: tuple[Layout, Any, Any], options: Options, dtype: np.dtype) -> Setup:
    """Everything but the user's functions. Concrete inputs become NumPy arrays."""
    layout, lower, upper = limits
    box = make_box(layout, lower, upper, options.integrality, options.periodic, dtype)
    default_evals = min(1000 * max(layout.dimension, 2), MOST_EVALS)
    max_evals = read_count(options.max_evals, "max_evals", default_evals)
    known_evals = None if is_traced(max_evals) else int(max_evals)
    policy = prepare_policy(options.policy, layout.dimension, known_evals or default_evals, dtype)
    x0 = None if options.x0 is None else _read_starts(options.x0, limits, box)
    if x0 is not None and known_evals is not None and x0.shape[1] > known_evals:
        raise ValueError(f"x0 holds {x0.shape[1]} points, more than max_evals={known_evals}")
    history_size, stride = _history_grid(options.history, max_evals, policy.n_points)
    seed, valid = read_seed(options.seed)
    return Setup(
        policy=policy,
        box=box,
        seed=seed,
        x0=x0,
        max_evals=max_evals,
        target=_read_target(options.target, dtype),
        patience=read_count(options.patience, "patience", np.iinfo(np.int32).max),
        valid=valid,
        history_stride=stride,
        layout=layout,
        history_size=history_size,
        shows=frozenset({"integers"} if box.integral is not None else ()),
    )


def prepare_policy(policy: Any, dimension: int, max_evals: int, dtype: np.dtype) -> Policy:
    """The policy with its sizes set and its Python numbers as arrays of the search's type."""

    def as_array(leaf: Any) -> Any:
        array = leaf if is_traced(leaf) else np.asarray(leaf)
        if not is_traced(leaf) and (array.dtype.kind not in "biuf" or np.isnan(array).any()):
            raise ValueError(f"policy: its settings and weights must be numbers, not {leaf!r}")
        # A Python int is a coefficient, as in `inertia=1`. Weights stay float32.
        return array.astype(dtype) if type(leaf) is int or array.dtype == np.float64 else array

    return jax.tree.map(as_array, resolve_policy(policy).prepare(dimension, max_evals))


def sized_like(policy: Any, prepared: Policy) -> Policy:
    """The policy with the sizes that it leaves open taken from a prepared one of its class."""
    given = resolve_policy(policy)
    if type(given) is not type(prepared):
        return given
    sizes = {
        field.name: getattr(prepared, field.name)
        for field in dataclasses.fields(given)
        if not field.metadata.get("pytree_node", True) and getattr(given, field.name) is None
    }
    return given.replace(**sizes)


def _read_target(target: Any, dtype: np.dtype) -> Any:
    value = as_numbers(-np.inf if target is None else target, "target")
    if value.ndim or (not is_traced(value) and np.isnan(value)):
        raise ValueError(f"target must be one number, not {target!r}")
    return value.astype(dtype) if is_traced(value) else -round_up(-value, dtype)


def _read_starts(x0: Any, limits: tuple[Layout, Any, Any], box: Box) -> Any:
    layout, lower, upper = limits
    points = layout.flatten_points(x0, "x0")
    if is_traced((points, lower)):
        starts = points.T.astype(box.dtype)
        # A start on a wall as the user wrote it may lie one rounding outside the box.
        inside = jnp.clip(starts, box.least, box.most)
        near = abs(starts - inside) <= 2 * float(np.finfo(box.dtype).eps) * abs(inside)
        return jnp.where(near, inside, starts)
    # A float32 result may rest on a fixed variable's limit as float32 rounds it.
    inside = ((lower <= points) & (points <= upper)) | (points == box.least.T)
    whole = True if box.integral is None else ~box.integral.T | (points == np.round(points))
    for row, index in np.argwhere(~(inside & whole))[:1]:
        raise ValueError(
            f"x0 has {layout.describe(index)} = {points[row, index]}, which must be "
            f"{'inside' if not inside[row, index] else 'a whole number in'} its bounds "
            f"({lower[index]}, {upper[index]})"
        )
    return np.clip(points.T.astype(box.dtype), box.least, box.most)


def _history_grid(history: Any, max_evals: Any, per_step: int) -> tuple[int, Any]:
    is_switch = history is None or isinstance(history, bool | np.bool_)
    if is_switch and not history:
        return 0, np.int32(1)
    if is_traced(history):
        raise TypeError("history fixes the shape of the result, so it cannot be traced")
    if not is_switch:
        size = int(read_count(history, "history", 0, MOST_HISTORY))
        return size, (max_evals - 1) // size + 1
    if is_traced(max_evals):
        raise ValueError("history=True needs a concrete max_evals; give a number of entries")
    stride = per_step * -(-int(max_evals) // (per_step * _DEFAULT_HISTORY))
    return -(-int(max_evals) // stride), np.int32(stride)
