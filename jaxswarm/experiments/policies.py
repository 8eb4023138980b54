"""Policies in a sweep: grids of settings, and one compiled call for those of one structure."""

import dataclasses
import itertools
import math
import time
from collections.abc import Hashable, Iterable
from typing import Any

import jax
import numpy as np

from jaxswarm.core.policy import Policy
from jaxswarm.experiments.cells import Runs
from jaxswarm.files.policies import resolve_policy
from jaxswarm.objectives import Problem
from jaxswarm.problem.bounds import read_bounds
from jaxswarm.problem.variables import read_points
from jaxswarm.running.batch import minimize_batch

MAX_GRID = 100_000


def grid(policy: Policy | str, **settings: Iterable[Any]) -> dict[str, Policy]:
    """The policy under every combination of the settings, labelled for `sweep`.

    Examples:
        >>> list(grid("pso", inertia=[0.4, 0.7], topology=["ring"]))
        ['inertia=0.4, topology=ring', 'inertia=0.7, topology=ring']
    """
    base = resolve_policy(policy)
    axes = {name: [_plain(value) for value in values] for name, values in settings.items()}
    size = math.prod(map(len, axes.values()))
    if not axes or not 0 < size <= MAX_GRID:
        raise ValueError(f"a grid needs a list of values for each setting, {MAX_GRID:,} at most")
    policies = {}
    for values in itertools.product(*axes.values()):
        changes = dict(zip(axes, values, strict=True))
        label = ", ".join(
            f"{name}={value:.6g}" if isinstance(value, float) else f"{name}={value}"
            for name, value in changes.items()
        )
        policies[label] = dataclasses.replace(base, **changes)
    if len(policies) < size:
        raise ValueError("a grid's values must differ within six significant digits")
    return policies


def settings_of(policy: Policy) -> dict[str, Any]:
    """The policy's fields that are single numbers or words."""
    fields = {f.name: _plain(getattr(policy, f.name)) for f in dataclasses.fields(policy)}
    return {name: value for name, value in fields.items() if isinstance(value, int | float | str)}


def structure_of(policy: Policy) -> Hashable:
    """Equal for policies that can be mapped in one compiled call."""
    leaves, tree = jax.tree.flatten(policy)
    return tree, tuple(map(np.shape, leaves))


def run_policies(policies: list[Policy], problem: Problem, **options: Any) -> list[Runs]:
    """Search the problem under each of the policies, which share a structure."""
    start = time.perf_counter()
    result = minimize_batch(
        problem.fun, problem.bounds, policy=policies, **problem.keywords, **options
    )
    result = jax.device_get(result)
    shape = result.fun.shape
    seconds = np.full(shape, (time.perf_counter() - start) / math.prod(shape))
    timeline = result.timeline
    everything = Runs(
        x=_flat(result.x, problem, shape),
        fun=result.fun.astype(float),
        violation=result.violation.astype(float),
        nfev=result.nfev,
        njev=result.njev,
        nit=result.nit,
        seconds=seconds,
        history=result.history.astype(float),
        history_nfev=timeline.nfev,
        history_nit=timeline.nit,
        history_choice=timeline.choice,
    )
    return [Runs(*fields) for fields in zip(*everything, strict=True)]


def _flat(x: Any, problem: Problem, shape: tuple[int, ...]) -> np.ndarray:
    """The points as a peer's are, with the place of each label."""
    limits = read_bounds(problem.bounds)
    x = jax.tree.map(lambda leaf: leaf.reshape(math.prod(shape), *leaf.shape[len(shape) :]), x)
    return read_points(x, limits.layout, limits.codec, "x").reshape(*shape, -1)


def _plain(value: Any) -> Any:
    is_number = isinstance(value, np.generic | np.ndarray | jax.Array) and value.ndim == 0
    return value.item() if is_number else value
