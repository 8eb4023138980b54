"""Generated problems that are shaped like the error of a learner, as its settings vary.

Few settings matter, and their good values depend on the labels. Away from those the error levels
off, and everywhere it is rough.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxswarm.objectives.family.landscapes import times, wave
from jaxswarm.problem.variables import Choice, Int

_LABELS, _STEPS = (3, 2), 10


class Tuning(NamedTuple):
    centres: Any  # A row for each pair of labels.
    floors: Any  # The least is 0.
    frame: Any
    below: Any  # How steep each direction is on either side of the centre.
    above: Any
    roughness: Any


def settings(dimension: int) -> list[Any]:
    """Two labels, an integer, and reals."""
    labels = [Choice(range(count)) for count in _LABELS]
    return [*labels, Int(-_STEPS, _STEPS), *[(-1.0, 1.0)] * (dimension - 3)]


def validation_error(x: list[Any], shape: Tuning) -> Array:
    first, second, count, *reals = x
    pair = first * _LABELS[1] + second
    z = times(shape.frame, jnp.stack([count / _STEPS, *reals]) - shape.centres[pair])
    excess = shape.floors[pair] + (jnp.where(z < 0, shape.below, shape.above) * z * z).sum()
    jitter = wave(1e3 * (z.sum() + excess))
    return jnp.tanh(excess) + shape.roughness * jitter


def draw_tuning(rng: np.random.Generator, dimension: int) -> Tuning:
    size, (rows, columns) = dimension - len(_LABELS), _LABELS
    shifts = rng.uniform(0, 0.6) * rng.normal(size=(rows, 1, size)) * (rng.random(size) < 0.6)
    centres = rng.uniform(-0.9, 0.9, size) + shifts + 0.1 * rng.normal(size=(1, columns, size))
    floors = sum(10 ** rng.uniform(-2, 0.3, shape) for shape in ((rows, 1), (1, columns)))
    mixing = rng.normal(0, 0.7, (size, size)) * (rng.random((size, size)) < 0.15)
    below, above = 10 ** rng.uniform(-1.5, 1.3, size) * 10 ** rng.uniform(-1.5, 0.5, (2, size))
    return Tuning(
        centres.clip(-1, 1).reshape(-1, size),
        np.ravel(floors) - np.min(floors),
        np.eye(size) + mixing,
        below,
        above,
        10 ** rng.uniform(-2.3, -1.3),
    )
