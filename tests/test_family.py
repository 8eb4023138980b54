"""The generated problems have the optima that training rewards, and training takes every kind."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize

import jaxswarm
from jaxswarm.learning.experience import gather
from jaxswarm.learning.families import KINDS, Kind, draw_budget, draw_task
from jaxswarm.learning.recipes import RECIPES
from jaxswarm.objectives.family import designs, fits, landscapes, tuning
from jaxswarm.policies import WEIGHTS

seeds = pytest.mark.parametrize("seed", range(4))


@pytest.fixture(autouse=True)
def in_float64():
    with jax.enable_x64():
        yield


@seeds
def test_no_feasible_point_of_a_design_beats_its_centre(seed):
    rng = np.random.default_rng(seed)
    design = designs.draw_design(rng, 5, 3, 2)
    points = np.r_[[design.shape.centre], rng.uniform(-1, 1, (2000, 5))]
    for index in (1, 0):
        points[:, index] -= designs.surfaces(points.T, 2)[index]
    np.testing.assert_allclose(points[0], design.shape.centre, atol=1e-15)
    values, limits = (
        np.asarray(jax.jit(jax.vmap(fun, (0, None)))(points, design))
        for fun in (designs.priced, designs.limits)
    )
    assert abs(points[0]).max() <= 1
    assert limits[0].max() == pytest.approx(0, abs=1e-9)
    assert values[0] == pytest.approx(0, abs=1e-9)
    assert (values[1:][(limits[1:] <= 0).all(1)] > 0).all()


@seeds
def test_the_deepest_well_is_inside_the_box_and_at_zero(seed):
    shape = landscapes.draw_wells(np.random.default_rng(seed), 6)
    values = jax.jit(jax.vmap(landscapes.wells, (0, None)))(shape.centres @ shape.rotation, shape)
    assert abs(shape.centres[0] @ shape.rotation).max() < 1
    assert values[0] < 1e-15
    assert values[1:].min() > 1e-7


def test_a_sharp_bowl_is_least_at_its_centre_and_its_terraces_are_level():
    rng = np.random.default_rng(0)
    at = jax.jit(jax.vmap(jax.value_and_grad(landscapes.landscape), (0, None)))
    shapes = [landscapes.draw_sharp(rng, 4) for _ in range(12)]
    assert 0 < sum(shape.terrace > 0 for shape in shapes) < 12
    for shape in shapes:
        values, slopes = at(np.r_[[shape.centre], rng.uniform(-1, 1, (50, 4))], shape)
        assert values[0] < 1e-6 < np.median(values)
        assert (slopes[1:] == 0).all() == (shape.terrace > 0)


@seeds
def test_a_chain_is_least_at_its_centre(seed):
    rng = np.random.default_rng(seed)
    shape = landscapes.draw_chain(rng, 50)
    assert landscapes.chain(shape.centre, shape) == 0
    assert landscapes.chain(shape.centre + rng.normal(0, 0.01, 50), shape) > 0


@seeds
def test_the_best_labels_centre_has_no_error(seed):
    shape = tuning.draw_tuning(np.random.default_rng(seed), 5)
    pair = shape.floors.argmin()
    count, *reals = shape.centres[pair]
    assert tuning.validation_error([*divmod(pair, 2), 10 * count, *reals], shape) < 1e-12


def test_scipy_finds_a_sum_of_squares_of_one_in_a_generated_fit():
    rng, misses = np.random.default_rng(0), jax.jit(fits.misses)
    for curve in (fits.draw_curve(rng, 4) for _ in range(3)):
        starts = 10 ** rng.uniform(-3, 0, (25, 4))
        ends = [
            scipy.optimize.least_squares(misses, x, bounds=(0, 1), args=[curve]) for x in starts
        ]
        assert 2 * min(end.cost for end in ends) == pytest.approx(1, abs=1e-3)


def test_a_kinds_budgets_are_all_small_or_all_large():
    """Otherwise it would compile twice."""
    rng = np.random.default_rng(0)
    for kind in (kind for kind in KINDS if not kind.gradient and kind.form != "curve"):
        most = min(max(100 * kind.dimension, 500), 1200)
        assert len({draw_budget(rng, kind) <= most for _ in range(300)}) == 1, kind


def test_the_recipe_starts_from_the_first_releases_scores():
    start = RECIPES["portfolio"]["policy"].exploring(True)
    old = jaxswarm.load_policy(WEIGHTS / "portfolio-0.1.safetensors").exploring(True)
    start = start.replace(moves=tuple({*start.moves, *old.moves}), schedule=old.schedule)
    seen = dict.fromkeys(start.inputs, 0) | {f"usable: {name}": 1 for name in old.moves}
    drawn = np.random.default_rng(0).uniform(-1, 1, len(old.inputs))
    seen |= dict(zip(old.inputs, drawn, strict=True)) | {"has equalities": 0, "opening": 0}
    ours, theirs = (
        policy.distribution(np.float32([seen[name] for name in policy.inputs])).probs
        for policy in (start, old)
    )
    np.testing.assert_allclose(ours[: len(theirs)], theirs, atol=1e-5)


def test_under_noise_a_rollout_is_judged_by_its_true_value():
    task = draw_task(np.random.default_rng(0), Kind("noisy", 2), 2, 600)
    noisier = (task.args[0][0], np.full(2, 1e3)), task.args[1]
    task = jaxswarm.Task(task.fun, task.bounds, noisier, task.in_axes, task.options)
    for _, rollouts in gather(jaxswarm.TopologySwitch(), [task], 4, 0):
        assert (rollouts.best[rollouts.valid] > 0).all()  # A lucky value would be far below.


SPECIALITIES = {
    "least squares": (
        lambda p, top: jnp.stack([30 * (p[0] - 2 * p[1]), p[0] - top, 0.1]),
        {"loss": "linear"},
    ),
    "sqp": (
        lambda x, least: x.sum(),
        {"constraints": lambda x, least: least - x.prod()},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("move", SPECIALITIES)
def test_training_finds_the_specialist_for_fits_and_for_designs(move):
    fun, options = SPECIALITIES[move]
    moves, rows = ("probes", move), np.linspace(2, 8, 32)
    start = jaxswarm.Portfolio(moves=moves, schedule=moves, lean=0.0)
    ppo = jaxswarm.PPO.for_policy(start, learning_rate=3e-3, critic=(16,))
    settings = {"args": (rows,), "in_axes": 0, "max_evals": 120} | options
    training = jaxswarm.train(start, fun, [(0, 10)] * 2, iterations=25, ppo=ppo, **settings)

    def share(policy):
        task = jaxswarm.Task(fun, [(0, 10)] * 2, (rows + 0.1,), 0, {"max_evals": 120} | options)
        episodes = gather(policy.widened().exploring(True), [task], 8, 1)
        return np.mean([each.action[:, 0] == policy.choices.index(move) for _, each in episodes])

    assert share(training.policy) > 0.8 > share(start.replace(params=start.initial_params(0)))
