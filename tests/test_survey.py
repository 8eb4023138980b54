"""The survey, and its Gaussian process beside scikit-learn's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from trials import alone

import jaxswarm
from jaxswarm.core.archive import Archive
from jaxswarm.core.box import Box
from jaxswarm.core.policy import Search
from jaxswarm.core.score import Score
from jaxswarm.core.stream import Stream
from jaxswarm.moves import kriging

BOX = Box(np.zeros((3, 1)), np.ones((3, 1)))
LENGTHS, NOISE = np.array([0.3, 0.5, 0.9]), 0.01


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


@jax.jit
def fitted(points, values):
    best, count = Score(values.min()), jnp.int32(len(values))
    archive = Archive.empty(128, points[:1].T, best)
    archive = archive.add(points.T, Score(values), jnp.ones(len(values), bool))
    search = Search(BOX, Stream.from_words(0, 1), points[:1].T, best, count, count, archive=archive)
    return kriging.fitted(
        search, archive.points, kriging.Scales(-2 * jnp.log(LENGTHS), jnp.log(NOISE))
    )


def readings():
    points = np.random.default_rng(0).random((30, 3))
    values = np.exp(20 * (points[:, 0] - 0.4) ** 2 + points[:, 1])
    values[:3] = np.inf  # Failures tie for the last rank.
    return points, values


def test_predictions_and_the_step_of_the_lengths_match_scikit_learn():
    points, values = readings()
    model, others = fitted(points, values), np.random.default_rng(1).random((9, 3))
    targets = scipy.stats.zscore(scipy.stats.rankdata(values)) - 0.5
    kernel = float(model.variance) * kernels.Matern(LENGTHS, nu=1.5)
    noise = float(model.variance) * (NOISE + 1e-4)
    peer = GaussianProcessRegressor(kernel, alpha=noise, optimizer=None).fit(points, targets)
    np.testing.assert_allclose(model.predict(others.T)[:2], peer.predict(others, True), atol=1e-5)

    by_log_length = peer.log_marginal_likelihood(kernel.theta, True)[1][1:]
    slope = -by_log_length / 2 + 2 * np.log(LENGTHS / (0.2 * 3**0.5))
    step = model.next_scales.relevance - model.scales.relevance
    np.testing.assert_allclose(step, np.clip(0.2 * slope, -0.5, 0.5), atol=1e-5)


def test_a_crowd_about_the_best_point_counts_once():
    points, values = readings()
    best = values.argmin()
    crowd = points[best] + 1e-4 * np.random.default_rng(1).random((90, 3))
    model = fitted(np.r_[points, crowd], np.r_[values, values[best] + np.linspace(1e-6, 1e-5, 90)])
    assert model.filled.sum() == len(points)
    np.testing.assert_array_equal(model.points[:, 0], points[best])


def test_it_learns_which_variables_matter_and_beats_random_points():
    def cliffs(x):
        return jnp.minimum(jnp.floor(40 * jnp.hypot(x[1] - 0.3, x[4] + 0.6)), 25)

    found = jaxswarm.minimize_batch(
        cliffs, [(-1, 1)] * 6, policy=alone("survey"), max_evals=60, runs=12, gradient=False
    )
    uniform = np.random.default_rng(0).uniform(-1, 1, (6, 200, 60))
    assert found.fun.mean() < cliffs(uniform).min(1).mean() / 3


def test_points_that_are_out_together_differ():
    state = jaxswarm.init([(0, 1)] * 2, policy=alone("survey").replace(n_particles=4), max_evals=40)
    while not state.done:
        points, state = jaxswarm.ask(state, 7)
        assert len(np.unique(points, axis=0)) == len(points)
        state = jaxswarm.tell(state, ((points - 0.3) ** 2).sum(1), points=points)
    assert jaxswarm.result(state).fun < 0.01


def test_under_noise_it_returns_a_point_that_is_truly_good():
    def simulate(x, *, key):
        return ((x - 0.3) ** 2).sum() + 0.2 * jax.random.normal(key)

    found = jaxswarm.minimize_batch(
        simulate, [(-1, 1)] * 2, policy=alone("survey"), max_evals=80, runs=12
    )
    assert np.median(((found.x - 0.3) ** 2).sum(1)) < 0.05
