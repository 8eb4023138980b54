import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxswarm import objectives

TEXTBOOK = {
    "sphere": lambda x: np.sum(x**2),
    "rosenbrock": scipy.optimize.rosen,
    "rastrigin": lambda x: np.sum(x**2 + 10 - 10 * np.cos(2 * np.pi * x)),
    "ackley": lambda x: (
        20
        - 20 * np.exp(-0.2 * np.sqrt(np.mean(x**2)))
        + np.e
        - np.exp(np.mean(np.cos(2 * np.pi * x)))
    ),
    "griewank": lambda x: (
        np.sum(x**2) / 4000 + 1 - np.prod(np.cos(x / np.sqrt(np.arange(1, len(x) + 1))))
    ),
}


@pytest.mark.parametrize("name", TEXTBOOK)
def test_matches_the_textbook_across_the_box_and_near_the_optimum(name):
    p = objectives.problem(name, 7)
    rng = np.random.default_rng(0)
    far = rng.uniform(*p.bounds[0], (50, 7))
    near = p.solution + 1e-4 * rng.standard_normal((50, 7))
    points = np.vstack([far, near]).astype(np.float32).astype(float)
    expected = [TEXTBOOK[name](x) for x in points]
    compiled = jax.jit(jax.vmap(p.fun))
    np.testing.assert_allclose(compiled(points), expected, rtol=1e-5)
    np.testing.assert_allclose([p.fun(x) for x in points], expected, rtol=1e-13, atol=3e-14)
    with jax.enable_x64(True):
        np.testing.assert_allclose(compiled(points), expected, rtol=1e-13, atol=3e-14)


def test_gradient_of_the_series_is_the_sine():
    x = np.array([-3.5, -0.2, 0.0, 0.5, 1.3], np.float32)
    expected = 2 * x + 20 * np.pi * np.sin(2 * np.pi * x.astype(float))
    np.testing.assert_allclose(jax.jit(jax.grad(objectives.rastrigin))(x), expected, atol=1e-3)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.sampled_from(objectives.NAMES), st.integers(2, 12), st.integers(0, 10**6))
def test_the_solution_is_inside_the_box_and_has_the_least_value(name, dimension, instance):
    p = objectives.problem(name, dimension, instance=instance)
    low, high = np.transpose(p.bounds)
    assert p.dimension == dimension
    assert np.all((low < p.solution) & (p.solution < high))
    assert p.fun(p.solution, *p.args) == p.optimum
    assert p.fun(np.random.default_rng(instance).uniform(low, high), *p.args) > p.optimum


def test_rotated_rastrigin_follows_cec_2005():
    p = objectives.problem("shifted_rotated_rastrigin", 10, instance=1)
    shift, matrix, _ = p.args
    x = np.linspace(-4, 4, 10)
    expected = TEXTBOOK["rastrigin"](matrix @ (x - shift)) - 330
    assert p.bounds == [(-5, 5)] * 10
    assert np.linalg.cond(matrix) == pytest.approx(2)
    assert p.fun(x, *p.args) == pytest.approx(expected)
    assert jax.jit(p.fun)(jnp.asarray(x), *p.args) == pytest.approx(expected, abs=1e-2)


def test_instances_are_repeatable_and_distinct():
    first, again, other = (objectives.problem("shifted_sphere", 3, instance=i) for i in (4, 4, 5))
    np.testing.assert_array_equal(first.solution, again.solution)
    assert np.all(first.solution != other.solution)


@pytest.mark.parametrize(
    ("name", "dimension", "keywords", "message"),
    [
        ("rastrigen", 2, {}, "choose from"),
        ("rosenbrock", 1, {}, "dimension"),
        ("sphere", 2.5, {}, "dimension"),
        ("shifted_rotated_sphere", 10**6, {}, "at most"),
        ("sphere", 2, {"box": (3, -3)}, "box"),
        ("sphere", 2, {"box": (1, 3)}, "leaves out"),
        ("sphere", 2, {"condition": 10}, "rotated"),
        ("sphere", 2, {"offset": np.nan}, "offset"),
        ("sphere", 2, {"instance": -1}, "instance"),
    ],
)
def test_bad_input_is_named(name, dimension, keywords, message):
    with pytest.raises(ValueError, match=message):
        objectives.problem(name, dimension, **keywords)
