"""Constrained and integer designs, against SciPy's solvers and hand calculations."""

import functools
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from scipy.optimize import LinearConstraint, NonlinearConstraint
from trials import alone

import jaxswarm
from jaxswarm import Status
from jaxswarm.core.box import Box
from jaxswarm.moves import quadratic
from jaxswarm.running.projection import Planes, projected

SQP = alone("sqp")
solve = jax.jit(quadratic.solve)


def random_program(seed, n=5, m=9):
    """Feasible, with two equalities, of which one comes twice, and a row of zeros."""
    rng = np.random.default_rng(seed)
    root, rows = rng.normal(size=(n, n)), rng.normal(size=(m, n)) * 10 ** rng.uniform(-4, 4, (m, 1))
    rows[2], rows[3] = 2 * rows[1], 0
    level = rows @ rng.uniform(-0.5, 0.5, n)
    upper = level + abs(rows).sum(1) * rng.uniform(0, 0.2, m) * (np.arange(m) > 2)
    lower = np.where(np.arange(m) > 2, -np.inf, level)
    limits = np.r_[-np.ones(n), lower], np.r_[np.ones(n), upper]
    return quadratic.Program(root @ root.T + 0.1 * np.eye(n), 5 * rng.normal(size=n), rows, *limits)


@pytest.mark.parametrize("seed", range(25))
def test_a_quadratic_program_meets_the_conditions_for_its_optimum(seed):
    program = random_program(seed)
    with jax.enable_x64():
        step, multipliers = jax.device_get(solve(program))
    rows = np.vstack([np.eye(len(step)), program.rows])
    activity, slack = rows @ step, 1e-9 * abs(rows).sum(1)
    assert ((program.lower - slack <= activity) & (activity <= program.upper + slack)).all()
    assert (abs(activity - np.where(multipliers > 0, program.upper, program.lower)) <= slack)[
        multipliers != 0
    ].all()
    np.testing.assert_allclose(
        step, -program.inverse_hessian @ (program.slope + multipliers @ rows), atol=1e-7
    )


def test_conflicting_rows_are_met_halfway_and_bounds_hold():
    program = random_program(0)
    rows, lower, upper = 0 * program.rows, np.full(14, -np.inf), np.ones(14)
    rows[[0, 1, 2], [0, 0, 1]], lower[:8], upper[5:8] = 1, [-1] * 5 + [0.2, 0.6, 3], [0.2, 0.6, 3]
    with jax.enable_x64():
        step, _ = solve(program._replace(rows=rows, lower=lower, upper=upper))
    np.testing.assert_allclose(np.asarray(step)[:2], [0.4, 1], atol=5e-3)


@pytest.mark.parametrize("seed", range(10))
def test_a_projection_is_the_nearest_point(seed):
    rng = np.random.default_rng(seed)
    matrix, points = rng.normal(size=(3, 7)), rng.random((7, 4))
    planes, box = (
        Planes(matrix, matrix @ rng.random(7) ** 4),
        Box(np.zeros((7, 1)), np.ones((7, 1))),
    )
    with jax.enable_x64():
        found = np.asarray(jax.jit(projected)(planes, box, points))
    on_planes = LinearConstraint(matrix, planes.levels, planes.levels)
    for start, point in zip(points.T, found.T, strict=True):
        distance = functools.partial(lambda x, start: ((x - start) ** 2).sum(), start=start)
        nearest = scipy.optimize.minimize(
            distance, start, bounds=[(0, 1)] * 7, constraints=on_planes, tol=1e-13
        )
        np.testing.assert_allclose(point, nearest.x, atol=1e-5)
    np.testing.assert_allclose(matrix @ found - planes.levels[:, None], 0, atol=1e-13)


@pytest.mark.parametrize("policy", ["pso", "aio"])
def test_weights_sum_to_one_at_every_point_of_any_policy(policy):
    seen, aim = [], np.array([0.7, 0.5, -0.2, 0.1])
    twice = LinearConstraint([[1] * 4, [2] * 4], [1, 2], [1, 2])

    def distance(x):
        seen.append(x)
        return ((x - aim) ** 2).sum()

    result = jaxswarm.minimize(
        distance, [(0, 1)] * 4, constraints=twice, policy=policy, jit=False, max_evals=1500
    )
    np.testing.assert_allclose(np.sum(seen, 1), 1, 1e-13)
    np.testing.assert_allclose(result.x, [0.6, 0.4, 0, 0], atol=0.02)


def cost(x, *_):
    return x[0] * x[3] * x[:3].sum() + x[2]


def rules(x, unit, least):
    """Problem 71 of Hock and Schittkowski, with a repeat and 300 constraints that are slack."""
    slack = x[0] * np.linspace(0, 1, 300) - 6
    return {"product": unit * (least - x.prod()), "again": least - x.prod(), "slack": slack}


SPHERE = NonlinearConstraint(lambda x: (x * x).sum(), 40, 40)


def design(unit=1.0, least=25.0, **options):
    options = {"policy": SQP, "max_evals": 500, "equality_tolerance": 1e-10} | options
    return jaxswarm.minimize(
        cost, [(1, 5)] * 4, args=(unit, least), constraints=[rules, SPHERE], **options
    )


