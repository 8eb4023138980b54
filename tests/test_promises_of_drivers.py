"""The parts of the promises that cannot depend on the policy, held with PSO."""

import functools
import gc
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from trials import (
    BOX,
    CENTRE,
    D,
    Logged,
    Terrain,
    assert_same,
    bowl,
    landscape,
    search_one,
    search_python,
    search_rows,
    sized,
)

import jaxswarm
from jaxswarm import Bounds, Policy, Proposal, Status
from jaxswarm.problem.arguments import read_arguments
from jaxswarm.problem.bounds import read_bounds
from jaxswarm.problem.functions import Functions
from jaxswarm.problem.traced import trace_objective
from jaxswarm.running import geometry, programs, tiles
from jaxswarm.running.job import make_job
from jaxswarm.running.options import Options

PSO = sized("pso")
LINE = [(-5, 5)]


def least(fun, **options):
    return float(jaxswarm.minimize(fun, LINE, policy=PSO, **options).x[0])


def test_1_more_starts_than_particles_are_all_tried_before_a_target_stops():
    starts = np.random.default_rng(0).uniform(-5, 5, (2 * PSO.size + 3, D))
    fun = Logged(bowl)
    result = search_python(PSO, fun, x0=starts, target=1e9)
    np.testing.assert_array_equal(fun.points[: len(starts)], starts)
    assert result.fun <= bowl(starts).min()


class Unruly(Policy):
    """Proposes NaN and points far outside, and keeps its first column dead."""

    def init(self, search):
        return ()

    def ask(self, memory, search):
        points = (10 * search.sample("wild", self.size)).at[0, 1].set(jnp.nan)
        some = search.stream.uniform("live", (self.size,)) < 0.5
        live = jnp.where(search.nfev == 0, jnp.arange(self.size) > 0, some)
        return Proposal(points, live)

    def tell(self, memory, feedback, search):
        return memory, None


@pytest.mark.parametrize("value", [1.0, np.nan])
def test_1_2_3_hold_whatever_a_policy_proposes(value):
    fun = Logged(lambda x: value)
    result = search_python(Unruly(3), fun, max_evals=100, x0=None)
    assert result.nfev == len(fun.points) == 100
    assert (np.abs(fun.points) <= 5).all()
    np.testing.assert_array_equal(result.x, fun.points[0])


class Descent(Policy):
    """One uniform swarm, then steepest descent from its best point."""

    uses_gradient = True

    def init(self, search):
        return search.best_x

    def ask(self, memory, search):
        descends = (search.nfev > 0) & search.has_gradient
        return Proposal(jnp.where(descends, memory, search.sample("x", self.size)), None, descends)

    def tell(self, memory, feedback, search):
        slope = 0 if feedback.gradient is None else feedback.gradient
        return search.best_x - slope / 4, None


def opaque(x):
    shape = jax.ShapeDtypeStruct((), x.dtype)
    return jax.pure_callback(lambda x: np.float32(bowl(x)), shape, x, vmap_method="sequential")


def test_2_a_value_with_its_gradient_counts_once_in_each():
    result = jaxswarm.minimize(bowl, BOX, policy=Descent(8), max_evals=50)
    assert (result.nfev, result.njev, result.nit) == (50, 42, 43)
    np.testing.assert_allclose(result.x, CENTRE, atol=1e-4)


@pytest.mark.parametrize(
    ("fun", "options", "expected"),
    [
        (bowl, {}, True),
        (bowl, {"gradient": False}, False),
        (bowl, {"jit": False}, False),
        (opaque, {}, False),
        (lambda x: jax.lax.while_loop(lambda y: y < 9, lambda y: 2 * y + 1, bowl(x)), {}, True),
    ],
)
def test_2_gradients_are_offered_only_where_allowed_and_possible(fun, options, expected):
    shows = make_job(fun, BOX, Options(policy=Descent(8), **options)).setup.shows
    assert ("gradient" in shows) == expected


def test_2_a_gradient_that_is_demanded_must_exist():
    with pytest.raises(TypeError, match="gradient=True"):
        jaxswarm.minimize(opaque, BOX, policy=Descent(8), gradient=True)


