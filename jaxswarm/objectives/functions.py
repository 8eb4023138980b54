"""Five classic functions of one point, each with minimum 0.

Their textbook forms subtract nearly equal numbers close to the optimum, which in float32 hides
every value below about 1e-5. The forms here are the same functions without that cancellation.
A JAX array is evaluated with JAX and a NumPy array with NumPy, so float64 stays float64.
"""

import math
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

Array: TypeAlias = jax.Array | np.ndarray


def sphere(x: Array) -> Array:
    """`sum(x_i^2)`, least at 0."""
    return (x * x).sum()


def rosenbrock(x: Array) -> Array:
    """`sum(100 (x_{i+1} - x_i^2)^2 + (1 - x_i)^2)`, least at 1 (Rosenbrock, 1960)."""
    here, following = x[:-1] - 1, x[1:] - 1
    return (100 * (following - here * (here + 2)) ** 2 + here * here).sum()


def rastrigin(x: Array) -> Array:
    """`sum(x_i^2 + 10 - 10 cos(2 pi x_i))`, least at 0 (Rastrigin, 1974)."""
    return (x * x + 10 * _versine(x)).sum()


def ackley(x: Array) -> Array:
    """`20 - 20 exp(-0.2 sqrt(mean(x_i^2))) + e - exp(mean(cos(2 pi x_i)))`, least at 0.

    Ackley, 1987.
    """
    xp = x.__array_namespace__()
    return -20 * xp.expm1(-0.2 * xp.sqrt((x * x).mean())) - math.e * xp.expm1(-_versine(x).mean())


def griewank(x: Array) -> Array:
    """`sum(x_i^2) / 4000 + 1 - prod(cos(x_i / sqrt(i)))`, least at 0 (Griewank, 1981)."""
    xp = x.__array_namespace__()
    periods = 2 * math.pi * np.sqrt(np.arange(1, len(x) + 1))
    gaps = _versine(x / xp.asarray(periods, dtype=xp.result_type(x, 1.0)))
    while len(gaps) > 1:  # 1 - (1 - a)(1 - b) = a + b - ab, pair by pair
        half = len(gaps) // 2
        a, b = gaps[:half], gaps[half : 2 * half]
        gaps = xp.concat([a + b - a * b, gaps[2 * half :]])
    return (x * x).sum() / 4000 + gaps[0]


def _versine(turns: Array) -> Array:
    """`1 - cos(2 pi t)`, computed as `2 sin(pi t)^2`."""
    if isinstance(turns, np.ndarray):
        return 2 * np.sin(math.pi * (turns - np.round(turns))) ** 2
    # XLA's own sine does not vectorise on every CPU; a series that is exact to rounding does.
    angle = math.pi * (turns - jnp.round(turns))
    n_terms = 11 if angle.dtype == np.float64 else 6
    series = jnp.zeros_like(angle)
    for k in reversed(range(n_terms)):
        series = series * (angle * angle) + (-1) ** k / math.factorial(2 * k + 1)
    return 2 * (angle * series) ** 2
