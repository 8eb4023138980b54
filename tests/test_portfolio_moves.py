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
from jaxswarm.moves import MOVES, cloud_rates, curvature, flock
from jaxswarm.moves.cloud import Cloud, Clouds, orthogonal
from jaxswarm.moves.decades import Stretch

D, N = 5, 8
BOX = Box(np.full((D, 1), -5.0), np.full((D, 1), 5.0))


@pytest.fixture(autouse=True)
def float64():
    with jax.enable_x64(True):
        yield


def search_at(best_x, best=np.inf, n_points=N):
    counts = jnp.int32(0), jnp.int32(1000)
    best = Score(jnp.float64(best))
    return Search(BOX, Stream.from_words(0, 1), best_x, best, *counts, n_points=n_points)


def told(proposal, fun):
    points = BOX.confine(proposal.points)
    return Feedback(points, jnp.ones(points.shape[1], bool), Score(fun(points)), tags=proposal.tags)


def squares(points):
    return (points**2).sum(0)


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
def test_cloud_weights_favour_the_better_half_and_keep_the_matrix_positive(dimension, size):
    weights, rates = cloud_rates.weights_and_rates(dimension, size)
    assert (np.diff(weights) <= 0).all()
    assert weights[: size // 2].sum() == pytest.approx(1)
    kept = 1 - (rates.c_1 + rates.c_mu * weights.sum()) / 2
    assert kept + dimension * rates.c_mu / 2 * weights[size // 2 :].sum() >= 0


def cloud_about(centre, sigma, swarms):
    search = search_at(centre)
    cloud = Cloud.waiting(search).restarted(
        search, centre, jnp.float64(sigma), Stretch.none(search.box)
    )
    return Clouds(cloud.replace(swarms=jnp.int32(swarms)), cloud, jnp.bool_(False))


def maes_generation(mean, sigma, matrix, path, z, values):
    """MA-ES with Hansen's (2016) defaults, twice his rank-mu rate and 1.3 times his step rate."""
    n, size = z.shape
    raw = np.log((size + 1) / 2 / np.arange(1, size + 1))
    good, bad = raw[raw > 0], raw[raw <= 0]
    mu, mu_minus = good.sum() ** 2 / (good @ good), bad.sum() ** 2 / (bad @ bad)
    c_1 = 2 / ((n + 1.3) ** 2 + mu)
    c_mu = min(1 - c_1, 4 * (0.25 + mu + 1 / mu - 2) / ((n + 2) ** 2 + mu))
    c_s = (mu + 2) / (n + mu + 5)
    d_s = 1 + 2 * max(0, np.sqrt((mu - 1) / (n + 1)) - 1) + c_s
    limit = min(1 + c_1 / c_mu, 1 + 2 * mu_minus / (mu + 2), 2 * (1 - c_1 - c_mu) / (n * c_mu))
    weights = np.r_[good / good.sum(), -limit * bad / bad.sum()]
    z = z[:, np.argsort(values)]
    shift = z @ np.maximum(weights, 0)
    # On a slope the better half holds one of each mirrored pair, so its draws are independent.
    path = (1 - c_s) * path + np.sqrt(c_s * (2 - c_s) * mu) * shift
    scatter = (z * np.where(weights < 0, weights * n / (z * z).sum(0), weights)) @ z.T
    eye = np.eye(n)
    change = c_1 * (np.outer(path, path) - eye) + c_mu * (scatter - weights.sum() * eye)
    length = np.sqrt(n) * (1 - 1 / (4 * n) + 1 / (21 * n * n))
    growth = np.exp(1.3 * c_s / d_s * (np.linalg.norm(path) / length - 1))
    return mean + sigma * matrix @ shift, sigma * growth, matrix @ (eye + change / 2), path


@pytest.mark.parametrize("swarms", [1, 3])
def test_three_generations_of_the_cloud_match_numpy(swarms):
    move, search, slope = MOVES["medium cloud"], search_at(np.zeros((D, 1))), np.arange(1.0, D + 1)
    clouds, tell = cloud_about(search.best_x, 0.001, swarms), jax.jit(move.tell)
    mean, sigma, matrix, path = np.zeros(D), 0.01, np.eye(D), np.zeros(D)
    for generation in range(3):
        points = []
        for swarm in range(swarms):
            now = search.replace(stream=search.stream.fold(generation, swarm))
            proposal = move.ask(clouds, now)
            points.append(proposal.points)
            clouds = tell(clouds, told(proposal, lambda x: slope @ x), now)
        points = np.concatenate(points, 1)
        z = np.linalg.solve(sigma * matrix, points - mean[:, None])
        mean, sigma, matrix, path = maes_generation(mean, sigma, matrix, path, z, slope @ points)
        cloud = clouds.current
        np.testing.assert_allclose(cloud.mean[:, 0], mean, atol=1e-8)
        np.testing.assert_allclose(10 * cloud.sigma * cloud.matrix, sigma * matrix, atol=1e-8)
    assert sigma > 0.01  # Steps grow on a slope.


@given(st.lists(st.floats(-5, 5), min_size=D, max_size=D), st.floats(0, 3))
def test_a_cloud_starts_on_its_centre_and_never_leaves_the_box(centre, sigma):
    search, ask = search_at(np.array(centre)[:, None]), MOVES["small cloud"].ask
    assert (abs(ask(cloud_about(search.best_x, sigma, 1), search).points) <= 5).all()
    still = ask(cloud_about(search.best_x, 0, 1), search).points
    np.testing.assert_allclose(still, np.tile(search.best_x, N), atol=1e-12)


@pytest.mark.parametrize(("generation", "swarms"), [(0, 8), (9, 8), (10, 1)])
def test_only_a_young_cloud_takes_larger_generations(generation, swarms):
    search = search_at(np.zeros((D, 1)))
    small = cloud_about(search.best_x, 0.1, 1)
    small = small.replace(current=small.current.replace(generation=jnp.int32(generation)))
    others = {"flock": MOVES["differential"].init(search)}
    assert MOVES["large cloud"].enter(small, search, others).current.swarms == swarms


def test_two_wide_restarts_in_three_are_about_the_best_point():
    search, move = search_at(np.full((D, 1), 3.0), 1.0), MOVES["small cloud"]
    ended = cloud_about(-search.best_x, 0, 1)
    ended = ended.replace(current=ended.current.replace(finished=jnp.bool_(True)))

    def centre(index):
        now = search.replace(stream=search.stream.fold(index))
        clouds = move.enter(ended, now, {"flock": MOVES["differential"].init(search)})
        return move.ask(clouds.replace(current=clouds.current.replace(sigma=0.0)), now).points[:, 0]

    returned = np.isclose(jax.jit(jax.vmap(centre))(jnp.arange(1000)), 3).all(1)
    assert returned.mean() == pytest.approx(2 / 3, abs=0.05)


@pytest.mark.parametrize("shape", [(2, 4), (10, 6), (12, 20)])
def test_orthogonal_draws_are_those_of_qr_at_their_own_lengths(shape):
    z, count = np.random.default_rng(0).normal(size=shape), min(*shape, 8)
    axes, triangle = np.linalg.qr(z[:, :count])
    turned = axes * np.sign(np.diag(triangle)) * np.linalg.norm(z[:, :count], axis=0)
    np.testing.assert_allclose(orthogonal(z), np.c_[turned, z[:, count:]], atol=1e-12)


def test_probes_change_one_coordinate_each_and_merge_the_winners():
    start, move = np.full((D, 1), 4.0), MOVES["probes"]
    search = search_at(start, (start**2).sum(), 2 * D)
    probes = move.init(search)
    feedback = told(move.ask(probes, search), squares)
    points, values = np.asarray(feedback.points), feedback.score.value
    np.testing.assert_array_equal(points != start, np.tile(np.eye(D, dtype=bool), 2))

    after = search.replace(best_x=points[:, [values.argmin()]], best=Score(values.min()))
    merger = np.take_along_axis(points, abs(points).argmin(1)[:, None], 1)
    assert (merger != start).sum() > 1
    following = move.ask(move.tell(probes, feedback, after), after)
    np.testing.assert_array_equal(following.points[:, :1], merger)


def test_the_flock_keeps_only_trials_that_are_no_worse():
    search, move = search_at(np.zeros((D, 1))), MOVES["differential"]
    members, tell = move.init(search), jax.jit(move.tell)
    for _ in range(flock.SWARMS):
        members = tell(members, told(move.ask(members, search), squares), search)
    before, proposal = np.asarray(members.best_x), move.ask(members, search)
    trials = np.asarray(proposal.points)
    assert (abs(trials) <= 5).all()
    assert (trials != before[:, :N]).any(0).all()

    better = squares(trials) <= squares(before[:, :N])
    assert 0 < better.sum() < N
    expected = np.concatenate([np.where(better, trials, before[:, :N]), before[:, N:]], 1)
    np.testing.assert_array_equal(tell(members, told(proposal, squares), search).best_x, expected)