def test_6_no_two_seeds_alias():
    seeds = [0, 1, 2**31, 2**32, 2**32 + 1, 2**63, 2**64 - 1, *jax.random.split(jax.random.key(0))]
    firsts = [search_rows(PSO, [Terrain()] * 64, seed=seed, max_evals=1).x for seed in seeds]
    assert len(np.unique(np.concatenate(firsts), axis=0)) == 64 * len(seeds)


def test_6_a_search_has_one_stream_alone_in_a_batch_and_in_python():
    alone = search_one(PSO, seed=3, max_evals=100)
    batch = search_rows(PSO, [Terrain()] * 2, seed=3, max_evals=100)
    python = search_python(PSO, bowl, seed=3, max_evals=100, x0=None)
    np.testing.assert_allclose(batch.x[0], alone.x, atol=1e-4)
    np.testing.assert_allclose(python.x, alone.x, atol=1e-4)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_8_arrays_changed_in_place_are_fresh_and_compile_nothing(dtype, compilations):
    centre, shift = np.ones(1, dtype), np.zeros(1, dtype)

    def fun(x, shift):
        return ((x - centre - shift) ** 2).sum()

    assert least(fun, args=(shift,)) == pytest.approx(1, abs=1e-3)
    compilations.clear()
    centre[0] = 2
    assert least(fun, args=(shift,)) == pytest.approx(2, abs=1e-3)
    shift[0] = 1
    assert least(fun, args=(shift,)) == pytest.approx(3, abs=1e-3)
    centre = np.full(1, -4, dtype)
    assert least(fun, args=(shift,)) == pytest.approx(-3, abs=1e-3)
    assert compilations == []


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda inner, x: inner(x),
        lambda inner, x: jax.jit(inner)(x),
        lambda inner, x: jax.lax.cond(x[0] < 9, inner, jnp.sum, x),
        lambda inner, x: jax.lax.map(inner, x[None])[0],
    ],
)
def test_8_a_kept_program_hides_no_change_to_a_closed_over_array(wrap, shape):
    centre = np.ones(shape)

    def fun(x):
        return wrap(lambda x: ((x - centre) ** 2).sum(), x)

    kept = []
    for value in (1.0, 2.0):
        centre[...] = value
        kept.append(make_job(fun, LINE, Options(policy=PSO)).objective)
        with jax.enable_x64(True):
            assert kept[-1].evaluate({}, jnp.zeros((1, 1)), False).value == value**2
        gc.collect()


def test_8_two_jitted_closures_with_the_same_text_do_not_collide():
    def about(centre):
        centre = jnp.float32([centre])
        return jax.jit(lambda x: ((x - centre) ** 2).sum())

    assert [round(least(about(centre))) for centre in (1, -2)] == [1, -2]


def with_custom_slope(c):
    fun = jax.custom_jvp(lambda x: x.sum())
    fun.defjvp(lambda primals, tangents: (primals[0].sum(), c * tangents[0].sum()))
    return fun


@pytest.mark.parametrize(
    "make",
    [
        lambda c: lambda x: x.sum() * c,
        lambda c: lambda x: x[int(c)],
        lambda c: lambda x: x.sum() ** int(c + 2),
        lambda c: jax.jit(lambda x: (x * np.full(D, c, np.float32)).sum()),
        lambda c: jax.jit(lambda x: jax.jit(lambda y: y @ np.full(D, c, np.float32))(x)),
        lambda c: lambda x: jax.lax.scan(lambda s, y: (s * c + y, None), 0.0, x)[0],
        lambda c: lambda x: jax.lax.cond(x[0] > 0, lambda: x[1] * c, lambda: x[2]),
        lambda c: jax.checkpoint(lambda x: jax.nn.relu(x * c).sum()),
        with_custom_slope,
    ],
)
def test_8_programs_are_shared_exactly_when_they_compute_the_same(make):
    def programs_of(c):
        layout = read_bounds(BOX)[0]
        arguments = read_arguments((), None, np.dtype(np.float32))
        traced = trace_objective(Functions(make(c), (), None, 0, layout), arguments, np.float32)
        traced = traced.with_slopes(frozenset({"gradient"}), insist=True)
        return jax.tree.structure(traced), [np.asarray(a).tolist() for a in jax.tree.leaves(traced)]

    assert programs_of(2.0) == programs_of(2.0)
    assert programs_of(2.0) != programs_of(3.0)


