"""Curves that several benchmarks fit. Each function works on JAX and on NumPy arrays."""

import sys
from pathlib import Path

import numpy as np

import jaxswarm

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import fertility

COSINE_BOUNDS = [(0, 5), (0, 2), (0, 10), (-np.pi, np.pi)]


def damped_cosine(p, t, xp):
    return p[0] * xp.exp(-p[1] * t) * xp.cos(p[2] * t + p[3])


def cosine_loss(p, t, y):
    return ((damped_cosine(p, t, p.__array_namespace__()) - y) ** 2).mean()


def cosine_series(count=2000, seed=0):
    """40 times, noisy series, and the loss of a good fit: 1.05 times that of the true curve."""
    rng = np.random.default_rng(seed)
    t = np.linspace(0, 6, 40)
    truths = rng.uniform([1, 0.1, 1, -3], [4, 1, 8, 3], (count, 4))
    noise = 0.1 * rng.standard_normal((count, len(t)))
    return t, damped_cosine(truths.T[..., None], t, np) + noise, 1.05 * (noise**2).mean(axis=1)


def fit_cosines(t, series, **options):
    return jaxswarm.minimize_batch(
        cosine_loss, COSINE_BOUNDS, args=(t, series), in_axes=(None, 0), **options
    )


def fertility_rates():
    """The years, and the rates of the countries that have at least ten."""
    years, table = fertility.load()
    return years, table[table.count(axis=1) >= 10].to_numpy()


def fertility_loss(x, years, rates):
    """The mean squared error of the example's model, over the years that have a rate."""
    xp, (before, after, midpoint, steepness) = x.__array_namespace__(), x
    curve = before + (after - before) * (1 + xp.tanh(steepness / 2 * (years - midpoint))) / 2
    return (xp.where(xp.isnan(rates), 0, curve - rates) ** 2).sum() / (~xp.isnan(rates)).sum()


def fit_fertility(years, rates, **options):
    """As a plain objective, which any policy and release can search."""
    bounds = list(fertility.BOUNDS.values())
    return jaxswarm.minimize_batch(
        fertility_loss, bounds, args=(years, rates), in_axes=(None, 0), **options
    )
