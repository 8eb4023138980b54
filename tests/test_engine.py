"""Searches grouped by move, and in lanes, do what each would do alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import LinearConstraint
from trials import BOX, CENTRE, START, Logged, alone, assert_same, bowl

import jaxswarm
from jaxswarm import Move, Portfolio, Proposal
from jaxswarm.running import geometry, steppers, tiles


def tilted(x, shift):
    return bowl(x - shift) + jnp.sin(3 * x).sum()


def batch(**options):
    shared = {"args": (np.linspace(0, 1, 20),), "in_axes": 0, "runs": 2, "max_evals": 400}
    shared |= {"x0": START, "target": -3.0, "history": 8, "constraints": lambda x, shift: x[0] - 1}
    trained = jaxswarm.load_policy("portfolio")  # These others would only take time to compile.
    policy = trained.replace(moves=tuple(m for m in trained.moves if m not in ("sqp", "model")))
    policy = policy.replace(opening_swarms=4)  # No descent converges in the first quarter.
    return jaxswarm.minimize_batch(tilted, BOX, policy=policy, **shared | options)


@functools.cache
def one_at_a_time():
    return batch()


def assert_alike(result):
    """Rounding parts a few searches, once a descent has converged."""
    expected = one_at_a_time()
    np.testing.assert_allclose(result.history[..., :2], expected.history[..., :2], rtol=1e-6)
    same = (result.timeline.choice == expected.timeline.choice).all(-1)
    assert np.mean(same & np.isclose(result.fun, expected.fun) & (result.nit == expected.nit)) > 0.7
    assert len(np.unique(result.timeline.choice)) > 4


def test_lanes_change_only_rounding_and_pauses_and_threads_nothing(monkeypatch):
    one_at_a_time()
    monkeypatch.setattr(geometry, "_FEWEST_SEARCHES_FOR_LANES", 1)
    whole = batch()
    assert_alike(whole)
    monkeypatch.setattr(tiles, "core_count", lambda: 3)
    monkeypatch.setattr(steppers, "_FIRST_CALL_WORK", 1)
    monkeypatch.setattr(steppers, "_MOST_STEPS", 3)
    assert_same(batch(), whole)


@pytest.mark.slow
def test_the_accelerators_path_inside_jit_changes_only_rounding(monkeypatch):
    one_at_a_time()
    monkeypatch.setattr(geometry, "is_cpu", lambda device: False)
    monkeypatch.setattr(geometry, "_FEWEST_ACCELERATOR_LANES", 1)
    with jax.enable_x64(True):
        assert_alike(jax.device_get(jax.jit(lambda seed: batch(seed=seed))(0)))


@pytest.mark.slow
def test_a_fit_and_a_design_with_rows_of_their_own_run_in_lanes(monkeypatch):
    monkeypatch.setattr(geometry, "_FEWEST_SEARCHES_FOR_LANES", 1)
    tops = np.linspace(0.1, 0.4, 20)
    rows = {"bounds": [(0, tops), (-2, 2), (-3, 3)], "bounds_axes": 0}
    fits = jaxswarm.least_squares(lambda x: jnp.exp(x) - 2, policy=alone("least squares"), **rows)
    np.testing.assert_allclose(fits.x, np.c_[tops, np.full((20, 2), np.log(2))], 1e-6)
    line, options = (
        LinearConstraint([1, 1, 0], 1, 1),
        {"integrality": [0, 0, 1], "policy": alone("sqp")},
    )
    found = jaxswarm.minimize_batch(
        lambda x: ((x - 0.7) ** 2).sum(), constraints=line, **rows | options
    )
    np.testing.assert_allclose(found.x, np.c_[tops, 1 - tops, np.ones(20)], 1e-6)


class Midpoints(Move):
    """Tries points halfway from the best to the latest ones, and counts how its tags come back."""

    def archive_size(self, search):
        return 3

    def init(self, search):
        return jnp.zeros(2, jnp.int32)

    def ask(self, memory, search):
        points = (search.best_x + search.archive.points) / 2 + search.sample("jitter", 3) / 50
        return Proposal(points, tags=search.box.confine(points)[0])

    def tell(self, memory, feedback, search):
        return memory + jnp.array([1, (feedback.tags == feedback.points[0]).all()], jnp.int32)


class Fenced(Midpoints):
    needs = frozenset({"constraints"})


def told_until_done(state):
    while not state.done:
        points, state = jaxswarm.ask(state)
        state = jaxswarm.tell(state, bowl(points))
    return state


def test_a_move_of_ones_own_gets_turns_and_its_tags_and_one_that_is_not_needed_no_memory(tmp_path):
    moves = Midpoints("midpoints"), Fenced("fenced")
    policy = Portfolio(moves=moves, controller="schedule", schedule=("fenced", "midpoints"))
    starts = np.random.default_rng(0).uniform(-5, 5, (70, 4))  # More than an opening holds.
    state = told_until_done(jaxswarm.init(BOX, policy=policy, x0=starts, max_evals=670))
    assert state.memory.moves.keys() == {"flock", "midpoints"}
    assert state.memory.moves["midpoints"].tolist() == [200, 200]
    np.testing.assert_allclose(jaxswarm.result(state).x, CENTRE, atol=0.1)
    jaxswarm.save_state(state, tmp_path / "state")
    assert_same(jaxswarm.load_state(tmp_path / "state").run, state.run)


def test_trained_weights_take_a_further_move_without_changing_their_scores():
    trained = jaxswarm.load_policy("portfolio")
    extended = trained.replace(moves=(*trained.moves, Midpoints("midpoints")))
    seen = np.random.default_rng(0).normal(size=len(trained.inputs)).astype(np.float32)
    widened = extended.widened()
    further = np.ones(len(widened.inputs) - len(seen), np.float32)
    old, new = trained.distribution(seen).logits, widened.distribution(np.r_[seen, further]).logits
    allowed = np.flatnonzero(old > -1e6)
    np.testing.assert_allclose(np.diff(new[allowed]), np.diff(old[allowed]), atol=1e-4)
    assert widened.choices[-1] == "midpoints"


def test_the_archive_holds_the_latest_points_evaluated():
    policy = Portfolio(moves=(Midpoints("midpoints"),), controller="random")
    state, fun = jaxswarm.init(BOX, policy=policy, max_evals=47), Logged(bowl)
    while not state.done:
        points, state = jaxswarm.ask(state)
        state = jaxswarm.tell(state, [fun(x) for x in points])
    assert sorted(state.run.archive.score.value) == sorted(fun.values[-3:])


def test_a_move_that_proposes_too_many_points_is_named():
    policy = Portfolio(n_particles=2, moves=(Midpoints("midpoints"),), controller="random")
    with pytest.raises(ValueError, match="move 'midpoints' must propose"):
        jaxswarm.minimize(bowl, BOX, policy=policy)
