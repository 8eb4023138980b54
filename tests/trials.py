"""Problems that many tests share, so that each policy compiles few programs."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxswarm
from jaxswarm.policies import TRAINED, UNTRAINED

POLICIES = [*UNTRAINED, *TRAINED]
D, BUDGET = 4, 4_000
BOX = np.array([(-5.0, 5.0)] * D)
CENTRE = np.array([1.5, -2.25, 3.0, 0.5])
START = np.array([4.0, 4.0, -4.0, 2.0])


@functools.cache
def sized(name):
    """The policy with its sizes fixed, so that a new budget needs no new program."""
    return jaxswarm.load_policy(name).prepare(D, BUDGET)


class Terrain(NamedTuple):
    """The settings of `landscape`; by default a bowl about CENTRE."""

    centre: Any = CENTRE
    curvature: Any = 1
    slope: Any = (0,) * D
    ripple: Any = 0
    unit: Any = (1,) * D
    scale: Any = 1
    offset: Any = 0
    fails_below: Any = -np.inf  # In the first variable.
    failure: Any = np.nan
    gradient_is_zero: Any = 0
    gradient_is_nan: Any = 0

    def arrays(self):
        return Terrain(*(np.asarray(setting, np.float32) for setting in self))


def landscape(x, terrain):
    z = x / terrain.unit
    apart = z - terrain.centre
    value = terrain.curvature * apart**2 + terrain.ripple * jnp.sin(3 * apart) ** 2
    value = terrain.scale * (value + terrain.slope * z).sum() + terrain.offset
    value = jnp.where(terrain.gradient_is_zero == 1, jax.lax.stop_gradient(value), value)
    smooth = 1 - terrain.gradient_is_nan
    value += jnp.sqrt(smooth + 0 * z[0]) - smooth  # Adds 0, or 0 with a slope of 0 * infinity.
    return jnp.where(z[0] < terrain.fails_below, terrain.failure, value)


def search_rows(policy, terrains, bounds=BOX, **options):
    """A search of each terrain, as NumPy arrays."""
    rows = jax.tree.map(lambda *leaves: np.stack(leaves), *(t.arrays() for t in terrains))
    options = {"max_evals": BUDGET, "policy": policy} | options
    result = jaxswarm.minimize_batch(landscape, bounds, args=(rows,), in_axes=0, **options)
    return jax.device_get(result)


def search_one(policy, terrain=None, bounds=BOX, **options):
    options = {"max_evals": BUDGET, "policy": policy} | options
    return jaxswarm.minimize(landscape, bounds, args=((terrain or Terrain()).arrays(),), **options)


def bowl(x):
    return ((x - CENTRE) ** 2).sum(-1)


def rippled(x):
    return bowl(x) + 4 * (np.sin(3 * (x - CENTRE)) ** 2).sum(-1)


def search_python(policy, fun, bounds=BOX, **options):
    options = {"max_evals": BUDGET, "policy": policy, "x0": START} | options
    return jaxswarm.minimize(fun, bounds, jit=False, **options)


class Logged:
    """Wraps a Python objective, and keeps every point and value."""

    def __init__(self, fun):
        self.fun, self.points, self.values = fun, [], []

    def __call__(self, x):
        self.points.append(x.copy())
        self.values.append(self.fun(x))
        return self.values[-1]


def assert_same(first, second):
    """Two pytrees are equal in structure, types and every number."""
    assert jax.tree.structure(first) == jax.tree.structure(second)
    for a, b in zip(jax.tree.leaves(first), jax.tree.leaves(second), strict=True):
        np.testing.assert_array_equal(np.asarray(a), np.asarray(b), strict=True)


def alone(move):
    """A Portfolio of one move, which compiles in half the time."""
    return jaxswarm.Portfolio(moves=(move,), controller="schedule", schedule=(move,))


def first_points(fun, bounds, count, **options):
    """Those that a policy proposes, with the repeats that `minimize` would not call."""
    state, proposed = jaxswarm.init(bounds, **options), []
    while len(proposed) < count and not state.done:
        points, state = jaxswarm.ask(state)
        state, proposed = jaxswarm.tell(state, fun(points)), [*proposed, *points]
    return np.array(proposed[:count])
