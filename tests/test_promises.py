"""The promises of docs/reference.md, held against every shipped policy.

A policy compiles four searches here: a batch, one with every option, one under `jax.vmap`, and
the step of `jit=False`. What cannot depend on the policy is in test_promises_of_drivers.py.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import NonlinearConstraint
from trials import (
    BOX,
    BUDGET,
    CENTRE,
    POLICIES,
    D,
    Logged,
    Terrain,
    assert_same,
    bowl,
    first_points,
    landscape,
    rippled,
    search_python,
    search_rows,
    sized,
)

import jaxswarm
from jaxswarm import Bounds, Status

RUNS = 16
ROUGH = Terrain(ripple=4)


@pytest.fixture(scope="module", params=POLICIES)
def policy(request):
    return sized(request.param)


# A design with every kind of variable. float32 rounds 0.1 and 0.3 up, and 0.7 down.
DESIGN = {
    "angle": (-np.pi, np.pi),
    "count": (-2.5, 7.5),
    "fixed": (0.25, 0.25),
    "sides": ([-0.1, 0.7], [0.3, 3.0]),
}
DESIGN_START = {"angle": -2.0, "count": -2, "fixed": 0.25, "sides": [0.3, 0.7]}
SEEN = []


def remember(*leaves):
    SEEN.append([np.array(leaf, np.float64) for leaf in leaves])
    return np.zeros(np.shape(leaves[0]), np.float32)


def cost(x, limits):
    # The callback gets all columns at once, or a single point if a gradient is being taken.
    leaves = jax.lax.stop_gradient(jax.tree.leaves(x))
    zero = jax.ShapeDtypeStruct((), np.float32)
    watched = jax.pure_callback(remember, zero, *leaves, vmap_method="broadcast_all")
    return watched + cost_of(x, jnp)


def cost_of(x, xp=np):
    return (x["count"] - 5.3) ** 2 - xp.cos(x["angle"] - 3.1) + (x["sides"] ** 2).sum(-1)


def at_most_count(x, limits):
    return x["count"] - limits[0]


def sum_of_sides(x):
    return x["sides"].sum()


def search_design(policy, most_count=4.5, **options):
    SEEN.clear()
    result = jaxswarm.minimize(
        cost,
        DESIGN,
        policy=policy,
        args=(np.float32([most_count]),),
        integrality={"count": True},
        periodic={"angle": True},
        constraints=[at_most_count, NonlinearConstraint(sum_of_sides, 1.5, 1.5)],
        history=16,
        **{"max_evals": BUDGET, "x0": DESIGN_START} | options,
    )
    return jax.device_get(result)


def designs_seen():
    columns = zip(*SEEN, strict=True)
    shapes = [(-1,), (-1,), (-1,), (-1, 2)]
    return {
        name: np.concatenate([part.reshape(shape) for part in parts])
        for name, shape, parts in zip(DESIGN, shapes, columns, strict=True)
    }


def test_1_fun_is_the_value_at_x(policy):
    result = search_rows(policy, [ROUGH] * RUNS, max_evals=300)
    np.testing.assert_allclose(result.fun, rippled(result.x.astype(float)), rtol=1e-4, atol=1e-9)
    assert result.success.all()


def test_1_x_is_the_best_of_all_points_evaluated(policy):
    fun = Logged(rippled)
    result = search_python(policy, fun, max_evals=500)
    assert result.fun == min(fun.values)
    np.testing.assert_array_equal(result.x, fun.points[np.argmin(fun.values)])


def test_1_a_start_that_no_search_could_find_is_kept(policy):
    needle = np.array([0.123, -4.56, 0.789, 5.0])
    result = search_python(policy, lambda x: bowl(x) - 1e3 * (x == needle).all(), x0=needle)
    np.testing.assert_array_equal(result.x, needle)


def test_1_feasible_beats_infeasible(policy):
    # A count of 5 and sides of (0, 0.7) would cost far less.
    for seed in range(2):
        result = search_design(policy, seed=seed)
        assert result.success
        assert result.violation == 0
        assert result.x["count"] == 4
        assert abs(result.x["sides"].sum() - 1.5) <= 1.01e-4
        assert result.fun == pytest.approx(cost_of(result.x), abs=1e-5)
        assert result.history[-1] == result.fun


def test_1_without_a_feasible_point_the_least_infeasible_is_no_success(policy):
    result = search_design(policy, most_count=-4, max_evals=1_500)
    assert not result.success
    assert result.status == Status.INFEASIBLE
    assert result.x["count"] == -2
    assert result.violation == pytest.approx(2, abs=0.01)
    assert np.isinf(result.history).all()


@pytest.mark.parametrize("max_evals", [1, 3, 101])
def test_2_the_budget_is_exact(policy, max_evals):
    fun = Logged(bowl)
    assert search_python(policy, fun, max_evals=max_evals).nfev == len(fun.values) == max_evals
    batch = search_rows(policy, [ROUGH] * 2, max_evals=max_evals)
    assert batch.nfev.tolist() == [max_evals] * 2
    assert (batch.status == Status.MAX_EVALS).all()


def test_2_target_and_patience_stop_early(policy):
    reached = search_rows(policy, [Terrain()] * RUNS, target=0.1)
    assert (reached.status == Status.TARGET).all()
    assert (reached.fun <= 0.1).all()
    assert (reached.nfev < BUDGET).all()
    stalled = search_rows(policy, [Terrain(curvature=0)], patience=50)
    assert stalled.status == Status.PATIENCE
    assert 50 < stalled.nfev[0] < 50 + 2 * policy.n_points


def test_2_njev_counts_the_gradients_taken(policy):
    result = search_design(policy, max_evals=1_000)
    assert result.njev == sum(call[0].ndim == 0 for call in SEEN)
    assert result.nfev == 1_000 <= len(designs_seen()["count"])
    assert search_rows(policy, [Terrain()] * RUNS).njev.any() == policy.uses_gradient
    assert search_python(policy, bowl, max_evals=300).njev == 0


@pytest.mark.parametrize("flaw", ["gradient_is_zero", "gradient_is_nan"])
def test_2_a_useless_gradient_does_no_harm(policy, flaw):
    result = search_rows(policy, [Terrain(**{flaw: 1})] * RUNS)
    assert result.fun.max() < 1e-4
    assert not result.n_nonfinite.any()


def test_3_only_points_within_the_bounds_as_written_are_seen(policy):
    search_design(policy)
    seen = designs_seen()
    for name, (low, high) in DESIGN.items():
        assert ((low <= seen[name]) & (seen[name] <= high)).all(), name
    assert set(seen["count"]) <= set(range(-2, 8))
    assert seen["sides"][:, 0].max() > 0.3 - 1e-7  # The search does press on a wall.


@pytest.mark.parametrize("failure", [np.nan, np.inf, -np.inf])
def test_4_failures_on_a_third_of_the_box_rank_last(policy, failure):
    result = search_rows(policy, [Terrain(fails_below=-2, failure=failure)] * RUNS)
    assert 0 <= result.fun.min() <= result.fun.max() < 1e-4
    assert result.n_nonfinite.sum() >= RUNS


def test_4_failures_of_a_tenth_of_the_calls_are_counted(policy):
    rng = np.random.default_rng(0)
    fun = Logged(lambda x: np.nan if rng.random() < 0.1 else bowl(x))
    result = search_python(policy, fun)
    assert result.fun < 1e-4
    assert result.n_nonfinite == np.isnan(fun.values).sum()


def test_4_nothing_but_failures_ends_on_time_and_says_so(policy):
    fun = Logged(lambda x: np.nan)
    result = search_python(policy, fun, max_evals=300)
    assert (result.nfev, result.n_nonfinite, len(fun.points)) == (300, 300, 300)
    assert not result.success
    assert "NaN" in result.message
    assert (np.abs(fun.points) <= 5).all()
    assert len(np.unique(fun.points, axis=0)) > 100  # It keeps looking.


def test_4_a_bad_search_affects_no_other(policy):
    sound = search_rows(policy, [ROUGH] * 3)
    mixed = search_rows(policy, [ROUGH, Terrain(fails_below=np.inf), ROUGH])
    assert mixed.status.tolist() == [Status.MAX_EVALS, Status.NO_FINITE_VALUE, Status.MAX_EVALS]
    assert mixed.success.tolist() == [True, False, True]
    assert_same(*(jax.tree.map(lambda leaf: leaf[::2], result) for result in (sound, mixed)))


def test_5_a_slope_ends_exactly_in_the_corner(policy):
    result = search_rows(policy, [Terrain(curvature=0, slope=(1, -2, 0.5, -1))] * RUNS)
    np.testing.assert_array_equal(result.x, np.tile([-5, 5, -5, 5], (RUNS, 1)))


def test_5_an_optimum_just_inside_the_walls_is_found(policy):
    centre = np.array([4.99, -4.99, 4.99, 0])
    result = search_rows(policy, [Terrain(centre=centre)] * RUNS)
    assert abs(result.x - centre).max() < 0.005  # Nearer to it than to a wall.


def test_6_a_seed_repeats_and_streams_differ(policy):
    first, again, other = (
        search_rows(policy, [ROUGH] * RUNS, seed=seed, max_evals=3) for seed in (5, 5, 6)
    )
    assert_same(first, again)
    assert len(np.unique([*first.x, *other.x], axis=0)) == 2 * RUNS
    assert_same(*(search_rows(policy, [ROUGH] * 2, seed=5) for _ in range(2)))


def test_7_units_and_scale_change_nothing_but_rounding(policy):
    # Powers of two are exact, so that even a long search in float32 must repeat itself.
    unit, scale = 2.0 ** np.array([-20, 0, 6, 24]), 2.0**-30
    plain = search_rows(policy, [ROUGH] * RUNS, max_evals=600)
    terrains = [ROUGH._replace(unit=unit, scale=scale)] * RUNS
    scaled = search_rows(policy, terrains, BOX * unit[:, None], max_evals=600)
    np.testing.assert_allclose(scaled.x / unit, plain.x, atol=1e-4)


def test_7_origins_and_offsets_change_neither_the_opening_nor_the_answer(policy):
    unit, origin = np.array([0.003, 1, 70, 1e5]), np.array([1, -40, 5e3, 0])
    moved_box = BOX * unit[:, None] + origin[:, None]
    # The default's differences and its controller's view depend on how far values are from 0.
    same_for = 4 * policy.n_points if policy.uses_gradient else 120
    for seed in range(10):
        options = {"policy": policy, "seed": seed, "max_evals": 1000}
        plain = first_points(bowl, BOX, same_for, x0=np.zeros(D), **options)
        moved = first_points(
            lambda x: 37 * bowl((x - origin) / unit) - 1e4,
            moved_box,
            same_for,
            x0=origin,
            **options,
        )
        np.testing.assert_allclose((moved - origin) / unit, plain, atol=1e-6)
    terrains = [Terrain(centre=CENTRE + 64, offset=-1e4)] * RUNS
    assert abs(search_rows(policy, terrains, BOX + 64).x - 64 - CENTRE).max() < 0.01


def test_8_new_numbers_are_fresh_and_compile_nothing(policy, compilations):
    before = search_rows(policy, [Terrain()] * RUNS, max_evals=500)
    compilations.clear()
    # On an accelerator the size of a batch is a shape.
    some, one = (5, 1) if jax.default_backend() == "cpu" else (RUNS, RUNS)
    limits = {"seed": 9, "target": 1e-5, "patience": 9_999}
    moved = search_rows(policy, [Terrain(centre=-CENTRE)] * some, **limits)
    np.testing.assert_allclose(moved.x, np.tile(-CENTRE, (some, 1)), atol=0.01)
    assert (search_rows(policy, [Terrain()] * one, BOX + 10).x >= 5).all()
    changed = jax.tree.map(lambda leaf: leaf * -0.5 if np.ndim(leaf) else leaf / 2, policy)
    after = search_rows(changed, [Terrain()] * RUNS, max_evals=500)
    # A descent ends on the very same point, but by another number of steps.
    assert (after.x != before.x).any() or (after.nit != before.nit).any()
    assert compilations == []


def test_9_minimize_runs_under_jit_and_vmap_where_bad_input_gets_a_status(policy):
    @jax.jit
    @jax.vmap
    def search(upper, seed):
        options = {"policy": policy, "seed": seed, "max_evals": BUDGET}
        return jaxswarm.minimize(
            landscape, Bounds(-5, upper), args=(Terrain().arrays(),), **options
        )

    upper = np.float32([[5] * D, [0] * D, [5, 5, -6, 5], [5, np.nan, 5, 5], [5] * D])
    result = search(upper, np.int32([0, 1, 2, 3, -1]))
    np.testing.assert_allclose(result.x[:2], [CENTRE, np.minimum(CENTRE, 0)], atol=0.01)
    assert result.status.tolist() == [Status.MAX_EVALS] * 2 + [Status.INVALID_INPUT] * 3
    assert result.nfev.tolist() == [BUDGET, BUDGET, 0, 0, 0]
    assert result.success.tolist() == [True, True, False, False, False]
    assert "invalid" in result.message[2]


def test_9_ask_and_tell_trace_with_a_state_of_fixed_shape(policy):
    def step(state, _):
        points, state = jaxswarm.ask(state)
        return jaxswarm.tell(state, bowl(points)), None

    def search(seed):
        state = jaxswarm.init(BOX, policy=policy, seed=seed)
        return jaxswarm.result(jax.lax.scan(step, state, length=3)[0])

    assert jax.eval_shape(jax.vmap(search), np.arange(2, dtype=np.int32)).x.shape == (2, D)


def test_10_python_objectives_are_searched_in_float64(policy):
    def far_from_zero(x):
        assert x.dtype == np.float64
        assert jnp.asarray(x).dtype == np.float64
        return bowl(x - 1e9)

    result = search_python(policy, far_from_zero, BOX + 1e9, x0=np.full(D, 1e9))
    assert result.x.dtype == result.fun.dtype == np.float64
    np.testing.assert_allclose(result.x - 1e9, CENTRE, atol=0.01)  # float32 steps by 64 here.


def test_11_a_search_prints_writes_and_changes_nothing(policy, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    settings = dict(jax.config.values)
    search_rows(policy, [ROUGH], max_evals=100)
    search_python(policy, bowl, max_evals=100)
    assert capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == []
    assert jax.config.values == settings


@pytest.mark.parametrize("n_particles", [0, -3, 2.5, "8", 10**9])
def test_12_a_bad_swarm_size_is_refused(policy, n_particles):
    with pytest.raises(ValueError, match="n_particles"):
        jaxswarm.minimize(bowl, BOX, policy=policy.replace(n_particles=n_particles))


def test_13_the_state_does_not_grow_with_the_budget(policy):
    def shapes(max_evals):
        start = functools.partial(jaxswarm.init, BOX, policy=policy, max_evals=max_evals)
        return [leaf.shape for leaf in jax.tree.leaves(jax.eval_shape(start))]

    assert shapes(1000) == shapes(10**9)


def test_14_a_saved_policy_searches_as_the_original(policy, tmp_path):
    jaxswarm.save_policy(policy, tmp_path / "policy")
    assert_same(jaxswarm.load_policy(tmp_path / "policy"), policy)
    assert_same(search_rows(tmp_path / "policy", [ROUGH]), search_rows(policy, [ROUGH]))


def test_14_an_interrupted_search_resumes_to_the_same_end(policy, tmp_path):
    def interrupt(result):
        if result.nfev > 150:
            raise KeyboardInterrupt

    options = {"max_evals": 600, "checkpoint": tmp_path / "search"}
    with pytest.raises(KeyboardInterrupt):
        search_design(policy, callback=interrupt, **options)
    resumed = search_design(policy, resume=True, **options)
    calls = len(SEEN)
    assert_same(resumed, search_design(policy, max_evals=600))
    assert calls < len(SEEN)
