"""Ordinary input at default settings gives what a direct call implies, or a clear refusal."""

import random
import subprocess
import sys

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import LinearConstraint, NonlinearConstraint

import jaxswarm
from jaxswarm.problem.jaxprs import peak_bytes
from jaxswarm.running.job import make_job
from jaxswarm.running.options import Options

LINE, PLANE = [(-5, 5)], [(-5, 5)] * 2


def best(fun, bounds=LINE, **options):
    """What is tested here happens before any policy, and PSO compiles fastest."""
    result = jaxswarm.minimize(fun, bounds, **{"policy": "pso", "max_evals": 6000} | options)
    assert result.success
    return result.x


def test_integer_data_is_raised_to_a_power_without_wrapping():
    kelvin = np.arange(300, 1001, 50)
    flux = 20 + 5e-8 * kelvin**4

    def misfit(p, kelvin, flux):
        return (((p[0] + p[1] * kelvin**4) / flux - 1) ** 2).mean()

    bounds = [(0, 1000), (0, 1e-7)]
    np.testing.assert_allclose(best(misfit, bounds, args=(kelvin, flux)), [20, 5e-8], rtol=1e-3)
    with pytest.raises(ValueError, match="integers overflow"):
        best(misfit, bounds, args=(kelvin, flux), dtype=jnp.float32)


def test_plancks_law_is_fitted_in_si_units():
    h, c, k, metres = 6.626e-34, 2.998e8, 1.381e-23, np.linspace(3e-7, 2e-6, 20)

    def radiance(kelvin):
        return 2 * h * c**2 / metres**5 / jnp.expm1(h * c / (metres * k * kelvin))

    found = best(lambda x: ((radiance(x[0]) - radiance(5772.0)) ** 2).sum(), [(1000, 10_000)])
    assert found == pytest.approx(5772)


@pytest.mark.parametrize(("unit", "offset"), [(1e-20, 0), (1, 1e8)])
def test_tiny_units_and_large_offsets(unit, offset):
    found = best(
        lambda x, u: offset + jnp.sum((u * x - u * np.array([1, 2])) ** 2), PLANE, args=unit
    )
    np.testing.assert_allclose(found, [1, 2], atol=1e-3)


@pytest.mark.parametrize("options", [{}, {"jit": False}, {"jit": False, "workers": 2}])
def test_timestamps_that_a_function_closes_over(options):
    t = 1.7e9 + np.arange(60.0)

    def misfit(x):
        return jnp.sum((jnp.exp(-x[0] * (jnp.asarray(t) - t[0])) - np.exp(0.1 * (t[0] - t))) ** 2)

    jax.jit(misfit)(jnp.ones(1))  # JAX now remembers a float32 copy of the array.
    assert best(misfit, [(0, 1)], max_evals=300, **options) == pytest.approx(0.1, abs=1e-3)


@pytest.mark.parametrize("jit", [True, False])
def test_a_jitted_function_works_in_float32_before_and_after_a_search(jit):
    centre = np.array([1 + 1e-9])
    loss = jax.jit(lambda x: abs(x - centre).sum())
    assert loss(jnp.ones(1)) == 0
    assert best(loss, [(1, 1 + 1e-8)], jit=jit, max_evals=800) - 1 == pytest.approx(1e-9, rel=0.01)
    assert loss(jnp.ones(2)).dtype == (jnp.ones(1) * centre).dtype == np.float32


def test_a_function_that_traces_only_in_float32_is_searched_in_it():
    def summed(x):
        return jax.lax.scan(lambda s, y: (s + (y - 1) ** 2, None), jnp.float32(0), x)[0]

    found = best(summed, PLANE)
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, 1, atol=1e-3)


def test_a_host_callback_gets_and_gives_float64():
    def outside(x):
        like = jax.ShapeDtypeStruct((), x.dtype)
        return jax.pure_callback(
            lambda x: abs(x[..., 0] - 1e9 - 1), like, x, vmap_method="expand_dims"
        )

    assert best(outside, [(1e9, 1e9 + 5)], max_evals=800) - 1e9 == pytest.approx(1, abs=1e-3)


SALES = pd.Series([10.0, 20.0, 30.0], index=[2020, 2021, 2022])
TABLE = pd.DataFrame({"t": np.arange(9.0), "y": 2 * np.arange(9.0), "site": list("aaabbbccc")})