@pytest.mark.parametrize("jit", [True, False])
def test_the_descent_ends_feasible_on_the_optimum_and_gives_each_value(jit):
    result = design(jit=jit)
    assert (result.success, result.worst_constraint) == (True, -1)
    assert result.fun == pytest.approx(17.0140173, rel=1e-8)
    named, sphere = result.constraints
    assert sphere == pytest.approx(40, abs=1e-10)
    assert -1e-6 < named["product"] <= 0
    np.testing.assert_allclose(named["slack"], rules(result.x, 1, 25)["slack"])


def test_a_constraints_units_change_nothing():
    plain, scaled = design(max_evals=60), design(unit=2.0**70, max_evals=60)
    np.testing.assert_allclose(scaled.x, plain.x, 1e-9)


def test_an_infeasible_result_names_the_worst():
    result = design(least=700.0, unit=1e-9)
    assert result.status == Status.INFEASIBLE
    named, sphere = result.constraints
    assert result.violation == pytest.approx(
        named["product"] + named["again"] + max(abs(sphere - 40) - 1e-10, 0)
    )
    assert f"The worst is constraints[0]['again'] = {named['again']:.6g}" in result.message or (
        f"['product'] = {named['product']:.6g}" in result.message
    )


@pytest.mark.parametrize("jit", [True, False])
def test_keep_feasible_shields_the_objective(jit):
    def barrier(x):
        return -math.log(x[0]) - math.log(x[1]) - math.log(1 - x[0] - x[1])

    def called_back(x):
        return jax.pure_callback(
            lambda x: np.float64(barrier(x)), x[0], x, vmap_method="sequential"
        )

    inside = LinearConstraint([1, 1], 0, 0.5, keep_feasible=True)
    options = {"constraints": inside, "jit": jit, "policy": SQP, "max_evals": 300}
    result = jaxswarm.minimize(called_back if jit else barrier, [(0.01, 1)] * 2, **options)
    assert result.fun == pytest.approx(5 * math.log(2), abs=1e-6)
    assert result.n_nonfinite == 0


def test_ask_and_tell_take_equalities(tmp_path):
    state = jaxswarm.init([(-2, 2)] * 2, constrained=True, policy=SQP, max_evals=150)
    while not state.done:
        x, state = jaxswarm.ask(state)
        state = jaxswarm.tell(
            state, x.sum(1), constraints=-0.5 - x[:, 0], equalities=1e-9 * ((x**2).sum(1) - 1)
        )
        if jaxswarm.result(state).nit == 9:
            jaxswarm.save_state(state, tmp_path / "state")
            state = jaxswarm.load_state(tmp_path / "state")
    np.testing.assert_allclose(jaxswarm.result(state).x, [-0.5, -(0.75**0.5)], atol=1e-3)
    with pytest.raises(ValueError, match="1 constraints and 1 equalities"):
        jaxswarm.tell(jaxswarm.ask(state)[1], np.zeros(0), constraints=np.zeros(0))


@pytest.mark.parametrize("move", ["sqp", "exchange"])
def test_assignments_match_enumeration(move):
    costs = np.random.default_rng(0).integers(1, 100, (6, 5, 5)).astype(float)
    once = NonlinearConstraint(lambda x: jnp.concatenate([x.sum(0), x.sum(1)]), 1, 1)
    options = {
        "integrality": True,
        "constraints": once,
        "policy": alone(move),
        "max_evals": 4000 if move == "exchange" else 200,
    }
    box = jaxswarm.Bounds(0, np.ones((5, 5)))
    found = jaxswarm.minimize_batch(
        lambda x, c: (c * x).sum(), box, args=(costs,), in_axes=0, **options
    )
    orders = list(itertools.permutations(range(5)))
    assert found.success.all()
    np.testing.assert_array_equal(found.fun, costs[:, range(5), orders].sum(-1).min(-1))


def test_no_exchange_rounds_to_nothing_and_a_knapsack_is_packed_as_by_milp():
    rng, steps = np.random.default_rng(0), []
    weight = rng.integers(100, 1000, 24).astype(float)
    worth, room = weight * rng.uniform(0.3, 0.5, 24), LinearConstraint(weight, -np.inf, 5000)

    def loss(x):
        steps.append(x)
        return -x @ worth

    options = {"integrality": True, "constraints": room, "jit": False, "vectorized": True}
    result = jaxswarm.minimize(
        loss, [(0, 1)] * 24, policy=alone("exchange"), max_evals=5000, **options
    )
    assert (
        result.fun
        <= 0.995 * scipy.optimize.milp(-worth, integrality=1, bounds=(0, 1), constraints=room).fun
    )
    assert all(len(np.unique(points, axis=0)) == len(points) for points in steps[4:])


def test_a_bowl_with_an_integer_and_an_equality_at_default_settings():
    options = {"integrality": [1, 0, 0, 0], "constraints": LinearConstraint([0, 1, 1, 0], 1, 1)}
    found = jaxswarm.minimize_batch(
        lambda x: ((x - 0.7) ** 2).sum(), [(-5, 5)] * 4, runs=20, **options
    )
    assert found.success.all()
    np.testing.assert_allclose(found.fun, 0.17, 1e-6)
