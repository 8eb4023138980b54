"""Generated problems with constraints, integers or labels."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxswarm.objectives.family.landscapes import (
    Landscape,
    draw_glass,
    draw_landscape,
    landscape,
    smoothed,
    times,
    wave,
)

N_LABELS = 5


def fence(x: Array, shape: Landscape) -> Array:
    """Constraints that pass through the optimum, so that it stays the optimum."""
    offset = x - shape.centre
    normals = shape.decoy_centres[: min(len(x), 4)]
    return times(normals, offset) + 0.3 * (offset * offset).sum() * (jnp.arange(len(normals)) == 0)


def fenced_landscape(x: Array, shape: Landscape) -> Array:
    """A landscape that slopes toward `fence`, so that the constraints are active."""
    return landscape(x, shape) - shape.scale * fence(x, shape).sum()


def stepped_landscape(x: Array, shape: Landscape) -> Array:
    """`fenced_landscape` with every other variable counted in steps, to be made integers."""
    return fenced_landscape(x / units(len(x)), shape)


def stepped_fence(x: Array, shape: Landscape) -> Array:
    return fence(x / units(len(x)), shape)


def units(dimension: int) -> np.ndarray:
    """How many steps of each variable of a stepped landscape make one half width."""
    return np.resize(np.array([30, 1, 6, 1], np.float32), dimension)


def _softened(shape: Landscape, power: float) -> Landscape:
    """A smooth, straight bowl, with each stiffness divided by this power of itself."""
    softening = np.linalg.norm(shape.frame, axis=1, keepdims=True) ** -power
    return smoothed(shape)._replace(frame=softening * shape.frame, bend=0 * shape.bend)


def draw_stepped(rng: np.random.Generator, dimension: int) -> Landscape:
    """A member for `stepped_landscape`, whose optimum lies on whole steps. Most are smooth."""
    shape, steps = draw_landscape(rng, dimension), units(dimension)
    centre = np.where(steps > 1, np.round(shape.centre * steps) / steps, shape.centre)
    if rng.random() < 0.75:
        shape = _softened(shape, 0.6)
    return shape._replace(centre=centre)


class Design(NamedTuple):
    """The objective is a landscape less the constraints times their multipliers.

    That is at least 0 wherever it is feasible, and 0 at the landscape's centre.
    """

    shape: Landscape
    normals: Any  # (inequalities, dimension)
    curvatures: Any  # Of either sign, so that the feasible set may be in pieces.
    waviness: Any
    slack: Any  # At the optimum.
    multipliers: Any
    sizes: Any  # The inequalities' units.
    prices: Any  # The equalities' multipliers.


def surfaces(x: Any, count: int) -> Any:
    """Equalities, each of which sets a variable from later ones."""
    return x[:count] - 0.6 * x[1 : count + 1] * x[2 : count + 2] - 0.3 * x[-1] ** 2


def limits(x: Array, design: Design) -> Array:
    offset = x - design.shape.centre
    along = times(design.normals, offset)
    bent = along + times(design.curvatures, offset * offset) + design.waviness * wave(along)
    return design.sizes * (bent - design.slack)


def priced(x: Array, design: Design) -> Array:
    charges = (design.multipliers / design.sizes * limits(x, design)).sum()
    charges += (design.prices * surfaces(x, len(design.prices))).sum()
    return landscape(x, design.shape) - charges


def draw_design(
    rng: np.random.Generator, dimension: int, inequalities: int, equalities: int
) -> Design:
    shape, count = draw_landscape(rng, dimension), inequalities
    for index in reversed(range(equalities)):
        shape.centre[index] -= surfaces(shape.centre, equalities)[index]
    if rng.random() < 0.65:
        shape = _softened(shape, rng.uniform(0.3, 1))
        shape = shape._replace(scale=10 ** rng.uniform(-1.5, 1.5), power=1.0)
    involved = rng.random((count, dimension)).argsort(1) < rng.integers(2, dimension + 1)
    normals = involved * rng.normal(size=involved.shape)
    curved = rng.random((count, 1)) < rng.choice([0, 0.5, 1, 1])
    signs = (
        rng.choice([-1, 1], (count, 1)) if rng.random() < 0.5 else rng.normal(size=normals.shape)
    )
    active = np.arange(count) < rng.integers(1, dimension - equalities + 1)
    return Design(
        shape=shape,
        normals=normals / np.linalg.norm(normals, axis=1, keepdims=True),
        curvatures=curved * signs * abs(normals) * rng.uniform(0.1, 1.5) / involved.sum(1)[:, None],
        waviness=rng.uniform(0, 0.6, count) * (rng.random() < 0.25),
        slack=np.where(active, 0, rng.uniform(0.05, 1.5, count)),
        multipliers=active * rng.uniform(0.3, 10, count),
        sizes=10 ** rng.uniform(-2, 3, count),
        prices=rng.normal(0, 3, equalities),
    )


def draw_glassy_design(
    rng: np.random.Generator, dimension: int, inequalities: int, equalities: int
) -> Design:
    """A design whose objective has many minima, and whose optimum is out of reach."""
    design = draw_design(rng, dimension, inequalities, equalities)
    return design._replace(shape=draw_glass(rng, dimension), multipliers=0.1 * design.multipliers)


class Knapsack(NamedTuple):
    values: Any
    synergies: Any
    weights: Any  # (capacities, items)
    capacities: Any


def forgone(x: Array, knapsack: Knapsack) -> Array:
    """Less the worth of a choice of items, some of which gain or lose by being together."""
    return -(x * (knapsack.values + times(knapsack.synergies, x))).sum()


def overweight(x: Array, knapsack: Knapsack) -> Array:
    return times(knapsack.weights, x) - knapsack.capacities


def draw_knapsack(rng: np.random.Generator, dimension: int) -> Knapsack:
    weights = rng.uniform(1, 100, (3, dimension))
    values = weights.mean(0) + rng.uniform(0.1, 1) * rng.uniform(0, 100, dimension)
    linked = rng.random((dimension, dimension)) < rng.choice([0, 0, 0.1, 0.3])
    synergies = np.triu(linked * rng.normal(0, 15, linked.shape), 1)
    return Knapsack(values, synergies, weights, weights.sum(1) * rng.uniform(0.2, 0.6, 3))


def labelled(x: list[Any], member: tuple[Landscape, Any]) -> Array:
    """A landscape whose first variable is a label, and whose second is counted in steps."""
    shape, levels = member
    label, count, *reals = x
    return landscape(jnp.stack([levels[label], count / units(1)[0], *reals]), shape)


def draw_labelled(rng: np.random.Generator, dimension: int) -> tuple[Landscape, Any]:
    shape, steps = draw_landscape(rng, dimension), units(1)[0]
    if rng.random() < 0.5:
        shape = _softened(shape, 0.7)
    levels, centre = rng.uniform(-1, 1, N_LABELS), shape.centre.copy()
    centre[:2] = rng.choice(levels), np.round(centre[1] * steps) / steps
    return shape._replace(centre=centre), levels
