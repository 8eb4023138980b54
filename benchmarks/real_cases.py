"""The problems of real_problems.py. Each function works on JAX and on NumPy arrays."""

import functools
import sys
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import scipy.optimize
from scipy.optimize import LinearConstraint, NonlinearConstraint

import jaxswarm
from jaxswarm.objectives import Problem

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


def fertility_losses(fits, years, rates):
    """Our fits' losses, computed as SciPy's are."""
    return np.array(
        [fertility_loss(x, years, row) for x, row in zip(np.float64(fits.x), rates, strict=True)]
    )


def scipy_fits(loss, bounds, t, rows):
    """The loss that `differential_evolution` reaches on each row, at its defaults."""
    solve = functools.partial(scipy.optimize.differential_evolution, loss, list(bounds))
    return np.array([solve(args=(t, row), seed=seed).fun for seed, row in enumerate(rows)])


def pressure_vessel():
    """Sandgren's (1990) design. The two thicknesses count sixteenths of an inch."""

    def cost(x):
        shell, head, radius, length = x[0] / 16, x[1] / 16, x[2], x[3]
        material = 0.6224 * shell * radius * length + 1.7781 * head * radius**2
        return material + shell**2 * (3.1661 * length + 19.84 * radius)

    def limits(x):
        shell, head, radius, length = x[0] / 16, x[1] / 16, x[2], x[3]
        volume = np.pi * radius**2 * (length + 4 / 3 * radius)
        shortfalls = [0.0193 * radius - shell, 0.00954 * radius - head, 1_296_000 - volume]
        return x.__array_namespace__().stack(shortfalls)

    return Problem(
        "pressure vessel",
        cost,
        [(1, 99), (1, 99), (10, 200), (10, 200)],
        optimum=6059.714,
        constraints=[NonlinearConstraint(limits, -np.inf, 0)],
        integrality=[True, True, False, False],
    )


def hock_schittkowski():
    """Problem 71 of Hock and Schittkowski (1981): a curved equality and an inequality."""
    return Problem(
        "Hock-Schittkowski 71",
        lambda x: x[0] * x[3] * x[:3].sum() + x[2],
        [(1, 5)] * 4,
        optimum=17.014017,
        constraints=[
            NonlinearConstraint(lambda x: (x * x).sum(), 40, 40),
            NonlinearConstraint(lambda x: x.prod(), 25, np.inf),
        ],
    )


def least_variance(assets=6):
    """Weights of correlated assets that sum to 1. The optimum has a closed form."""
    spread = np.linspace(1, 2, assets)
    covariance = np.outer(spread, spread) * (0.2 + 0.8 * np.eye(assets))
    return Problem(
        "least variance",
        lambda x: x @ covariance @ x,
        [(-1, 1)] * assets,
        optimum=1 / np.linalg.inv(covariance).sum(),
        constraints=[LinearConstraint(np.ones((1, assets)), 1, 1)],
    )


def _thermistor(p, t, xp):
    return p[0] * xp.exp(p[1] / (t + p[2]))


def _diode(p, volts, xp):
    return p[0] * xp.expm1(volts / (0.02585 * p[1])) + volts / p[2] + p[3]


def _decays(p, t, xp):
    return p[0] * xp.exp(-p[1] * t) + p[2] * xp.exp(-p[3] * t) + p[4] * xp.exp(-p[5] * t)


def _rational(p, t, xp):
    return (p[0] + t * (p[1] + t * (p[2] + t * p[3]))) / (1 + t * (p[4] + t * (p[5] + t * p[6])))


# name: the model, where it is sampled, typical parameters, the box
REGRESSIONS = {
    "thermistor": (
        _thermistor,
        np.linspace(50, 125, 40),
        [5.6e-3, 6200, 345],
        [(0, 1), (0, 5e4), (10, 5e3)],
    ),
    "diode": (
        _diode,
        np.linspace(0, 0.7, 40),
        [2e-9, 1.5, 3e3, 1e-4],
        [(0, 1e-5), (0.5, 5), (1, 1e6), (-0.1, 0.1)],
    ),
    "three decays": (
        _decays,
        np.geomspace(0.01, 3000, 40),
        [900, 2, 40, 0.05, 1.5, 1e-3],
        [(0, 1e4), (0, 20)] * 3,
    ),
    "rational": (
        _rational,
        np.linspace(15, 850, 40),
        [1.1, 0.12, 4e-3, 1.4e-6, 6e-3, 2.4e-4, 1.2e-7],
        [(-side, side) for side in (100, 10, 1, 1e-3, 1, 0.1, 1e-4)],
    ),
}


def _misfit(model, p, t, y, sigma):
    return (((model(p, t, p.__array_namespace__()) - y) / sigma) ** 2).sum()


def regression(name, instance=0):
    """A weighted fit to data with 0.1% noise, for float64. Its least loss is scaled to 1."""
    model, t, typical, bounds = REGRESSIONS[name]
    rng = np.random.default_rng(instance)
    truth = typical * rng.uniform(0.8, 1.25, len(typical))
    y = model(truth, t, np) * (1 + 1e-3 * rng.standard_normal(len(t)))
    best = scipy.optimize.least_squares(
        lambda factors: 1e3 * (model(factors * truth, t, np) / y - 1),
        np.ones(len(truth)),
        bounds=np.transpose(bounds) / truth,
        ftol=1e-12,
        x_scale="jac",
    )
    args = t, y, 1e-3 * y * np.linalg.norm(best.fun)
    return Problem(name, functools.partial(_misfit, model), bounds, args, 1.0, instance=instance)


# The lowest known energies (Wales and Doye, 1997).
CLUSTERS = {13: -44.326801, 19: -72.659782}


def _cluster_energy(x):
    atoms = x.reshape(-1, 3)
    others = 1 - np.eye(len(atoms))
    inverse_sixth = others / (((atoms[:, None] - atoms) ** 2).sum(-1) + (1 - others)) ** 3
    return 2 * (inverse_sixth * (inverse_sixth - 1)).sum()


def lennard_jones(atoms):
    """A cluster's energy: three variables an atom, and thousands of local minima."""
    bounds = [(-2, 2)] * (3 * atoms)
    return Problem(f"{atoms} atoms", _cluster_energy, bounds, optimum=CLUSTERS[atoms])


def _bowl(x):
    return ((x - np.linspace(1.9, -3, len(x))) ** 2).sum()


def nan_region():
    """NaN on 30% of the box, whose edge passes close to the optimum."""
    bounds = [(-5, 5)] * 10
    return Problem(
        "NaN on 30% of the box", lambda x: jnp.where(x[0] > 2, jnp.nan, _bowl(x)), bounds, (), 0.0
    )


def nan_calls():
    """A Python function that fails at random."""
    rng = np.random.default_rng(0)

    def flaky(x):
        return np.nan if rng.random() < 0.1 else _bowl(x)

    return Problem("NaN on 10% of calls", flaky, [(-5, 5)] * 10, (), 0.0, jit=False)