def test_8_a_loop_over_fresh_lambdas_keeps_neither_them_nor_their_data():
    references = []
    for value in range(6):
        centre = np.float32([value])
        fun = lambda x, centre=centre: ((x - centre) ** 2).sum()  # noqa: E731
        least(fun)
        references += [weakref.ref(fun), weakref.ref(centre)]
    del fun, centre
    gc.collect()
    assert [reference() for reference in references] == [None] * 12


def test_8_a_program_is_freed_once_newer_ones_crowd_it_out(monkeypatch):
    # A cache of its own, so that the other tests keep their programs.
    cache = functools.lru_cache(**programs._jitted.cache_parameters())
    monkeypatch.setattr(programs, "_jitted", cache(programs._jitted.__wrapped__))
    programs.run_compiled(jnp.negative, np.zeros(0))
    oldest = weakref.ref(programs.program_for(jnp.negative, np.zeros(0)))
    for size in range(programs.CACHED_PROGRAMS):
        assert oldest() is not None
        programs.program_for(jnp.negative, np.zeros(size + 1))
    gc.collect()
    assert oldest() is None


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux counts mappings")
def test_8_programs_are_freed_before_the_process_runs_out_of_mappings(monkeypatch):
    monkeypatch.setattr(programs, "_jitted", functools.lru_cache(programs._jitted.__wrapped__))
    oldest = weakref.ref(programs.program_for(jnp.negative, np.zeros(0)))
    programs.program_for(jnp.negative, np.zeros(1))
    assert oldest() is not None
    monkeypatch.setattr(programs, "MOST_MAPPINGS", 10)
    programs.program_for(jnp.negative, np.zeros(2))
    assert oldest() is None


def test_9_ask_and_tell_run_under_jit_and_vmap():
    def step(state):
        points, state = jaxswarm.ask(state)
        return jaxswarm.tell(state, bowl(points))

    @jax.jit
    @jax.vmap
    def search(upper, max_evals):
        state = jaxswarm.init(Bounds(-5, upper), policy=PSO, max_evals=max_evals)
        return jaxswarm.result(jax.lax.while_loop(lambda state: ~state.done, step, state))

    result = search(np.float32([[5] * D, [5] * D, [-6] * D]), np.int32([3_001, 5, 100]))
    assert result.nfev.tolist() == [3_001, 5, 0]
    assert result.status.tolist() == [Status.MAX_EVALS, Status.MAX_EVALS, Status.INVALID_INPUT]
    np.testing.assert_allclose(result.x[0], CENTRE, atol=0.01)


def test_9_a_batch_under_jit_has_the_streams_of_one_outside(monkeypatch):
    monkeypatch.setattr(geometry, "_CPU_SLOTS", 2)  # Five rows need padding.
    rows = jax.tree.map(lambda leaf: np.stack([leaf] * 5), Terrain().arrays())

    def search(rows):
        options = {"policy": PSO, "max_evals": 100, "in_axes": 0}
        return jaxswarm.minimize_batch(landscape, BOX, args=(rows,), **options)

    np.testing.assert_allclose(jax.jit(search)(rows).x, search(rows).x, atol=1e-4)


def test_9_an_objective_may_hold_a_search_of_its_own():
    def worst_case(x):  # 2 |x|, where y is on a wall.
        return -jaxswarm.minimize(lambda y: x[0] * y[0], [(-2, 2)], policy=PSO, max_evals=200).fun

    assert least(lambda x: worst_case(x) + (x[0] - 3) ** 2) == pytest.approx(2, abs=0.01)


def test_9_a_search_inside_grad_gives_the_envelope_derivative():
    def loss(x, c):
        return (x[0] - c) ** 2 + x[0] ** 2  # The least value is c^2 / 2.

    def least_value(c):
        return loss(jaxswarm.minimize(loss, LINE, args=(c,), policy=PSO).x, c)

    assert jax.grad(least_value)(3.0) == pytest.approx(3, abs=0.01)


def test_10_the_default_is_float64_in_every_thread_whatever_the_setting(monkeypatch):
    monkeypatch.setattr(tiles, "core_count", lambda: 2)
    result = jaxswarm.minimize_batch(lambda x: bowl(x - 1e9), BOX + 1e9, policy=PSO, runs=8)
    assert type(result.x) is np.ndarray
    assert result.x.dtype == np.float64
    for x64 in (False, True):
        with jax.enable_x64(x64):
            narrow = search_one(PSO, max_evals=10, dtype=jnp.float32).x
        assert isinstance(narrow, jax.Array)
        assert narrow.dtype == np.float32
    np.testing.assert_allclose(np.asarray(result.x) - 1e9, np.tile(CENTRE, (8, 1)), atol=0.01)


