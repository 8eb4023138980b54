"""A generated family of landscapes, for training and for choosing designs.

A landscape is a few basins, of which one holds the optimum, 0. Each basin is a bowl with its own
centre, rotation, conditioning and power; it may bend into a valley, end in a ridge, or be
lopsided, terraced or rippled. All of that is data, so one compiled program serves a dimension.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

HALF_WIDTH = 1.0
N_DECOYS = 24
N_OBSERVATIONS = 24


class Landscape(NamedTuple):
    centre: Any
    frame: Any  # Rotation and conditioning, from x - centre to the bowl's coordinates.
    ripple_frame: Any
    skew: Any  # How much steeper each coordinate is on its positive side.
    bend: Any  # Of a curved valley.
    ridge: Any  # The weight of a cone about the first axis.
    kink: Any  # The weight of the coordinates' absolute values.
    quartic: Any  # Per coordinate: 1 makes the bottom flat.
    terrace: Any  # The size of a step; 0 for none.
    power: Any
    ripple: Any  # Amplitudes: of wells, of finer wells within them, and of rings.
    chirp: Any  # How fast the ripples' wavelength changes along each axis.
    bowl: Any  # The weight of the bowl under the ripples.
    decoy_centres: Any
    decoy_floors: Any
    decoy_scales: Any
    has_decoys: Any
    saturation: Any  # One over the height at which the landscape levels off.
    noise: Any  # Relative.
    scale: Any


def _wave(turns: Array) -> Array:
    """From 0 at whole numbers to 1 between them: nearly sin^2(pi t), at a tenth of the cost."""
    offset = turns - jnp.round(turns)
    hump = 1 - 4 * offset * offset
    return 1 - hump * hump


def _saw(turns: Array) -> Array:
    return abs(turns - jnp.round(turns))


def _times(matrix: Array, vector: Array) -> Array:
    return jnp.matmul(matrix, vector, precision="highest")


def landscape(x: Array, shape: Landscape) -> Array:
    """The value at `x`, which is at least 0."""
    offset = x - shape.centre
    z = _times(shape.frame, offset)
    z = z - shape.bend * jnp.concatenate([jnp.zeros_like(z[:1]), z[:-1] ** 2])
    z = jnp.where(z > 0, z * shape.skew, z)
    steps = jnp.round(z / jnp.where(shape.terrace > 0, shape.terrace, 1)) * shape.terrace
    z = jnp.where(shape.terrace > 0, steps + 1e-3 * z, z)
    squares = z * z
    squares = squares * jnp.where(shape.quartic, squares / (squares + 0.1), 1)
    cone = jnp.sqrt(squares[1:].sum() + 1e-36)
    bowl = squares.sum() + shape.ridge * cone + shape.kink * abs(z).sum()

    def ripples() -> Array:
        turns = _times(shape.ripple_frame, offset)
        turns *= 1 + shape.chirp * turns / (3 + abs(turns))
        wells = _wave(turns).mean()
        fine = (_wave(3 * turns) / 2 + _wave(9 * turns) / 4 + _saw(27 * turns) / 4).mean()
        radius = jnp.sqrt(turns[1:] ** 2 + turns[:-1] ** 2 + 1e-36)
        rings = (jnp.sqrt(radius) * _wave(6 * jnp.sqrt(jnp.sqrt(radius)))).mean()
        return shape.ripple[0] * wells + shape.ripple[1] * fine + shape.ripple[2] * rings

    def with_decoys(value: Array) -> Array:
        distance = ((x - shape.decoy_centres) ** 2 * shape.decoy_scales).sum(-1)
        return jnp.minimum(value, (shape.decoy_floors + distance).min())

    zero = jnp.zeros((), x.dtype)
    value = lax.cond(shape.has_decoys, with_decoys, lambda value: value, shape.bowl * bowl)
    value += lax.cond(shape.ripple.sum() > 0, ripples, lambda: zero)
    value /= 1 + shape.saturation * value
    # The bits of the value stand in for a random draw, as the objective gets no key.
    jitter = _wave(lax.stop_gradient(x.sum() * 1e4 + value * 1e5))
    return shape.scale * (value * (1 + shape.noise * jitter) + 1e-36) ** shape.power


def fence(x: Array, shape: Landscape) -> Array:
    """Constraints that pass through the optimum, so that it stays the optimum."""
    offset = x - shape.centre
    normals = shape.decoy_centres[: min(len(x), 4)]
    return _times(normals, offset) + 0.3 * (offset * offset).sum() * (jnp.arange(len(normals)) == 0)


def fenced_landscape(x: Array, shape: Landscape) -> Array:
    """A landscape that slopes toward `fence`, so that the constraints are active."""
    return landscape(x, shape) - shape.scale * fence(x, shape).sum()


def _rotation(rng: np.random.Generator, dimension: int, kind: str) -> np.ndarray:
    if kind == "none":
        return np.eye(dimension)
    size = dimension if kind == "full" else max(dimension // 3, 2)
    blocks = np.arange(dimension) // size
    return np.linalg.qr(rng.normal(size=(dimension, dimension)) * (blocks[:, None] == blocks))[0]


def draw_landscape(rng: np.random.Generator, dimension: int) -> Landscape:
    """A random member. Features are drawn independently, so most members mix several."""

    def chance(probability: float) -> bool:
        return bool(rng.random() < probability)

    def log_uniform(low: float, high: float, size: Any = None) -> Any:
        return np.exp(rng.uniform(np.log(low), np.log(high), size))

    rippled = chance(0.42)
    has_decoys = chance(0.15 if rippled else 0.22)
    centre = rng.uniform(-0.85, 0.85, dimension) * (0.3 if chance(0.15) else 1)
    if chance(0.1):
        centre = np.where(rng.random(dimension) < rng.random(), np.sign(centre), centre)
    kind = str(rng.choice(["none", "blocks", "full"], p=[0.27, 0.08, 0.65]))
    rotation = _rotation(rng, dimension, kind)
    # Exponents near 0 or far above 1 leave one soft or one stiff direction.
    spectrum = np.linspace(0, 1, dimension) ** rng.choice([0.05, 1, 1, 1, 20])
    stiffness = log_uniform(1, 10 if rippled or has_decoys else 3000) ** spectrum
    bend = np.zeros(dimension)
    if chance(0.25):
        bend = log_uniform(0.5, 5) * (np.arange(dimension) < rng.choice([2, dimension]))
        bend[1:] *= stiffness[1:] / stiffness[:-1] ** 2
    ripple = np.zeros(3)
    if rippled:
        ripple = log_uniform(0.03, 1.5) * dimension * np.eye(3)[rng.choice(3, p=[0.55, 0.2, 0.25])]
        ripple[0] += ripple[1] * rng.random()
    wavelengths = log_uniform(1.5, 12) * (stiffness / np.sqrt(stiffness[-1])) ** rng.random()
    n_decoys = rng.choice([1, 2, 6, N_DECOYS, N_DECOYS])
    floors = rng.uniform(0.01, 0.3, N_DECOYS) * dimension**0.5
    bowl = log_uniform(0.003, 0.1) if rippled and chance(0.25) else 1 / stiffness.mean() ** rippled
    return Landscape(
        centre=centre,
        frame=stiffness[:, None] * rotation,
        ripple_frame=wavelengths[:, None] * rotation,
        skew=log_uniform(1, 30, dimension) if chance(0.2) else np.ones(dimension),
        bend=bend,
        ridge=log_uniform(0.3, 30) if chance(0.08) else 0.0,
        kink=log_uniform(0.1, 10) if chance(0.04) else 0.0,
        quartic=rng.random(dimension) < (0.6 if chance(0.12) else 0),
        terrace=log_uniform(0.01, 0.3) if chance(0.07) else 0.0,
        power=log_uniform(0.5, 2) if chance(0.35) else 1.0,
        ripple=ripple,
        chirp=rng.uniform(-0.7, 0.7, dimension) * chance(0.7),
        bowl=bowl,
        decoy_centres=rng.uniform(-0.9, 0.9, (N_DECOYS, dimension)),
        decoy_floors=np.where(np.arange(N_DECOYS) < n_decoys, floors, 1e30),
        decoy_scales=log_uniform(0.4, 2.5, (N_DECOYS, dimension)) * (stiffness**2).mean() * bowl,
        has_decoys=has_decoys,
        saturation=log_uniform(0.1, 2) / dimension if chance(0.4 if has_decoys else 0.05) else 0.0,
        noise=log_uniform(0.01, 0.5) if chance(0.04) else 0.0,
        scale=log_uniform(1, 100),
    )


def shell(x: Array) -> Array:
    """Zero on a curved surface that crosses the box."""
    return (x * x + x).sum() - 0.2 * len(x)


def stepped_landscape(x: Array, shape: Landscape) -> Array:
    """`fenced_landscape` with every other variable counted in steps, to be made integers."""
    return fenced_landscape(x / units(len(x)), shape)


def stepped_fence(x: Array, shape: Landscape) -> Array:
    return fence(x / units(len(x)), shape)


def units(dimension: int) -> np.ndarray:
    """How many steps of each variable of a stepped landscape make one half width."""
    return np.resize(np.array([30, 1, 6, 1], np.float32), dimension)


def _smooth(shape: Landscape) -> Landscape:
    flat = dict.fromkeys(("ridge", "kink", "terrace", "noise", "saturation"), 0.0)
    return shape._replace(ripple=0 * shape.ripple, has_decoys=False, bowl=1.0, **flat)


def draw_valley(rng: np.random.Generator, dimension: int) -> Landscape:
    """A long, narrow, curved valley, as badly scaled models have. It rewards persistence."""
    stiffness = 10 ** (rng.uniform(1.5, 4.5) * np.linspace(0, 1, dimension))
    bend = np.zeros(dimension)
    bend[-1] = rng.uniform(0.5, 3) * stiffness[-1]
    order = np.r_[1 : dimension - 1, 0, dimension - 1]  # The stiffest axis bends about the softest.
    frame = stiffness[order, None] * _rotation(rng, dimension, "full")
    return _smooth(draw_landscape(rng, dimension))._replace(frame=frame, bend=bend, power=1.0)


def draw_glass(rng: np.random.Generator, dimension: int) -> Landscape:
    """Periodic couplings between few variables each: many minima, with no bowl to lead the way."""
    terms = 3 * dimension
    coupled = rng.random((terms, dimension)).argsort(1) < rng.integers(2, 4)
    return _smooth(draw_landscape(rng, dimension))._replace(
        frame=np.eye(dimension),
        ripple_frame=coupled * rng.normal(size=coupled.shape) * rng.uniform(1, 3),
        ripple=np.array([dimension, 0, 0.0]),
        chirp=np.zeros(terms),
        bowl=1e-3,
    )


def draw_stepped(rng: np.random.Generator, dimension: int) -> Landscape:
    """A member for `stepped_landscape`, whose optimum lies on whole steps. Most are smooth."""
    shape, steps = draw_landscape(rng, dimension), units(dimension)
    centre = np.where(steps > 1, np.round(shape.centre * steps) / steps, shape.centre)
    if rng.random() < 0.75:
        softening = np.linalg.norm(shape.frame, axis=1, keepdims=True) ** -0.6
        shape = _smooth(shape)._replace(frame=softening * shape.frame, bend=0 * shape.bend)
    return shape._replace(centre=centre)


class Regression(NamedTuple):
    truth: Any
    inputs: Any  # (observations, units, dimension)
    spread: Any  # How many decades each parameter's effect spans; 0 is linear.
    mixture: Any  # The weights of a saturating, a peaked and a periodic response.


def regression(x: Array, data: Regression) -> Array:
    """The squared error of a small nonlinear model against its own output at `truth`."""

    def predict(parameters: Array) -> Array:
        effect = parameters * jnp.exp(data.spread * (parameters * parameters - 1))
        drive = _times(data.inputs, effect)
        soft = lax.rsqrt(1 + drive * drive)
        responses = drive * soft, soft * soft, _wave(drive / 3 + 0.25)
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


def stack(members: list[Any]) -> Any:
    """Members as rows, for `in_axes=0`."""
    return jax.tree.map(lambda *leaves: np.stack(leaves), *members)
