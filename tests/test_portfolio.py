"""The portfolio whole: every move can search alone, and the controller earns its place."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from trials import alone

import jaxswarm
from jaxswarm import Portfolio
from jaxswarm.learning.families import Kind, draw_task
from jaxswarm.moves import MOVES
from jaxswarm.running import loop

D = 6
BOX = [(-5, 5)] * D
CENTRE = np.linspace(-3, 4, D)
TURN = np.linalg.qr(np.random.default_rng(0).normal(size=(D, D)))[0]
BOWL, NARROW, WELLS, STEPS, SPOILT, RIDGE = range(6)


class Forced(Portfolio):
    """One compiled program for whichever move is asked for."""

    move: int = 0

    def pick(self, observation, search):
        return jnp.int32(self.move)


def landscape(x, kind):
    y = x - CENTRE
    bowl = (y * y).sum()
    return jax.lax.switch(
        kind,
        [
            lambda: bowl,
            lambda: ((np.logspace(0, 3, D) * (TURN @ y)) ** 2).sum(),
            lambda: bowl + 20 * (jnp.sin(np.pi * y) ** 2).sum(),
            lambda: jax.lax.stop_gradient(bowl),
            lambda: bowl + jnp.sqrt(0 * bowl),  # The value is right and the gradient NaN.
            lambda: jax.lax.stop_gradient(1 + bowl + 100 * abs(TURN @ y)[1:].sum()) - 1,
        ],
    )


def search(move, kind):
    policy = Forced(moves=tuple(MOVES), move=list(MOVES).index(move))
    options = {"args": (np.int32(kind),), "max_evals": 20_000, "target": 1e-8}
    return jaxswarm.minimize(landscape, BOX, policy=policy, **options)


@pytest.mark.parametrize(
    ("move", "kind", "budget"),
    [
        *[(move, BOWL, 10_000) for move in ("global", "ring", "dynamic")],
        ("differential", NARROW, 12_000),
        ("small cloud", NARROW, 2500),
        ("medium cloud", NARROW, 4000),
        ("slow cloud", NARROW, 6000),
        ("large cloud", NARROW, 8000),
        ("small local cloud", NARROW, 2500),
        ("medium local cloud", NARROW, 4000),
        ("probes", WELLS, 12_000),
        ("descent", NARROW, 150),
        ("multistart", NARROW, 150),
        ("hops", WELLS, 4000),
    ],
)
def test_each_move_alone_solves_its_kind_of_problem(move, kind, budget):
    result = search(move, kind)
    assert result.fun <= 1e-8
    assert result.nfev <= budget
    assert (result.njev > 0) == (move in ("descent", "multistart", "hops"))


@pytest.mark.parametrize("kind", [STEPS, SPOILT])
def test_a_zero_or_nan_gradient_gives_way_to_differences(kind):
    result = search("descent", kind)
    assert result.fun <= 1e-8
    assert result.nfev < 120
    assert result.njev <= 2


def test_a_descent_runs_along_a_ridge_by_differences():
    """SciPy's BFGS stops at the first kinks."""
    kind, start = np.int32(RIDGE), np.zeros(D)
    with jax.enable_x64():
        theirs = scipy.optimize.minimize(jax.jit(landscape), start, (kind,), "BFGS")
    policy = Forced(moves=tuple(MOVES), move=list(MOVES).index("descent"))
    ours = jaxswarm.minimize(landscape, BOX, args=(kind,), policy=policy, max_evals=1500, target=0)
    assert ours.fun < 1e-3 < theirs.fun


@pytest.mark.parametrize("seed", range(3))
def test_the_first_start_is_the_best_point_and_each_step_costs_a_slope_and_one_trial(seed):
    def raised(x):
        return 100 + ((x - CENTRE) ** 2 * np.linspace(1, 2, D)).sum()

    options = {"policy": alone("multistart"), "gradient": False, "record": True, "seed": seed}
    seen = jaxswarm.minimize(raised, BOX, max_evals=1500, **options).evaluations
    opening = (seen.move != "multistart").sum()
    x, values = seen.x[opening:], seen.fun[opening:]
    np.testing.assert_allclose(x[0], seen.x[seen.fun[:opening].argmin()])
    steps = values[:: D + 1][:5]
    assert (np.diff(steps) < -1e-4).all()
    # Once it has converged, it only looks again with central differences before it starts anew.
    converged = np.argmax(values < 100 + 1e-12)
    assert 0 < np.argmax(values[converged:] > 101) <= 2 * (D + 1) + 2 * (2 * D + 1)


