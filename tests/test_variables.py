"""Decades, open limits, rows with their own bounds, and distinct minima."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from trials import D, Terrain, alone, search_rows

import jaxswarm
from jaxswarm import Float, Status
from jaxswarm.core.box import Box
from jaxswarm.moves.decades import Stretch
from jaxswarm.problem.bounds import read_bounds

DESCENTS = alone("multistart")


def python_search(fun, bounds, **options):
    seen = []
    result = jaxswarm.minimize(lambda x: seen.append(x) or fun(x), bounds, jit=False, **options)
    return result, np.array(seen)


@pytest.mark.parametrize("box", [(0, 1e7), (1e-12, 1e7)])
def test_plain_bounds_that_span_decades(box):
    """Tiny and large answers in one box, with a plateau far from each."""
    rates = np.array([[1e-3, 20, 3e6], [5e6, 2e6, 8e6], [0.02, 0.05, 1]])

    def misfit(x, rates):
        return ((x / (x + rates) - 0.5) ** 2).sum()

    found = jaxswarm.minimize_batch(misfit, [box] * 3, args=(rates,), in_axes=0, runs=10)
    np.testing.assert_allclose(found.x / rates[:, None], 1, 1e-5)


def test_log_gives_each_decade_an_equal_share_and_keeps_starts_and_walls_exact():
    bounds, x0 = [Float(1e-8, 1, log=True), Float(-1e3, -0.1, log=True)], [3e-5, -7.1]
    policy = jaxswarm.PSO(n_particles=400)
    result, seen = python_search(np.sum, bounds, x0=x0, policy=policy, max_evals=4000)
    assert seen[0].tolist() == x0
    np.testing.assert_allclose(np.log10(abs(seen[:400])).mean(0), [-4, 1], atol=0.35)
    assert result.x.tolist() == [1e-8, -1e3]


@pytest.mark.parametrize("centre", [[300, -2, 0], [1e-4, -5e5, -4e6]])
def test_open_limits(centre):
    def bowl(x, centre):
        return (((x - centre) / (abs(centre) + 1e-3)) ** 2).sum()

    bounds, x0 = [(0, None), (-np.inf, 0), (None, None)], [1, -1, 0]
    result = jaxswarm.minimize(bowl, bounds, args=(np.array(centre),), x0=x0, policy=DESCENTS)
    np.testing.assert_allclose(result.x, centre, 1e-4, 1e-8)
    assert result.success


def test_an_objective_without_a_floor_is_no_success():
    result, seen = python_search(lambda x: -x[0], [(0, None)], x0=[1], policy="pso", max_evals=300)
    assert (result.status, result.success) == (Status.UNBOUNDED, False)
    assert np.isfinite(seen).all()


@pytest.mark.parametrize("jit", [True, False])
def test_each_row_keeps_to_its_own_bounds_and_start(jit):
    lows = np.arange(130 if jit else 3, dtype=float)
    rows = {
        "bounds_axes": 0,
        "x0": np.c_[lows + 0.25, 0 * lows],
        "x0_axes": 0,
        "policy": "pso",
        "jit": jit,
    }
    for max_evals, expected in (1, rows["x0"]), (600, np.c_[lows, 0 * lows - 1]):
        policy = {"policy": jaxswarm.PSO(n_particles=8), "max_evals": max_evals}
        found = jaxswarm.minimize_batch(
            lambda x: x.sum(), [(lows, lows + 1), (-1, 1)], **rows | policy
        )
        np.testing.assert_array_equal(found.x, expected)


def test_as_many_starts_as_rows_must_say_what_they_are():
    terrains, x0 = [Terrain(), Terrain(centre=np.zeros(D))], np.arange(2 * D).reshape(2, D) / 4
    with pytest.raises(ValueError, match="x0_axes=None"):
        search_rows("pso", terrains, x0=x0)
    assert (search_rows("pso", terrains, x0=x0, x0_axes=None, max_evals=2).x == x0[0]).all()


@pytest.mark.parametrize(
    "bounds",
    [
        np.array([[(0, 1), (2, 5)], [(0, 3), (2, 5)], [(0, 4), (2, 5)]]),
        [(0, np.array([1, 3, 4])), Float(2, 5)],
        {"a": (0, [1, 3, 4]), "b": (2, 5)},
        jaxswarm.Bounds([0, 2], [[1, 5], [3, 5], [4, 5]]),
    ],
)
def test_the_forms_of_bounds_for_each_row(bounds):
    limits = read_bounds(bounds, 0)
    assert (limits.lower.tolist(), limits.upper.tolist()) == (
        [[0, 2]] * 3,
        [[1, 5], [3, 5], [4, 5]],
    )


@pytest.mark.parametrize(
    ("bounds", "options", "words"),
    [
        ([Float(0, 1, log=True)], {}, "include 0"),
        ([(0, None)], {}, "unless x0"),
        ([(0, None)], {"x0": [1], "periodic": True}, "periodic"),
        ([(0, None)], {"x0": [np.inf]}, "inside"),
        ([(0, 1)], {"agreement": 3, "policy": "pso"}, "needs a Portfolio"),
        ([(0, 1)], {"minima": 0}, "minima must be"),
        ([(0, 1)], {"bounds_axes": 0}, "cannot honour bounds_axes"),
    ],
)
def test_bad_input_is_named(bounds, options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxswarm.minimize(jnp.sum, bounds, **options)


@jax.jit
def there_and_back(box, rate, points):
    stretch = Stretch(rate)
    out, slope = jax.jvp(lambda u: stretch.outward(box, u), (points,), (jnp.ones_like(points),))
    return out, stretch.inward(box, out), slope, stretch.slope(box, out)


@given(st.floats(0.1, 40), st.sampled_from([(0, 7), (1e-3, 50), (-9, 0)]), st.floats(0.01, 0.99))
def test_a_stretch_keeps_the_walls_and_has_its_inverse_and_slope(rate, limits, share):
    points = np.array([[limits[0], limits[0] + share * np.ptp(limits), limits[1]]], float)
    with jax.enable_x64():
        box = Box(points[:, :1], points[:, 2:])
        out, back, slope, claimed = jax.device_get(
            there_and_back(box, np.full((1, 1), rate), points)
        )
    assert out[0, ::2].tolist() == list(limits)
    if 0 in limits or rate < 15:  # Beside another limit, floats resolve no more decades.
        np.testing.assert_allclose(back, points, 1e-6, 1e-9)
        np.testing.assert_allclose(claimed[0, 1], slope[0, 1], 1e-6)


def himmelblau(x, tilt):
    return (x[0] ** 2 + x[1] - 11) ** 2 + (x[0] + x[1] ** 2 - 7) ** 2 + tilt * x[0]


def test_every_minimum_is_kept_once_and_in_order():
    options = {"args": (0.1,), "minima": 6, "agreement": 10**6, "policy": DESCENTS}
    result = jaxswarm.minimize(himmelblau, [(-5, 5)] * 2, **options)
    expected = [[-3.7793, -3.2832], [-2.8051, 3.1313], [3, 2], [3.5844, -1.8481]]
    np.testing.assert_allclose(result.minima.x, expected, atol=3e-3)
    np.testing.assert_allclose(result.minima.fun, himmelblau(result.minima.x.T, 0.1))
    assert (result.minima.x[0] == result.x).all()


def test_agreement_stops_a_search_but_a_plateau_does_not():
    options = {"minima": 6, "agreement": 4, "policy": DESCENTS}
    result = jaxswarm.minimize(himmelblau, [(-5, 5)] * 2, args=(0.1,), **options)
    assert (result.status, result.fun) == (Status.AGREEMENT, pytest.approx(-0.378, abs=1e-3))
    flat = jaxswarm.minimize(himmelblau, [(3, 3)] * 2, args=(0.1,), **options)
    assert flat.status == Status.MAX_EVALS
