"""The portfolio's moves, each against an independent reference or on its own kind of problem."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

from jaxswarm.core.box import Box
from jaxswarm.core.policy import Feedback, Search
from jaxswarm.core.score import Score
from jaxswarm.core.stream import Stream
from jaxswarm.policies.portfolio import cloud, curvature, flock, probes

D, N = 5, 8
BOX = Box(np.full((D, 1), -5.0), np.full((D, 1), 5.0))


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def search_at(best_x, best=np.inf):
    counts = jnp.int32(0), jnp.int32(1000)
    return Search(BOX, Stream.from_words(0, 1), best_x, Score(jnp.float64(best)), *counts)


def told(points, values):
    return Feedback(points, jnp.ones(points.shape[1], bool), Score(jnp.asarray(values)))


def pairs(count, dimension):
    rng = np.random.default_rng(0)
    root = rng.normal(size=(dimension, dimension))
    steps = rng.normal(size=(count, dimension))
    return steps, steps @ (root @ root.T + np.eye(dimension))


def test_dense_curvature_is_bfgs_scaled_up_when_too_small():
    estimate, expected = curvature.blank(D, float), np.eye(D)
    for i, (step, change) in enumerate(zip(*pairs(6, D), strict=True)):
        estimate = estimate.updated(step, change, i == 0)
        ratio = change @ expected @ change / (step @ change)
        expected /= ratio if i == 0 else min(ratio, 1)
        left = np.eye(D) - np.outer(step, change) / (step @ change)
        expected = left @ expected @ left.T + np.outer(step, step) / (step @ change)
        np.testing.assert_allclose(estimate.inverse, expected, rtol=1e-9)
        np.testing.assert_allclose(estimate.times(change), step, rtol=1e-9)


def test_limited_curvature_matches_scipy():
    dimension = curvature.MOST_DENSE + 1
    steps, changes = pairs(12, dimension)
    estimate = curvature.blank(dimension, float)
    for i, pair in enumerate(zip(steps, changes, strict=True)):
        estimate = estimate.updated(*pair, i == 0)
    # SciPy starts from the identity, so the changes carry our initial scale.
    scale = steps[-1] @ changes[-1] / (changes[-1] @ changes[-1])
    reference = scipy.optimize.LbfgsInvHessProduct(steps[-10:], scale * changes[-10:])
    vector = np.linspace(-1, 1, dimension)
    np.testing.assert_allclose(estimate.times(vector), scale * (reference @ vector), rtol=1e-8)


@given(st.integers(1, 300), st.integers(2, 500))
def test_cloud_weights_favour_the_better_half_and_keep_the_shape_positive(dimension, size):
    weights, rates = cloud.weights_and_rates(dimension, size)
    assert (np.diff(weights) <= 0).all()
    assert weights[: size // 2].sum() == pytest.approx(1)
    assert rates["keep_shape"] + dimension * rates["rank_mu"] * weights[size // 2 :].sum() >= 0


@pytest.mark.parametrize("batches", [1, 3])
def test_a_generation_of_the_cloud_matches_numpy(batches):
    search = search_at(np.zeros((D, 1)))
    state = cloud.restart(cloud.init(search, N), search, search.best_x, jnp.float64(0.01))
    state, points, tell = cloud.thin(state, batches), [], jax.jit(cloud.tell)
    slope = np.arange(1.0, D + 1)
    for batch in range(batches):
        now = search.replace(stream=search.stream.fold(batch))
        points.append(np.asarray(cloud.ask(state, now, N)))
        np.testing.assert_array_equal(points[-1][:, : N // 2], -points[-1][:, N // 2 :])
        state = tell(state, told(points[-1], slope @ points[-1]), now)

    z = np.concatenate(points, 1) / 0.1
    weights, rates = cloud.weights_and_rates(D, N * batches)
    z = z[:, np.argsort(slope @ z)]
    shift = z @ np.maximum(weights, 0)
    np.testing.assert_allclose(state.mean[:, 0], 0.1 * shift, atol=1e-7)  # Draws are float32.
    # On a slope the better half holds one of each mirrored pair.
    path = rates["into_path"] * shift / np.linalg.norm(np.maximum(weights, 0))
    weights = np.where(weights < 0, weights * D / (z * z).sum(0), weights)
    shape = rates["keep_shape"] * np.eye(D) + rates["rank_one"] * np.outer(path, path)
    shape += rates["rank_mu"] * (z * weights) @ z.T
    np.testing.assert_allclose(state.shape, shape * D**0.5 / np.linalg.norm(shape), atol=1e-6)


@given(st.lists(st.floats(-5, 5), min_size=D, max_size=D), st.floats(0, 3))
def test_a_cloud_starts_on_its_centre_and_never_leaves_the_box(centre, step):
    search = search_at(np.array(centre)[:, None])
    state = cloud.restart(cloud.init(search, N), search, search.best_x, step)
    assert (abs(cloud.ask(state, search, N)) <= 5).all()
    still = cloud.ask(state.replace(step=0.0), search, N)
    np.testing.assert_allclose(still, np.tile(search.best_x, N), atol=1e-12)


def test_probes_change_one_coordinate_each_and_merge_the_winners():
    start = np.full((D, 1), 4.0)
    search = search_at(start, (start**2).sum())
    state = probes.init(search)
    points = np.asarray(BOX.confine(probes.ask(state, search, 2 * D)))
    np.testing.assert_array_equal(points != start, np.tile(np.eye(D, dtype=bool), 2))

    values = (points**2).sum(0)
    after = search.replace(best_x=points[:, [values.argmin()]], best=Score(values.min()))
    state = probes.tell(state, told(points, values), after)
    merger = np.take_along_axis(points, abs(points).argmin(1)[:, None], 1)
    assert (merger != start).sum() > 1
    np.testing.assert_array_equal(probes.ask(state, after, 2 * D)[:, :1], merger)


def test_the_flock_keeps_only_trials_that_are_no_worse():
    search = search_at(np.zeros((D, 1)))
    state, tell = flock.init(search, N, dynamic=False), jax.jit(flock.tell)
    for _ in range(flock.SWARMS):
        points = flock.ask_scattered(state, search)
        state = tell(state, told(points, (points**2).sum(0)), search, False)
    before = np.asarray(state.members.best_x)
    trials = np.asarray(flock.ask_differential(state, search))
    assert (abs(trials) <= 5).all()
    assert (trials != before[:, :N]).any(0).all()

    state = tell(state, told(trials, (trials**2).sum(0)), search, True)
    better = (trials**2).sum(0) <= (before[:, :N] ** 2).sum(0)
    assert 0 < better.sum() < N
    expected = np.concatenate([np.where(better, trials, before[:, :N]), before[:, N:]], 1)
    np.testing.assert_array_equal(state.members.best_x, expected)