def test_a_descent_takes_up_the_shape_that_a_cloud_has_learned():
    def evaluations(*schedule):
        policy = Portfolio(moves=schedule[-2:], controller="schedule", schedule=schedule)
        options = {"args": (np.int32(NARROW),), "gradient": False, "target": 1e-12, "record": True}
        found = jaxswarm.minimize(landscape, BOX, policy=policy, max_evals=2000, **options)
        assert found.fun <= 1e-12
        return (found.evaluations.move == "descent").sum()

    assert evaluations("small cloud", "descent") < 0.7 * evaluations("probes", "descent")


def test_a_thousand_dimensions_need_no_square_matrix():
    weights = np.linspace(1, 100, 1000, dtype=np.float32)
    bounds = [(-5, 5)] * 1000
    result = jaxswarm.minimize(lambda x: weights @ (x - 1) ** 2, bounds, max_evals=5000)
    assert result.fun < 1e-6
    state = jax.eval_shape(lambda: jaxswarm.init(bounds, max_evals=5000))
    assert sum(leaf.size for leaf in jax.tree.leaves(state.memory)) < 1000**2


@pytest.mark.slow
def test_the_trained_controller_beats_untrained_weights_on_a_short_budget():
    task = draw_task(np.random.default_rng(2026), Kind("landscape", D, 1), 400, 200 * D)

    def decades(policy):
        options = {"args": task.args, "in_axes": task.in_axes, "policy": policy}
        errors = jaxswarm.minimize_batch(task.fun, task.bounds, **options, **task.options).fun
        return np.log10(np.maximum(np.asarray(errors), 1e-8))

    trained = jaxswarm.load_policy("portfolio")
    gain = decades(trained.replace(params=None)) - decades(trained)
    assert gain.mean() > 3 * gain.std() / len(gain) ** 0.5


@pytest.mark.parametrize(
    "shown",
    [
        {"residuals"},
        {"dear"},
        {"constraints", "each constraint", "integers", "many integers"},
        {"constraints", "each constraint", "equalities", "dear"},
    ],
)
def test_nothing_overrules_the_network(shown):
    trained = jaxswarm.load_policy("portfolio")
    params = jax.tree.map(np.array, trained.params)
    params[max(params)]["bias"][trained.outputs.index("probes")] = 1e3
    state = jaxswarm.init(BOX, policy="pso", max_evals=50_000, dtype=jnp.float32)
    search = loop.view(*jax.device_put((state.setup, state.run)), 0)
    search = search.replace(shows=frozenset({"few variables", *shown}), wants_agreement=True)
    move = trained.replace(params=params).pick(jnp.ones(len(trained.inputs)), search)
    assert trained.choices[move] == "probes"


def test_a_smooth_problem_is_solved_early_in_its_budget():
    options = {"args": (np.int32(NARROW),), "gradient": False, "target": 1e-8, "runs": 10}
    result = jaxswarm.minimize_batch(landscape, BOX, max_evals=5000 * D, **options)
    assert np.median(result.nfev) < 1000


def test_minima_of_the_very_same_value_are_all_listed_with_the_best_point_first():
    def himmelblau(p):
        return (p[0] ** 2 + p[1] - 11) ** 2 + (p[0] + p[1] ** 2 - 7) ** 2

    found = jaxswarm.minimize_batch(himmelblau, BOX[:2], minima=4, runs=10)
    assert (np.sort(np.sign(found.minima.x) @ [1, 2]) == [-3, -1, 1, 3]).all()  # One a quadrant.
    np.testing.assert_array_equal(found.minima.x[:, 0], found.x)
    np.testing.assert_array_equal(found.minima.fun[:, 0], found.fun)
    assert found.minima.fun.max() < 1e-20


def test_a_schedule_divides_the_budget():
    moves = ("probes", "differential")
    policy = Portfolio(controller="schedule", schedule=moves)
    result = jaxswarm.minimize(jnp.sum, BOX, policy=policy, max_evals=2400, history=True)
    spent, choice = np.asarray(result.timeline.nfev), np.asarray(result.timeline.choice)
    assert {policy.choices[i] for i in choice[(spent > 100) & (spent < 1200)]} == {"probes"}
    assert {policy.choices[i] for i in choice[spent > 1350]} == {"differential"}


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"controller": "greedy"}, "controller"),
        ({"moves": ("cloud",)}, "moves"),
        ({"moves": "probes"}, "moves"),
        ({"moves": ()}, "moves"),
        ({"moves": ("probes",), "controller": "schedule"}, "schedule"),
        ({"n_particles": 2000}, "n_particles"),
    ],
)
def test_bad_settings_are_named(settings, named):
    with pytest.raises(ValueError, match=named):
        jaxswarm.minimize(jnp.sum, BOX, policy=Portfolio(**settings))


@pytest.mark.slow
def test_specialising_saves_evaluations_on_unseen_problems(monkeypatch):
    monkeypatch.setattr("jaxswarm.running.geometry._FEWEST_SEARCHES_FOR_LANES", 1000)
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "specialise.py"))
    assert example["main"](["--quick"]).low > 0
