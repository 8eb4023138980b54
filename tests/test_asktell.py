import collections

import jax
import numpy as np
import pytest
from trials import BOX, CENTRE, START, D, assert_same, bowl, search_python, sized

import jaxswarm
from jaxswarm import Bounds, Status

PSO = sized("pso")
Pair = collections.namedtuple("Pair", "left right")


def fresh(max_evals=100, bounds=BOX, **options):
    return jaxswarm.init(bounds, policy=PSO, max_evals=max_evals, **{"x0": START} | options)


def finish(state, fun=bowl):
    while not state.done:
        points, state = jaxswarm.ask(state)
        state = jaxswarm.tell(state, fun(points))
    return jaxswarm.result(state)


def test_a_loop_of_ask_and_tell_is_minimize():
    ours, theirs = finish(fresh(101)), search_python(PSO, bowl, max_evals=101)
    np.testing.assert_allclose(ours.x, theirs.x, rtol=1e-12)
    assert (ours.nfev, ours.nit, ours.status) == (101, theirs.nit, Status.MAX_EVALS)


def test_only_live_points_come_back_in_float64_and_asking_again_repeats_them():
    points, state = jaxswarm.ask(fresh(3))
    assert (points.shape, points.dtype) == ((3, D), np.float64)
    np.testing.assert_array_equal(jaxswarm.ask(state)[0], points)
    assert jaxswarm.ask(jaxswarm.tell(state, [1, 2, 3]))[0].shape == (0, D)


def test_a_result_can_be_read_at_any_time():
    state = fresh()
    before = jaxswarm.result(state)
    assert (before.success, before.nfev, before.status) == (False, 0, Status.RUNNING)
    points, state = jaxswarm.ask(state)
    values = [None, *bowl(points[1:])]
    during = jaxswarm.result(jaxswarm.tell(state, values))
    assert (during.fun, during.n_nonfinite) == (min(values[1:]), 1)


def test_changing_the_points_does_not_change_the_search():
    def careless(points):
        points -= CENTRE
        return (points**2).sum(1)

    assert_same(finish(fresh(), careless), finish(fresh()))


def test_misuse_is_refused():
    unasked = fresh()
    points, state = jaxswarm.ask(unasked)
    values = bowl(points)
    for wrong in (values[1:], values[:, None], 1.0):
        with pytest.raises(ValueError, match=rf"values must have shape \({len(points)},\)"):
            jaxswarm.tell(state, wrong)
    for stale in (unasked, jaxswarm.tell(state, values)):
        with pytest.raises(ValueError, match="state that ask returned"):
            jaxswarm.tell(stale, values)
    with pytest.raises(ValueError, match="constrained=True"):
        jaxswarm.tell(state, values, constraints=values)
    with pytest.raises(TypeError, match="state must come from"):
        jaxswarm.tell(values, state)


def test_constraints_are_told_with_the_values():
    state = fresh(3_000, constrained=True)
    while not state.done:
        points, state = jaxswarm.ask(state)
        state = jaxswarm.tell(state, bowl(points), constraints=points[:, :2] - [1, 9])
    np.testing.assert_allclose(jaxswarm.result(state).x, [1, *CENTRE[1:]], atol=0.02)


def test_a_float64_state_that_enters_jit_stays_within_its_bounds():
    @jax.jit
    def step(state):
        points, state = jaxswarm.ask(state)
        return points, jaxswarm.tell(state, -points.sum(1))

    state = fresh(1_000, [(-0.1, 0.1)] * D, x0=np.full(D, 0.1))  # float32 rounds 0.1 up.
    for _ in range(10):
        points, state = step(state)
        assert 0.1 - 1e-7 < abs(np.asarray(points, np.float64)).max() <= 0.1
    far = step(fresh(1_000, BOX + 1e9, x0=START + 1e9))[1]
    assert jaxswarm.result(far).status == Status.INVALID_INPUT


def test_a_state_saved_between_ask_and_tell_goes_on_unchanged(tmp_path):
    state = fresh()
    while not state.done:
        points, state = jaxswarm.ask(state)
        jaxswarm.save_state(state, tmp_path / "state")
        state = jaxswarm.tell(jaxswarm.load_state(tmp_path / "state"), bowl(points))
    assert_same(jaxswarm.result(state), finish(fresh()))


def test_a_saved_state_keeps_names_masks_and_history(tmp_path):
    bounds = {"n": (1, 9), "mix": {"shares": ([0, 0], [1, 1])}}
    state = fresh(100, bounds, x0=None, integrality={"n": True}, history=5)
    jaxswarm.save_state(state, tmp_path / "state")
    assert_same(jaxswarm.load_state(tmp_path / "state"), state)


def test_bounds_of_the_users_own_class_are_given_again(tmp_path):
    bounds = Bounds(Pair(0, 0), Pair(1, 2))
    state = fresh(100, bounds, x0=None)
    jaxswarm.save_state(state, tmp_path / "state")
    with pytest.raises(ValueError, match="pass bounds= again"):
        jaxswarm.load_state(tmp_path / "state")
    assert_same(jaxswarm.load_state(tmp_path / "state", bounds), state)
