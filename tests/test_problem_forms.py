"""Bounds, constraints and data in each of the forms that users write them."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
from scipy.optimize import LinearConstraint, NonlinearConstraint
from trials import assert_same

import jaxswarm
from jaxswarm import PSO, Bounds
from jaxswarm.problem.bounds import read_bounds
from jaxswarm.running.job import make_job
from jaxswarm.running.options import Options

PLANE = [(-5, 5)] * 2


@pytest.mark.parametrize(
    "bounds",
    [
        [(0, 2), (0, 3)],
        ((0, 2), (0, 3)),
        [[0, 2], [0, 3]],
        np.array([[0, 2], [0, 3]]),
        scipy.optimize.Bounds(0, [2, 3]),
        Bounds(0, [2, 3]),
        Bounds(np.zeros(2), (2, 3)),
    ],
)
def test_flat_bounds_read_alike(bounds):
    layout, lower, upper, *_ = read_bounds(bounds)
    assert (layout.shapes, lower.tolist(), upper.tolist()) == (((2,),), [0, 0], [2, 3])


def test_named_variables_keep_their_structure_in_a_batch():
    bounds = {"z": (0, 9), "layer": {"w": Bounds(-1, np.ones((2, 2))), "n": (1, 6)}}

    def loss(x, z):
        weights = ((x["layer"]["w"] - np.eye(2) / 2) ** 2).sum()
        return weights + (x["z"] - z) ** 2 + (x["layer"]["n"] - 3.4) ** 2

    whole, z = {"layer": {"n": True}}, np.array([1.5, 2.5, 7.5])
    x = jaxswarm.minimize_batch(
        loss, bounds, args=(z,), in_axes=0, runs=2, integrality=whole, policy="pso"
    ).x
    np.testing.assert_allclose(x["z"], np.c_[z, z], atol=0.01)
    np.testing.assert_allclose(x["layer"]["w"], np.tile(np.eye(2) / 2, (3, 2, 1, 1)), atol=0.01)
    np.testing.assert_array_equal(x["layer"]["n"], np.full((3, 2), 3))


def test_a_flax_model_is_fitted_through_its_parameters():
    model, inputs = nn.Dense(1), np.float32([[0, 0], [0, 1], [1, 0], [1, 1]])
    shapes = jax.eval_shape(model.init, jax.random.key(0), inputs)
    start = jax.tree.map(lambda leaf: np.zeros(leaf.shape), shapes)

    def loss(variables, inputs, targets):
        return ((model.apply(variables, inputs)[:, 0] - targets) ** 2).mean()

    bounds = Bounds(-3, jax.tree.map(lambda leaf: leaf + 3, start))
    args = inputs, inputs @ [2, -1] + 0.5
    fitted = jaxswarm.minimize(loss, bounds, args=args, x0=start, policy="pso").x
    np.testing.assert_allclose(fitted["params"]["kernel"], [[2], [-1]], atol=0.01)
    np.testing.assert_allclose(fitted["params"]["bias"], [0.5], atol=0.01)


def test_a_periodic_optimum_at_the_seam_is_found_from_both_sides():
    centres = np.array([0.001, 2 * np.pi - 0.001])
    result = jaxswarm.minimize_batch(
        lambda x, centre: jnp.sin((x[0] - centre) / 2) ** 2,
        [(0, 2 * np.pi)],
        args=(centres,),
        in_axes=0,
        periodic=True,
        policy="pso",
    )
    np.testing.assert_allclose(result.x[:, 0], centres, atol=1e-4)


# By hand, at x = (1, 2) with args = (0.5,).
@pytest.mark.parametrize(
    ("constraints", "violation"),
    [
        (lambda x, a: x[0] - a, 0.5),
        (lambda x, a: x - 3, 0),
        (lambda x, a: [x[0] - a, -1, x], 3.5),
        (lambda x, a: {"stress": x[1], "gap": x - 1.5}, 2.5),
        (lambda x, a: x[0] - np.inf, 0),
        (lambda x, a: x[0] * np.nan, np.nan),
        (LinearConstraint([[1, 1], [1, -1]], [-np.inf, 0], [2, np.inf]), 2),
        (LinearConstraint(scipy.sparse.csr_array([[0, 3]]), ub=4), 2),
        (NonlinearConstraint(lambda x: x**2, 2, 3), 2),
        (NonlinearConstraint(lambda x: x.sum(), 3.00009, 3.00009), 0),
        (NonlinearConstraint(lambda x: x.sum(), 3.0011, 3.0011), 0.001),
        ([lambda x, a: a, LinearConstraint([1, 0], 2, 5)], 1.5),
    ],
)
def test_violations_are_summed_alike_when_traced_and_in_python(constraints, violation):
    options = {"policy": "pso", "constraints": constraints, "args": (0.5,)}
    point = np.array([[1.0, 2.0]])
    for jit in (True, False):
        job = make_job(lambda x, a: a, PLANE, Options(jit=jit, **options))
        with job.running():
            found = job.evaluate(point.T).violation(job.setup.tolerance, np)
        np.testing.assert_allclose(found, [violation], atol=1e-12)


@pytest.mark.parametrize("topology", ["ring", "global"])
def test_a_swarm_travels_along_an_equality(topology):
    # The point of the unit sphere with the greatest sum has 0.5 in each variable.
    sphere = NonlinearConstraint(lambda x: (x**2).sum(), 1, 1)
    options = {"policy": PSO(topology=topology), "runs": 16, "max_evals": 12_000}
    result = jaxswarm.minimize_batch(
        lambda x: -x.sum(), [(-1, 1)] * 4, constraints=sphere, **options
    )
    assert result.success.all()
    assert np.median(result.fun) == pytest.approx(-2, abs=0.005)


def test_args_may_hold_switches_functions_keys_and_pytrees():
    def fun(x, kind, square, data, key):
        assert kind == "plain"
        return square(x[0] - data["centre"].sum()) + 0 * jax.random.normal(key)

    keys = jax.random.split(jax.random.key(0), 2)
    args = "plain", jnp.square, {"centre": [[1.0, -1.0], [2.0, -2.0]]}, keys
    options = {"args": args, "in_axes": (None, None, -1, 0), "policy": "pso"}
    result = jaxswarm.minimize_batch(fun, [(-5, 5)], **options)
    np.testing.assert_allclose(result.x[:, 0], [3, -3], atol=1e-3)


def test_a_result_is_a_pytree_that_prints_its_fields():
    result = jaxswarm.minimize(lambda x: x["rate"], {"rate": (2, 3)}, policy="pso")
    assert_same(jax.tree.map(lambda leaf: leaf, result), result)
    lines = [line.strip() for line in repr(result).splitlines()]
    assert lines[:4] == [
        "message: Used all of max_evals.",
        "success: True",
        "fun: 2.0",
        "x: {'rate': 2.0}",
    ]
