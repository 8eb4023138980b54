"""Hard regressions for fits.py: a model, its true parameters, and simulated readings."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

READINGS = 80


class Regression(NamedTuple):
    model: Callable[..., Any]  # Of an array module, the predictor and the parameters.
    truth: tuple[float, ...]
    span: tuple[float, float]
    noise: float  # As a share of the curve's standard deviation, or of each reading if relative.
    relative: bool = False  # Then the predictor is spaced by decades too.

    def readings(self, seed):
        """The predictor, the readings and their standard deviations."""
        t = (np.geomspace if self.relative else np.linspace)(*self.span, READINGS)
        curve = self.model(np, t, *self.truth)
        sigma = self.noise * (abs(curve) if self.relative else np.full(READINGS, curve.std()))
        return t, curve + sigma * np.random.default_rng(seed).normal(size=READINGS), sigma

    def tenfold_box(self):
        """From 0 to ten times each true parameter."""
        return np.sort([(0, 10 * value) for value in self.truth])

    def decades_box(self, seed=0):
        """Six decades about each true parameter, which lies anywhere in the middle four."""
        below = np.random.default_rng(seed).uniform(1, 5, (len(self.truth), 1))
        return np.sort(np.array(self.truth)[:, None] * 10 ** (np.array([0, 6]) - below))


def decays(xp, t, *p):
    return sum(a * xp.exp(-k * t) for a, k in zip(p[::2], p[1::2], strict=True))


def gaussians(xp, t, *p):
    peaks = zip(p[::3], p[1::3], p[2::3], strict=True)
    return sum(a * xp.exp(-(((t - centre) / width) ** 2)) for a, centre, width in peaks)


def lorentzians(xp, t, *p):
    peaks = zip(p[::3], p[1::3], p[2::3], strict=True)
    return sum(a * width**2 / (width**2 + (t - centre) ** 2) for a, centre, width in peaks)


def rational(xp, t, *p):
    half = len(p) // 2 + 1
    top = sum(a * t**i for i, a in enumerate(p[:half]))
    return top / (1 + sum(b * t ** (i + 1) for i, b in enumerate(p[half:])))


def logistic(xp, z):
    return (1 + xp.tanh(z / 2)) / 2


def randles(xp, w, series, transfer, capacitance, warburg):
    faradaic = transfer + warburg * (1 - 1j) / xp.sqrt(w)
    return abs(series + 1 / (1 / faradaic + 1j * w * capacitance))


def two_arcs(xp, w, series, r1, c1, r2, c2):
    return abs(series + r1 / (1 + 1j * w * r1 * c1) + r2 / (1 + 1j * w * r2 * c2))


def tank(xp, w, resistance, inductance, capacitance):
    return abs(1 / (1 / (resistance + 1j * w * inductance) + 1j * w * capacitance))


def absorbed(xp, t, dose, uptake, share, fast, slow):
    tail = share * xp.exp(-fast * t) + xp.exp(-slow * t)
    return dose * (tail - (1 + share) * xp.exp(-uptake * t))


REGRESSIONS = {
    "two decays": Regression(decays, (4, 2.5, 1.5, 0.6), (0, 5), 0.01),
    "three decays": Regression(decays, (0.3, 0.7, 1.1, 2.9, 1.7, 6.5), (0, 2), 1e-4),
    "decays over decades": Regression(
        decays, (900, 40, 30, 0.8, 1.2, 0.004), (0.01, 500), 0.02, True
    ),
    "opposed decays": Regression(
        lambda xp, t, c, *p: c + decays(xp, t, *p), (0.4, 2.1, 0.015, -1.6, 0.026), (0, 300), 0.005
    ),
    "stretched decay": Regression(
        lambda xp, t, a, tau, beta, c: a * xp.exp(-((t / tau) ** beta)) + c,
        (12, 35, 0.6, 1.5),
        (0.5, 200),
        0.02,
    ),
    "thermistor": Regression(
        lambda xp, t, a, b, c: a * xp.exp(b / (t + c)), (0.008, 5800, 330), (45, 130), 3e-4
    ),
    "power law": Regression(
        lambda xp, t, a, b, c: a * (b + t) ** (-1 / c), (-1900, 40, 0.9), (7, 13), 5e-4
    ),
    "quadratic ratio": Regression(rational, (1.5, -0.15, 0.003, -0.002, 3e-5), (5, 370), 0.005),
    "cubic ratio": Regression(rational, (1100, 1300, 520, 70, 0.95, 0.41, 0.05), (-3, 2.2), 0.02),
    "enzyme ratio": Regression(
        lambda xp, t, a, b, c, d: a * (t**2 + b * t) / (t**2 + c * t + d),
        (0.2, 0.25, 0.12, 0.15),
        (0.05, 4),
        0.02,
        True,
    ),
    "narrow peak": Regression(gaussians, (0.4, 620, 5), (570, 680), 0.03),
    "two gaussians": Regression(gaussians, (3, 4.2, 0.9, 1.8, 5.6, 0.7), (0, 10), 0.03),
    "three gaussians": Regression(
        gaussians, (2, 2.5, 0.8, 3, 4.4, 1, 1.2, 6.5, 0.9), (0, 10), 0.02
    ),
    "peaks on a decay": Regression(
        lambda xp, t, a, k, *p: a * xp.exp(-k * t) + gaussians(xp, t, *p),
        (90, 0.012, 95, 105, 22, 70, 150, 19),
        (1, 250),
        0.05,
    ),
    "lorentzian doublet": Regression(
        lambda xp, t, c, *p: c + lorentzians(xp, t, *p), (0.2, 5, 31, 1.5, 3, 35, 2), (15, 50), 0.03
    ),
    "pseudo-Voigt": Regression(
        lambda xp, t, a, b, m, w, c: gaussians(xp, t, a, m, w) + lorentzians(xp, t, b, m, w) + c,
        (40, 25, 28.4, 0.3, 3),
        (26, 31),
        0.03,
    ),
    "Richards growth": Regression(
        lambda xp, t, a, b, c, d: a / (1 + xp.exp(b - c * t)) ** (1 / d),
        (650, 6, 0.8, 1.4),
        (1, 15),
        0.05,
    ),
    "Gompertz growth": Regression(
        lambda xp, t, a, b, c: a * xp.exp(-b * xp.exp(-c * t)), (210, 14, 0.09), (0, 80), 0.05
    ),
    "two steps": Regression(
        lambda xp, t, a, m, k, b, n, h: (
            a * logistic(xp, k * (t - m)) + b * logistic(xp, h * (t - n))
        ),
        (2, 18, 0.5, 1.2, 37, 0.8),
        (0, 60),
        0.03,
    ),
    "dose response": Regression(
        lambda xp, t, low, high, half, n: low + (high - low) / (1 + (half / t) ** n),
        (8, 95, 3e-7, 1.4),
        (1e-10, 1e-4),
        0.04,
        True,
    ),
    "ring-down": Regression(
        lambda xp, t, a, k, w, phase, c: a * xp.exp(-k * t) * xp.sin(w * t + phase) + c,
        (3, 0.25, 2.3, 0.9, 0.5),
        (0, 9),
        0.08,
    ),
    "beats": Regression(
        lambda xp, t, a, w, b, v: a * xp.sin(w * t) + b * xp.sin(v * t),
        (1, 1.1, 0.6, 1.45),
        (0, 16),
        0.1,
    ),
    "chirp": Regression(
        lambda xp, t, a, w, r, phase: a * xp.cos(w * t + r * t**2 + phase),
        (2, 1.2, 0.08, 0.6),
        (0, 10),
        0.1,
    ),
    "Randles cell": Regression(randles, (20, 250, 4e-5, 150), (0.05, 1e5), 0.01, True),
    "two arcs": Regression(two_arcs, (15, 400, 2e-8, 3000, 5e-6), (1, 1e8), 0.01, True),
    "tank circuit": Regression(tank, (12, 2e-3, 5e-8), (1e3, 1e7), 0.02, True),
    "oral dose": Regression(absorbed, (3, 4, 2.5, 0.9, 0.07), (0.05, 48), 0.02, True),
    "substrate inhibition": Regression(
        lambda xp, s, v, km, ki: v * s / (km + s + s**2 / ki),
        (130, 4e-5, 2e-3),
        (1e-6, 0.1),
        0.03,
        True,
    ),
    "two binding sites": Regression(
        lambda xp, s, a, k, b, h, c: a * s / (k + s) + b * s / (h + s) + c * s,
        (30, 2e-9, 110, 4e-7, 4e5),
        (1e-11, 1e-4),
        0.02,
        True,
    ),
    "two pathways": Regression(
        lambda xp, t, a, e, b, f: a * xp.exp(-e / t) + b * xp.exp(-f / t),
        (3e3, 2500, 8e9, 9000),
        (250, 700),
        0.02,
        True,
    ),
}
