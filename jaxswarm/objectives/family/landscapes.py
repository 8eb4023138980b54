"""Generated objectives without constraints.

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

N_DECOYS, N_WELLS = 24, 64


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
    tilt: Any = 1e-3  # The slope that is left on a terrace.


def wave(turns: Array) -> Array:
    """From 0 at whole numbers to 1 between them: nearly sin^2(pi t), at a tenth of the cost."""
    offset = turns - jnp.round(turns)
    hump = 1 - 4 * offset * offset
    return 1 - hump * hump


def _saw(turns: Array) -> Array:
    return abs(turns - jnp.round(turns))


def times(matrix: Array, vector: Array) -> Array:
    return jnp.matmul(matrix, vector, precision="highest")


def landscape(x: Array, shape: Landscape) -> Array:
    """The value at `x`, which is at least 0."""
    offset = x - shape.centre
    z = times(shape.frame, offset)
    z = z - shape.bend * jnp.concatenate([jnp.zeros_like(z[:1]), z[:-1] ** 2])
    z = jnp.where(z > 0, z * shape.skew, z)
    steps = jnp.round(z / jnp.where(shape.terrace > 0, shape.terrace, 1)) * shape.terrace
    z = jnp.where(shape.terrace > 0, steps + shape.tilt * z, z)
    squares = z * z
    squares = squares * jnp.where(shape.quartic, squares / (squares + 0.1), 1)
    cone = jnp.sqrt(squares[1:].sum() + 1e-36)
    bowl = squares.sum() + shape.ridge * cone + shape.kink * abs(z).sum()

    def ripples() -> Array:
        turns = times(shape.ripple_frame, offset)
        turns *= 1 + shape.chirp * turns / (3 + abs(turns))
        wells = wave(turns).mean()
        fine = (wave(3 * turns) / 2 + wave(9 * turns) / 4 + _saw(27 * turns) / 4).mean()
        radius = jnp.sqrt(turns[1:] ** 2 + turns[:-1] ** 2 + 1e-36)
        rings = (jnp.sqrt(radius) * wave(6 * jnp.sqrt(jnp.sqrt(radius)))).mean()
        return shape.ripple[0] * wells + shape.ripple[1] * fine + shape.ripple[2] * rings

    def with_decoys(value: Array) -> Array:
        distance = ((x - shape.decoy_centres) ** 2 * shape.decoy_scales).sum(-1)
        return jnp.minimum(value, (shape.decoy_floors + distance).min())

    zero = jnp.zeros((), x.dtype)
    value = lax.cond(shape.has_decoys, with_decoys, lambda value: value, shape.bowl * bowl)
    value += lax.cond(shape.ripple.sum() > 0, ripples, lambda: zero)
    value /= 1 + shape.saturation * value
    # The bits of the value stand in for a random draw, as the objective gets no key.
    jitter = wave(lax.stop_gradient(x.sum() * 1e4 + value * 1e5))
    return shape.scale * (value * (1 + shape.noise * jitter) + 1e-36) ** shape.power


def draw_rotation(rng: np.random.Generator, dimension: int, kind: str) -> np.ndarray:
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
    rotation = draw_rotation(rng, dimension, kind)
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


def smoothed(shape: Landscape) -> Landscape:
    flat = dict.fromkeys(("ridge", "kink", "terrace", "noise", "saturation"), 0.0)
    return shape._replace(ripple=0 * shape.ripple, has_decoys=False, bowl=1.0, **flat)


def draw_valley(rng: np.random.Generator, dimension: int) -> Landscape:
    """A long, narrow, curved valley, as badly scaled models have. It rewards persistence."""
    stiffness = 10 ** (rng.uniform(1.5, 4.5) * np.linspace(0, 1, dimension))
    bend = np.zeros(dimension)
    bend[-1] = rng.uniform(0.5, 3) * stiffness[-1]
    order = np.r_[1 : dimension - 1, 0, dimension - 1]  # The stiffest axis bends about the softest.
    frame = stiffness[order, None] * draw_rotation(rng, dimension, "full")
    return smoothed(draw_landscape(rng, dimension))._replace(frame=frame, bend=bend, power=1.0)


def draw_sharp(rng: np.random.Generator, dimension: int) -> Landscape:
    """One bowl on which slopes mislead: it has level terraces, a ridge, or kinks."""
    stiffness = 10 ** (rng.uniform(0, 2) * np.linspace(0, 1, dimension))
    frame = stiffness[:, None] * draw_rotation(rng, dimension, "full")
    shape = smoothed(draw_landscape(rng, dimension))._replace(frame=frame, bend=np.zeros(dimension))
    match rng.choice(["terrace", "ridge", "kink"], p=[0.5, 0.35, 0.15]):
        case "terrace":
            return shape._replace(terrace=10 ** rng.uniform(-2, -0.3), tilt=0.0)
        case "ridge":
            return shape._replace(ridge=10 ** rng.uniform(0, 2))
    return shape._replace(kink=10 ** rng.uniform(-1, 1))


def draw_glass(rng: np.random.Generator, dimension: int) -> Landscape:
    """Periodic couplings between few variables each: many minima, with no bowl to lead the way."""
    terms = 3 * dimension
    coupled = rng.random((terms, dimension)).argsort(1) < rng.integers(2, 4)
    return smoothed(draw_landscape(rng, dimension))._replace(
        frame=np.eye(dimension),
        ripple_frame=coupled * rng.normal(size=coupled.shape) * rng.uniform(1, 3),
        ripple=np.array([dimension, 0, 0.0]),
        chirp=np.zeros(terms),
        bowl=1e-3,
    )


def draw_rugged(rng: np.random.Generator, dimension: int) -> Landscape:
    """A member with ripples or decoys."""
    while True:
        shape = draw_landscape(rng, dimension)
        if shape.has_decoys or shape.ripple.any():
            return shape


class Wells(NamedTuple):
    rotation: Any
    centres: Any  # (wells, dimension), in rotated coordinates.
    scales: Any
    floors: Any  # The first is 0.
    saturation: Any
    power: Any


def wells(x: Array, shape: Wells) -> Array:
    """Many smooth basins, of which none says anything about the others."""
    distances = ((times(shape.rotation, x) - shape.centres) ** 2 * shape.scales).sum(1)
    value = (shape.floors + distances).min()
    return 30 * (value / (1 + shape.saturation * value) + 1e-36) ** shape.power


def draw_wells(rng: np.random.Generator, dimension: int) -> Wells:
    rotation = draw_rotation(rng, dimension, "full" if rng.random() < 0.8 else "none")
    decades = rng.uniform(0.3, 3) * rng.uniform(0.3, 1, (N_WELLS, 1))
    scales = 10 ** (decades * rng.uniform(-0.5, 0.5, (N_WELLS, dimension)))
    floors = rng.uniform(0.01, 1, N_WELLS) * 10 ** rng.uniform(-1.3, 0) * dimension / 3
    floors[0], floors[int(N_WELLS ** rng.uniform(0.4, 1)) :] = 0, 1e30
    centres = rng.uniform(-0.9, 0.9, (N_WELLS, dimension)) * rng.uniform(0.7, 1, (N_WELLS, 1))
    saturation = 10 ** rng.uniform(-1, 0.7) / dimension
    return Wells(rotation, centres @ rotation.T, scales, floors, saturation, rng.uniform(0.7, 2))


class Packing(NamedTuple):
    radii: Any
    hardness: Any  # 0 makes the repulsion fall with the square of the distance, and 1 the eighth.
    bowl: Any


def packing(x: Array, shape: Packing) -> Array:
    """Discs of several sizes that repel one another in a bowl. Their order makes many minima."""
    points = x.reshape(-1, 2)
    others = 1 - jnp.eye(len(points), dtype=x.dtype)
    squares = ((points[:, None] - points) ** 2).sum(-1) + 1 - others + 1e-12
    nearness = others * (shape.radii[:, None] + shape.radii) ** 2 / squares
    repulsion = nearness * (1 - shape.hardness + shape.hardness * nearness**3)
    return repulsion.sum() + (shape.bowl * points**2).sum()


def draw_packing(rng: np.random.Generator, dimension: int) -> Packing:
    count = dimension // 2
    radii = 0.5 / count**0.5 * (1 + rng.uniform(0.1, 0.6) * rng.uniform(-1, 1, count))
    return Packing(radii, rng.choice([0.05, 1.0, 1.0]), 30 * rng.uniform(0.6, 1.6, 2))


class Chain(NamedTuple):
    centre: Any
    stiffness: Any
    coupling: Any  # Of each variable to the one before.
    bend: Any
    ripple: Any


def chain(x: Array, shape: Chain) -> Array:
    """Variables that each meet only their neighbours, so that hundreds cost little."""
    z = x - shape.centre
    links = z[1:] - z[:-1] - shape.bend * z[:-1] ** 2
    own = shape.stiffness * z * z + shape.ripple * wave(4 * z)
    return own.sum() + shape.coupling * (links * links).sum()


def draw_chain(rng: np.random.Generator, dimension: int) -> Chain:
    return Chain(
        centre=rng.uniform(-0.85, 0.85, dimension),
        stiffness=10 ** (rng.uniform(0, 3) * rng.random(dimension)),
        coupling=10 ** rng.uniform(0, 3) * (rng.random() < 0.6),
        bend=rng.uniform(0, 2) * (rng.random() < 0.4),
        ripple=10 ** rng.uniform(-1, 1) * (rng.random() < 0.2),
    )


def by_decades(x: Array, member: tuple[Landscape, Any]) -> Array:
    """A landscape of the logarithms of variables from 0 to 1, each over its own decades."""
    shape, decades = member
    return landscape(1 + 2 * jnp.log10(x + 10**-decades) / decades, shape)


def draw_by_decades(rng: np.random.Generator, dimension: int) -> tuple[Landscape, Any]:
    shape = draw_landscape(rng, dimension)
    shape = smoothed(shape) if rng.random() < 0.5 else shape
    return shape._replace(centre=0.9 * shape.centre), rng.uniform(2, 9, dimension)


def noisy_landscape(x: Array, member: tuple[Landscape, Any], *, key: Array) -> Array:
    """A landscape with Gaussian noise. Training judges by the key of zeros, which adds none."""
    shape, deviation = member
    noise = jax.random.normal(key, dtype=x.dtype) * jax.random.key_data(key).any()
    return landscape(x, shape) + deviation * shape.scale * noise


def draw_noisy(rng: np.random.Generator, dimension: int) -> tuple[Landscape, Any]:
    return draw_landscape(rng, dimension), 10 ** rng.uniform(-3, 0)