@pytest.mark.parametrize(
    ("data", "centre"),
    [
        (SALES, lambda s: s[2020]),
        (SALES, lambda s: s.loc[2021:].mean()),
        (SALES, lambda s: s.std()),
        (SALES, lambda s: (s - s.shift()).iloc[-1]),
        (SALES, lambda s: (s + s[::-1]).iloc[0]),
        (TABLE, lambda d: d["y"].sum() / d.t.sum()),
        (TABLE, lambda d: d[d.site == "b"].y.max()),
    ],
)
def test_pandas_objects_mean_what_they_do_in_a_direct_call(data, centre):
    found = best(lambda x, data: (x[0] - centre(data)) ** 2, [(0, 99)], args=(data,))
    assert found == pytest.approx(centre(data))


def test_columns_and_series_meet_traced_values_as_vectors():
    line = best(lambda p, d: ((p[0] * d["t"] + p[1] - d["y"]) ** 2).sum(), PLANE, args=(TABLE,))
    np.testing.assert_allclose(line, [2, 0], atol=1e-4)
    assert best(lambda x, s: ((10 * x[0] - s) ** 2).sum(), args=(SALES,)) == pytest.approx(2)


def test_a_frames_rows_are_read_by_name_in_a_batch():
    rows = TABLE[["t", "y"]]
    options = {"args": (rows,), "in_axes": 0, "policy": "pso"}
    result = jaxswarm.minimize_batch(lambda x, row: (x[0] - row["y"]) ** 2, [(0, 20)], **options)
    np.testing.assert_allclose(result.x[:, 0], rows.y, atol=1e-3)


def test_missing_values_that_pandas_would_skip_are_refused():
    gappy = pd.Series([1.0, np.nan, 3.0])
    with pytest.raises(ValueError, match="direct call"):
        best(lambda x, s: ((x[0] - s) ** 2).sum(), args=(gappy,))


def test_limits_by_aggregation_are_not_read_transposed():
    limits = pd.DataFrame({"a": [0, 1], "b": [10, 20]}).agg(["min", "max"])
    assert best(lambda x: -x.sum(), limits).tolist() == [1, 20]


GENERATOR = np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: np.random.normal(size=2),  # noqa: NPY002
        lambda: GENERATOR.normal(),
        lambda: np.random.default_rng().normal(size=2),
        lambda: random.choice([0, 1]),
    ],
)
def test_random_numbers_that_compiling_would_freeze_are_refused(draw):
    for _ in range(2):
        with pytest.raises(ValueError, match=r"random.*jit=False"):
            best(lambda x: ((x - draw()) ** 2).sum(), PLANE)


def test_numbers_from_a_generator_seeded_in_the_function_are_data():
    centre = np.random.default_rng(1).normal()
    assert best(lambda x: (x[0] - np.random.default_rng(1).normal()) ** 2) == pytest.approx(centre)


def test_an_index_past_the_end_is_refused():
    with pytest.raises(ValueError, match="past the end"):
        best(lambda x: x[0] + x[2], PLANE)


@pytest.mark.parametrize("unit", [1e-9, 1e-4, 1])
@pytest.mark.parametrize("jit", [True, False])
def test_an_equality_holds_relative_to_its_own_scale(unit, jit):
    half = LinearConstraint([1, 1], unit / 2, unit / 2)
    found = best(lambda x: x.sum(), [(0, unit)] * 2, constraints=half, jit=jit)
    assert found.sum() / unit == pytest.approx(0.5, rel=1e-3)


def test_a_given_equality_tolerance_is_absolute():
    one = NonlinearConstraint(lambda x: x[0], 1, 1)
    assert best(lambda x: x[0], constraints=one, equality_tolerance=0.25) == pytest.approx(0.75)


def test_a_search_whose_values_were_all_the_same_says_so():
    flat, sloped = (
        jaxswarm.minimize(lambda x, a: a * x[0], LINE, args=a, policy="pso") for a in (0.0, 1.0)
    )
    assert (flat.flat, sloped.flat) == (True, False)
    assert "same value" in flat.message
    assert "same value" not in sloped.message


def job_of(fun, bounds=PLANE):
    return make_job(fun, bounds, Options())


def slope_at_ones(job):
    with job.running():
        return np.ravel(job.objective.evaluate({}, jnp.ones((2, 1)), True).slopes.value)


def test_the_gradient_through_a_long_loop_stores_no_steps():
    def relaxed(x):
        return jax.lax.fori_loop(
            0, 40_000, lambda _, y: y + 1e-4 * (x[0] - x[1] * y * y), jnp.ones(10_000)
        ).sum()

    assert peak_bytes(job_of(relaxed).objective.differentiated.jaxpr) < 10**7