STAMPS = 1.7e9 + np.arange(100.0)


@pytest.mark.parametrize(
    ("bounds", "options", "cause"),
    [
        ([(1e9, 1e9 + 10)], {}, "too close"),
        ([(0, 1e-44)], {}, "too close"),
        ([(0, 1e39)], {}, "overflow"),
        ([(0, 2**25)], {"integrality": True}, "2\\^24"),
        (LINE, {"args": (STAMPS,)}, "timestamps"),
        (LINE, {"args": (STAMPS.astype(int),)}, "timestamps"),
        (LINE, {"args": ({"table": np.c_[STAMPS, np.ones(100)]},)}, "table.*timestamps"),
        (LINE, {"args": (1e40,)}, "overflows"),
        (LINE, {"args": (2**40,)}, "overflows"),
        (LINE, {"args": (6.6e-50,)}, "underflows"),
    ],
)
def test_10_what_float32_would_wreck_is_refused_with_the_remedy(bounds, options, cause):
    with pytest.raises(ValueError, match=f"{cause}.*leave out dtype"):
        jaxswarm.minimize(lambda x, *args: x[0], bounds, policy=PSO, dtype=jnp.float32, **options)
    assert make_job(lambda x, *args: x[0], bounds, Options(policy=PSO, **options))


@pytest.mark.parametrize(
    "data", [np.arange(1960.0, 2020), np.exp(-np.arange(200.0)), np.full(9, 1e9), [0.1, np.nan]]
)
def test_10_ordinary_data_is_not_refused(data):
    (array,) = read_arguments((data,), None, np.dtype(np.float32)).data.values()
    np.testing.assert_allclose(array, data, rtol=1e-6, atol=1e-37)


def test_10_strict_promotion_settings_are_respected():
    def fun(x):
        return (x * x).sum()

    with jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        result = jaxswarm.minimize(fun, LINE, policy=PSO, constraints=lambda x: 1 - x, x0=[2])
    assert result.x[0] == pytest.approx(1, abs=1e-3)


UNTOUCHED = """
import logging, multiprocessing, os, random, signal, sys, warnings
import jax, numpy as np

def world():
    return (
        dict(jax.config.values), random.getstate(), np.random.get_state()[1].tolist(),
        np.geterr(), np.get_printoptions(), dict(os.environ), os.listdir(),
        logging.root.level, list(logging.root.handlers), signal.getsignal(signal.SIGINT),
        multiprocessing.get_start_method(allow_none=True),
    )

before = world()
import jaxswarm
jax.config.update("jax_num_cpu_devices", 1)  # Raises if the import has started a backend.
jax.config.update("jax_num_cpu_devices", before[0]["jax_num_cpu_devices"])
jaxswarm.minimize(lambda x: x[0], [(0, 1)], policy="pso", jit=False, max_evals=20)
for old, new in zip(before, world()):
    if isinstance(old, dict) and "jax_enable_x64" in old:
        new = {name: new[name] for name in old}  # Libraries may define further options.
    assert old == new, (old, new)
assert not {"matplotlib", "distrax", "optax", "scipy.stats", "tqdm"} & set(sys.modules)
"""


def test_11_importing_and_searching_leave_the_interpreter_as_it_was(start_python):
    process = start_python(UNTOUCHED)
    assert process.communicate(timeout=300) == ("", "")
    assert process.returncode == 0


def test_13_a_large_batch_of_any_size_runs_in_tiles_of_one_shape(compilations, monkeypatch):
    monkeypatch.setattr(tiles, "core_count", lambda: 2)
    few = search_rows(PSO, [Terrain()] * 128, max_evals=30)
    compilations.clear()
    finished = []
    many = search_rows(
        PSO, [Terrain()] * 5_000, max_evals=30, callback=lambda part: finished.append(len(part.fun))
    )
    assert compilations == []
    assert finished[-1] == 5_000
    assert np.diff([0, *finished]).max() <= 512
    assert_same(few, jax.tree.map(lambda leaf: leaf[:128], many))
