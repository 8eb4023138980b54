"""Generated models, and readings to fit them to."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxswarm.objectives.family.landscapes import (
    times,
    wave,
)

N_OBSERVATIONS, N_READINGS = 24, 48
_SHAPES = 4  # A decay, a peak, a step and a wave.


class Regression(NamedTuple):
    truth: Any
    inputs: Any  # (observations, units, dimension)
    spread: Any  # How many decades each parameter's effect spans; 0 is linear.
    mixture: Any  # The weights of a saturating, a peaked and a periodic response.


def regression(x: Array, data: Regression) -> Array:
    """The squared error of a small nonlinear model against its own output at `truth`."""

    def predict(parameters: Array) -> Array:
        effect = parameters * jnp.exp(data.spread * (parameters * parameters - 1))
        drive = times(data.inputs, effect)
        soft = lax.rsqrt(1 + drive * drive)
        responses = drive * soft, soft * soft, wave(drive / 3 + 0.25)
        mixed: Any = sum(w * r for w, r in zip(data.mixture, responses, strict=True))
        return mixed.sum(-1)

    return ((predict(x) - predict(data.truth)) ** 2).sum()


def draw_regression(rng: np.random.Generator, dimension: int) -> Regression:
    count = max(N_OBSERVATIONS, 2 * dimension)
    # Smooth, similar regressors are what make real fits ill-conditioned.
    time = np.linspace(-1, 1, count)[:, None, None]
    smooth = np.cos(
        time * rng.uniform(0, dimension, (2, dimension)) + rng.uniform(0, 6, (2, dimension))
    )
    inputs = smooth + 10 ** rng.uniform(-2, 0) * rng.normal(size=smooth.shape)
    return Regression(
        truth=rng.uniform(-0.9, 0.9, dimension),
        inputs=inputs * 10 ** rng.uniform(0, 1.1) / dimension**0.5,
        spread=rng.uniform(0, 3, dimension) * (rng.random() < 0.4),
        mixture=rng.dirichlet([0.5, 0.5, 0.5]),
    )


class Curve(NamedTuple):
    """A level plus terms of three parameters each: a height, a place and a rate."""

    sizes: Any  # The upper limit of each parameter; the search is from 0 to 1 of it.
    shapes: Any  # (terms, shapes), with one 1 in each row.
    readings: Any


def _predicted(x: Any, curve: Curve, xp: Any) -> Any:
    parameters = x * curve.sizes
    height, place, rate = parameters[1:].reshape(-1, 3).T[..., None]
    time = xp.linspace(0, 1, N_READINGS, dtype=x.dtype)
    offset, phase = rate * (time - place), rate * time + place
    bell, turns = 1 / (1 + offset * offset), phase - xp.round(phase)
    shapes = (
        (1 + place * time) / (1 + rate * time / 4) ** 4,
        bell * bell,
        offset * xp.sqrt(bell),
        8 * turns * (1 - 2 * abs(turns)),
    )
    terms = sum(curve.shapes[:, [i]] * shape for i, shape in enumerate(shapes))
    return parameters[0] + (height * terms).sum(0)


def misses(x: Array, curve: Curve) -> Array:
    """Residuals whose least sum of squares is at most 1."""
    return _predicted(x, curve, jnp) - curve.readings


def draw_curve(rng: np.random.Generator, dimension: int) -> Curve:
    """The noise is made orthogonal to the model's slopes, so that the truth is a minimum."""
    terms = dimension // 3
    which = rng.choice(_SHAPES, terms if rng.random() < 0.5 else 1, p=[0.3, 0.3, 0.2, 0.2])
    which = np.resize(which, terms)
    rates = np.where(
        which == _SHAPES - 1, rng.uniform(1, 4, terms), 30 ** rng.uniform(0.3, 1, terms)
    )
    columns = rng.uniform(0.2, 1, terms), rng.uniform(0.1, 0.9, terms), rates
    truth = np.r_[rng.uniform(0.1, 1), np.column_stack(columns).ravel()]
    room = rng.uniform(1.3, 10, dimension)
    if rng.random() < 0.3:
        room *= 10 ** (rng.uniform(0, 4, dimension) * (rng.random(dimension) < 0.4))
    heights = np.r_[True, np.arange(dimension - 1) % 3 == 0]
    signal = np.where(heights, 10 ** rng.uniform(0.3, 2.5), 1)
    curve, x = Curve(truth * room * signal, np.eye(_SHAPES)[which], None), 1 / room
    clean = _predicted(x, curve, np)
    slopes = np.array([_predicted(x + 1e-7 * x * e, curve, np) - clean for e in np.eye(dimension)])
    basis, noise = np.linalg.qr(slopes.T)[0], rng.normal(size=N_READINGS)
    noise -= basis @ (basis.T @ noise)
    return curve._replace(readings=clean + noise / np.linalg.norm(noise))