def test_a_while_loop_has_a_gradient():
    job = job_of(lambda x: jax.lax.while_loop(lambda y: y < 9, lambda y: 2 * y, x @ x))
    assert slope_at_ones(job).tolist() == [16, 16]


def decay(x, **options):
    term, solver = diffrax.ODETerm(lambda t, y, rate: -rate * y), diffrax.Euler()
    return diffrax.diffeqsolve(term, solver, 0, 1, 0.01, x[1], x[0], **options).ys[0]


def test_diffrax_in_forward_mode_has_a_gradient():
    job = job_of(lambda x: decay(x, adjoint=diffrax.ForwardMode(), throw=False))
    np.testing.assert_allclose(slope_at_ones(job), [-(0.99**99), 0.99**100])


@pytest.mark.parametrize(
    ("fun", "options", "cure"),
    [
        (lambda x: decay(x, max_steps=4), {}, "throw=False"),
        (lambda x, n: x[:n].sum(), {"args": (1,)}, "close over"),
        (lambda x, n: x[0] * n, {"args": (2**70,)}, "as a float"),
        (lambda x: x[0] * 2**70, {}, "as a float"),
    ],
)
def test_a_message_names_the_cure(fun, options, cure):
    with pytest.raises((TypeError, ValueError), match=cure):
        best(fun, PLANE, **options)


def test_programs_differ_with_the_settings_that_they_were_traced_under():
    def drawn(partitionable):
        def fun(x):
            with jax.threefry_partitionable(partitionable):
                return (x[0] - jax.random.uniform(jax.random.key(0), (3,), np.float32)[1]) ** 2

        return fun

    for partitionable in (True, False):
        fun = drawn(partitionable)
        assert fun(best(fun)) < 1e-12


def host(x):
    return jax.pure_callback(lambda x: x[..., 0] ** 2, x[0], x, vmap_method="expand_dims")


def root(x):
    return jax.lax.custom_root(lambda y: y - x[0], x[1], lambda f, y: x[0], lambda g, y: y) ** 2


def batched_by_hand(x):
    square = jax.custom_batching.custom_vmap(lambda x: x[0] ** 2)
    square.def_vmap(lambda size, batched, x: (x[:, 0] ** 2, True))
    return square(x)


@pytest.mark.parametrize(
    "fun",
    [host, root, batched_by_hand, lambda x: jax.lax.reduce(x * x, 0.0, lambda a, b: a + b, [0])],
)
def test_functions_made_at_each_trace_do_not_recompile(fun, compilations):
    best(fun, PLANE, max_evals=100)
    compilations.clear()
    best(fun, PLANE, max_evals=100, seed=1)
    assert compilations == []


def test_sharded_args_and_a_mesh_do_not_disturb_a_batch():
    mesh = jax.make_mesh((3,), ("rows",), devices=jax.devices("cpu"))
    centres = jax.device_put(np.arange(3.0), jax.NamedSharding(mesh, jax.P("rows")))
    with jax.set_mesh(mesh):
        options = {"args": (centres,), "in_axes": 0, "policy": "pso"}
        result = jaxswarm.minimize_batch(lambda x, c: (x[0] - c) ** 2, LINE, **options)
    np.testing.assert_allclose(result.x[:, 0], [0, 1, 2], atol=1e-4)


def test_jax_without_a_cpu_backend(monkeypatch):
    devices = jax.local_devices

    def without_cpu(process_index=None, backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu")
        return devices(process_index, backend)

    monkeypatch.setattr(jax, "local_devices", without_cpu)
    assert best(lambda x: abs(x[0] - 1), jit=False, max_evals=800) == pytest.approx(1, abs=0.01)
    assert len(jaxswarm.ask(jaxswarm.init(LINE, policy="pso"))[0])


def test_a_dynamic_topology_too_large_for_memory_is_refused():
    with pytest.raises(ValueError, match="8,192"):
        best(jnp.sum, policy=jaxswarm.PSO(topology="dynamic", n_particles=30_000))


RAISES_ON_WORKERS = """
import jaxswarm
def fails(x):
    raise OSError("the simulator failed")
jaxswarm.minimize(fails, [(0, 1)], policy=jaxswarm.PSO(24), jit=False, workers=2)
"""


def test_an_error_on_a_worker_ends_the_program_with_that_error_alone():
    ended = subprocess.run(
        [sys.executable, "-c", RAISES_ON_WORKERS], capture_output=True, text=True, timeout=120
    )
    assert ended.stderr.splitlines()[-2] == "OSError: the simulator failed"
    assert "at x = " in ended.stderr.splitlines()[-1]
    assert "Exception in thread" not in ended.stderr
