"""Dear, noisy and fragile objectives: labels, records, failures, and points in any order."""

import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import psutil
import pytest
from trials import alone

import jaxswarm
from jaxswarm import Choice, Float, Int, Output, Status
from jaxswarm.core.score import Score
from jaxswarm.moves.linalg import inverse
from jaxswarm.running.noise import Confirmation

SWARM = jaxswarm.PSO(n_particles=6)
PLANE = [(-2, 2)] * 2
SPACE = {
    "rate": Float(1e-4, 1, log=True),
    "depth": Int(1, 12),
    "kernel": Choice(["rbf", None, ("poly", 2)]),
}


def bowl(x):
    return float(((x - 0.3) ** 2 * np.arange(1, len(x) + 1)).sum())


def search(fun, bounds=PLANE, **options):
    return jaxswarm.minimize(
        fun, bounds, **{"jit": False, "policy": SWARM, "max_evals": 60} | options
    )


def training(x):
    error = (np.log10(x["rate"]) + 2) ** 2 + (x["depth"] - 7) ** 2 / 10 + (x["kernel"] is not None)
    return Output(
        error,
        constraints={"memory": x["depth"] - 5},
        extra={"size": 2 ** x["depth"], "by": str(x["kernel"])},
    )


def test_the_model_polishes_a_good_start():
    assert search(bowl, PLANE * 2, x0=[0.35] * 4, policy=alone("model"), max_evals=40).fun < 1e-12


def test_the_default_tunes_mixed_variables_under_its_own_constraint_and_resumes_from_a_record():
    seen = []
    result = search(lambda x: seen.append(x) or training(x), SPACE, policy=None, record=True)
    assert result.x == {"rate": pytest.approx(0.01, rel=0.05), "depth": 5, "kernel": None}
    assert (result.extra, result.constraints) == ({"size": 32, "by": "None"}, {"memory": 0})
    assert {type(x["depth"]) for x in seen} == {int}
    table = result.evaluations.to_pandas()
    assert table[["rate", "depth", "kernel"]].to_dict("records") == seen
    assert (table["size"] == 2 ** table["depth"]).all()
    assert (table["violation"] == (table["depth"] - 5).clip(0)).all()
    assert {"opening", "model", "repeat"} <= set(table["move"])
    assert len(table.drop_duplicates(["rate", "depth", "kernel"])) >= result.nfev - 2 == 58

    again = search(training, SPACE, known=result.evaluations, max_evals=6, record=True)
    assert (again.fun, again.nfev, len(again.evaluations)) == (result.fun, 6, 66)


def test_known_points_are_neither_called_nor_charged():
    grid, seen = [Int(0, 2)] * 2, []
    known = [[0, 0], [1, 1], [2, 2], [7, 7]], [5.0, -1.0, 5.0, -9.0]
    result = search(lambda x: seen.append(tuple(x)) or 3.0, grid, known=known, noisy=False)
    assert sorted(seen) == [(i, j) for i in range(3) for j in range(3) if i != j]
    assert (result.x, result.fun, result.nfev, result.status) == ([1, 1], -1, 6, Status.EXHAUSTED)


def test_compiled_labels_outputs_and_record():
    space = {"n": Int(0, 9), "row": Choice(np.eye(3) * [5, 2, 7]), "x": (-1, 1)}

    def fun(p, aim):
        value = jnp.arange(10.0)[::-1][p["n"]] + p["row"].sum() + (p["x"] - aim) ** 2
        return Output(value, constraints=p["n"] - 6, extra={"twice": 2 * p["x"]})

    options = {
        "args": (np.array([0.5, -0.5]),),
        "in_axes": 0,
        "policy": jaxswarm.PSO(n_particles=16),
        "max_evals": 900,
    }
    found = jaxswarm.minimize_batch(fun, space, record=True, **options)
    assert found.x["n"].tolist() == [6, 6]
    np.testing.assert_array_equal(found.x["row"], [[0, 2, 0]] * 2)
    np.testing.assert_array_equal(found.extra["twice"], 2 * found.x["x"])
    record = found.evaluations
    np.testing.assert_array_equal(
        np.where(record.violation == 0, record.fun, np.inf).min(1), found.fun
    )
    assert len(record.to_pandas()) == 1800


def test_a_caught_error_is_a_failed_point_and_an_uncaught_one_names_its_point():
    def fragile(x):
        if x[0] < 0:
            raise RuntimeError("diverged")
        return bowl(x)

    result = search(fragile, catch=RuntimeError, record=True)
    failed = result.evaluations.x[:, 0] < 0
    assert 0 < failed.sum() == result.n_nonfinite
    np.testing.assert_array_equal(
        result.evaluations.error, np.where(failed, "RuntimeError: diverged", "")
    )
    with pytest.raises(RuntimeError) as raised:
        search(fragile, x0=[-1.25, 1], catch=(KeyError,))
    assert "-1.25" in raised.value.__notes__[0]


def treacherous(folder):
    def fun(x):
        (folder / str(os.getpid())).touch()
        if x[0] < -1.5:
            os._exit(1)
        if x[0] > 1.5:
            child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
            (folder / str(child.pid)).touch()
            child.wait()
        return float(((x - 0.3) ** 2).sum())

    return fun


def survivors(folder):
    def is_alive(pid):
        return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    for _ in range(100):
        if not (alive := [path for path in folder.glob("[0-9]*") if is_alive(int(path.name))]):
            break
        time.sleep(0.1)
    return alive


@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_worker_that_hangs_or_dies_is_replaced(asynchronous, tmp_path):
    options = {
        "x0": [[-2, 0], [2, 0]],
        "workers": 2,
        "eval_timeout": 2,
        "record": True,
        "max_evals": 8,
    }
    result = search(treacherous(tmp_path), [(-2, 2), (-1, 1)], asynchronous=asynchronous, **options)
    errors = dict(zip(result.evaluations.x[:, 0], result.evaluations.error, strict=True))
    assert (result.nfev, result.success) == (8, True)
    assert "died" in errors[-2]
    assert "eval_timeout" in errors[2]
    assert survivors(tmp_path) == []


def test_a_killed_search_leaves_no_process(start_python, tmp_path):
    script = """
import pathlib, cloudpickle, jaxswarm, test_simulators
cloudpickle.register_pickle_by_value(test_simulators)
fun = test_simulators.treacherous(pathlib.Path.cwd())
jaxswarm.minimize(fun, [(1.6, 2)], jit=False, workers=2, policy="pso")
"""
    process = start_python(script)
    while len(list(tmp_path.glob("[0-9]*"))) < 4:
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.1)
    process.send_signal(signal.SIGKILL)
    assert survivors(tmp_path) == []


def test_asynchronous_workers_pass_a_straggler_and_resume(tmp_path):
    seen, release, lock = [], threading.Event(), threading.Lock()

    def fun(x):
        with lock:
            seen.append(tuple(x))
            count = len(seen)
        if count == 1:
            assert release.wait(120)
        if count == 25:
            release.set()
        return bowl(x)

    options = {
        "policy": alone("model"),
        "asynchronous": True,
        "noisy": False,
        "checkpoint": tmp_path / "search",
        "resume": True,
    }
    with ThreadPoolExecutor(4) as pool:
        first = search(fun, workers=pool, max_evals=40, **options)
        assert first.nfev == len(set(seen)) == len(seen) == 40
        assert search(fun, workers=pool, max_evals=70, **options).fun < min(first.fun, 1e-6) * (
            1 + 1e-9
        )


def test_points_are_told_in_any_order_in_parts_and_unasked(tmp_path):
    state = jaxswarm.init(SPACE, policy=SWARM, max_evals=30, record=True)
    state = jaxswarm.tell(state, 0.5, points={"rate": 0.01, "depth": 3, "kernel": ("poly", 2)})
    trials, state = jaxswarm.ask(state, 9)
    assert len(set(trials["rate"])) == 9
    for part in ([8, 2], [0], [7, 6, 5, 4, 3]):
        jaxswarm.save_state(state, tmp_path / "state")
        points = {name: values[part] for name, values in trials.items()}
        state = jaxswarm.tell(
            jaxswarm.load_state(tmp_path / "state"), 1 + points["rate"], points=points
        )
    assert (jaxswarm.result(state).nfev, jaxswarm.result(state).nit) == (9, 0)
    assert jaxswarm.ask(state)[0]["rate"].tolist() == [trials["rate"][1]]
    while not state.done:
        trials, state = jaxswarm.ask(state)
        state = jaxswarm.tell(state, 1 + trials["rate"])
    result = jaxswarm.result(state)
    assert (result.nfev, result.x["kernel"], result.evaluations.move[0]) == (
        30,
        ("poly", 2),
        "told",
    )


def test_a_worker_that_loads_much_is_kept():
    def loads(x):
        import sys

        if x[0] > 0:  # After a first call, against which loky measures growth.
            vars(sys).setdefault("model", np.ones(50_000_000))
        time.sleep(0.6)
        return Output(x[0], extra={"pid": os.getpid()})

    options = {"x0": [[0], [1], [2], [3], [4]], "max_evals": 5, "eval_timeout": 60, "record": True}
    result = search(loads, [(0, 4)], **options)
    assert result.evaluations.to_pandas()["pid"].nunique() == 1


def test_a_deadline_keeps_the_finished_calls_of_its_step(monkeypatch):
    calls, now = [], [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def slow(x):
        calls.append(bowl(x))
        now[0] += 1
        return calls[-1]

    result = search(slow, max_time=8.5, noisy=False)
    assert (result.status, result.nfev, result.fun, len(calls)) == (
        Status.MAX_TIME,
        9,
        min(calls),
        9,
    )
    batch = jaxswarm.minimize_batch(
        slow, PLANE, runs=3, jit=False, policy=SWARM, max_evals=6, max_time=8.5, noisy=False
    )
    assert batch.nfev.tolist() == [6, 3, 0]
    assert batch.status.tolist() == [Status.MAX_EVALS, Status.MAX_TIME, Status.MAX_TIME]


@pytest.mark.parametrize(("noise", "is_noisy"), [(1e-13, False), (0.3, True)])
def test_noise_is_found_by_a_repeat(noise, is_noisy):
    rng = np.random.default_rng(0)
    policy = jaxswarm.Portfolio(moves=("differential", "noisy cloud"), controller="random")
    result = search(
        lambda x: 1 + bowl(x) + noise * rng.normal(), record=True, max_evals=480, policy=policy
    )
    table = result.evaluations.to_pandas()
    fresh = table[table["move"] == "confirmation"]
    assert (result.fun_stderr > 0, len(fresh), result.nfev) == (is_noisy, 30 * is_noisy, 480)
    assert (table["move"] == "repeat").sum() == 2 - is_noisy
    assert result.fun == pytest.approx(fresh["fun"].mean() if is_noisy else table["fun"].min())


def test_a_key_gives_fresh_noise_and_an_honest_error():
    def simulate(x, *, key):
        return ((x - 1) ** 2).sum() + jax.random.normal(key)

    def run(max_evals):
        policy = jaxswarm.load_policy("portfolio").replace(n_particles=8)
        found = jaxswarm.minimize_batch(
            simulate, [(-5, 5)] * 3, runs=120, max_evals=max_evals, policy=policy
        )
        truth = ((found.x - 1) ** 2).sum(1)
        assert 0.89 < (abs(found.fun - truth) < 2 * found.fun_stderr).mean() < 1
        return np.median(truth)

    assert 2 * run(4000) < run(1000) < 0.05


@pytest.mark.parametrize(("count", "t"), [(2, 13.97), (3, 4.527), (5, 2.869), (30, 2.090)])
def test_a_mean_and_its_error_match_numpy_and_student(count, t):
    values = np.random.default_rng(0).normal(1e3, 1, count + 1).astype(np.float32)
    values[1] = np.inf
    score = Score(values)
    found = Confirmation.blank(0.0, score[0])
    for live in (np.arange(count + 1) < 2, np.arange(count + 1) >= 2):
        found = found.added(0.0, score, live, 0)
    good = values[np.isfinite(values)].astype(float)
    assert found.mean.value == pytest.approx(good.mean())
    assert 2 * found.stderr == pytest.approx(t * good.std(ddof=1) / count**0.5, rel=0.12)


def test_an_inverse_of_very_different_scales():
    rng = np.random.default_rng(0)
    root, scales = rng.normal(size=(9, 14)), 10 ** rng.uniform(-9, 9, (9, 1))
    with jax.enable_x64():
        found = np.asarray(jax.jit(inverse)(scales * (root @ root.T) * scales.T))
    np.testing.assert_allclose(scales * found * scales.T, np.linalg.inv(root @ root.T), 1e-9)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"bounds": SPACE, "jit": True, "fun": lambda x: x["rate"]}, "labels.*jit=False"),
        (
            {"bounds": SPACE, "x0": {"rate": 0.1, "depth": 2, "kernel": "linear"}},
            "not among the labels",
        ),
        ({"bounds": {"metal": ["steel", "tin"]}}, "'metal'.*Choice"),
        ({"n_trials": 5}, "which is max_evals here"),
        ({"constraints": {"type": "ineq", "fun": bowl}}, "opposite sign"),
        ({"catch": "RuntimeError"}, "kinds of Exception"),
        ({"eval_timeout": 0}, "positive number of seconds"),
        ({"jit": True, "asynchronous": True}, "jit=False"),
        ({"noisy": "yes"}, "noisy must be"),
        ({"known": ([[0, 0]], [1, 2])}, "one value for each"),
        ({"known": ([[9, 9]], [1])}, "no point within"),
    ],
)
def test_bad_input_is_named(options, words):
    with pytest.raises((TypeError, ValueError), match=words):
        search(**{"fun": bowl} | options)


def test_values_are_never_booked_at_the_points_of_an_earlier_ask():
    _, state = jaxswarm.ask(jaxswarm.init(PLANE, policy=SWARM, max_evals=30), 2)
    later, state = jaxswarm.ask(state, 2)
    state = jaxswarm.tell(state, 1.0, points=later[0])
    with pytest.raises(ValueError, match="name the rest"):
        jaxswarm.tell(state, [1.0, 2.0])


@pytest.mark.parametrize("policy", [SWARM, "portfolio"])
def test_rounded_settings_take_the_places_of_those_that_were_asked_for(policy):
    recipe = {"heat": (20, 90), "hours": Int(1, 12)}
    state, used = jaxswarm.init(recipe, policy=policy, max_evals=48, record=True), []
    for _ in range(8):
        points, state = jaxswarm.ask(state, 6)
        sheet = pd.DataFrame(points).round().assign(operator="anyone")
        used += sheet["heat"].tolist()
        state = jaxswarm.tell(state, (sheet["heat"] - 65) ** 2 + sheet["hours"], points=sheet)
    assert state.done
    assert jaxswarm.result(state).evaluations.x["heat"].tolist() == used
    assert "told" not in jaxswarm.result(state).evaluations.move


def test_starts_in_a_dataframe_are_read_by_name():
    recipe = {"heat": (20, 90), "hours": (1, 12)}
    sheet = pd.DataFrame({"operator": "anyone", "hours": [2, 3], "heat": [30, 40]})
    options = {"policy": SWARM, "jit": False, "x0": sheet}
    one = jaxswarm.minimize(lambda x: -x["heat"], recipe, max_evals=2, **options)
    assert one.x == {"heat": 40, "hours": 3}
    each = jaxswarm.minimize_batch(lambda x: 0.0, recipe, max_evals=1, x0_axes=0, **options)
    assert each.x["hours"].tolist() == [2, 3]


def test_a_far_point_frees_no_place_and_an_empty_tell_says_what_is_out():
    points, state = jaxswarm.ask(jaxswarm.init(PLANE, policy=SWARM, max_evals=3), 2)
    state = jaxswarm.tell(state, 1.0, points=np.where(points[0] > 0, -2, 2))
    none, state = jaxswarm.ask(state, 1)
    with pytest.raises(ValueError, match="2 points are still out"):
        jaxswarm.tell(state, [], points=none)


def test_when_every_call_fails_the_message_quotes_the_error():
    result = search(lambda x: {}["misspelt"], catch=(Exception,))
    assert result.message.endswith("A call failed with KeyError: 'misspelt'.")
    assert not search(lambda x: 1 / int(x[0] > 0), catch=(ZeroDivisionError,)).failure


@pytest.mark.parametrize("first", [Int(0, 9), Choice(range(10))])
def test_known_points_may_be_tuples(first):
    known = [(1, 2.0), (3, 4.0)], [-1.0, 5.0]
    assert search(lambda x: 9.0, [first, (0, 9)], known=known, max_evals=6).x == [1, 2]


def test_a_compiled_extra_is_that_of_x_or_else_nan():
    def simulate(x, *, key):
        return Output((x**2).sum() + jax.random.normal(key), extra=x)

    noisy = jaxswarm.minimize(simulate, PLANE, policy=SWARM, max_evals=200)
    np.testing.assert_array_equal(noisy.extra, noisy.x)
    options = {"policy": SWARM, "max_evals": 12, "known": ([[0, 0]], [-1.0]), "record": True}
    known = jaxswarm.minimize(lambda x: Output((x**2).sum(), extra=x), PLANE, **options)
    assert np.isnan([known.extra, known.evaluations.extra[0]]).all()


def test_a_noisy_batch_keeps_its_deadline(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def slow(x):
        now[0] += 1
        return bowl(x)

    options = {"jit": False, "policy": SWARM, "max_evals": 600, "max_time": 20, "noisy": True}
    batch = jaxswarm.minimize_batch(slow, PLANE, runs=2, **options)
    assert batch.nfev.tolist() == [24, 0]


def test_a_fit_whose_calls_all_fail_says_so():
    def diverges(x):
        raise RuntimeError

    options = {"jit": False, "policy": SWARM, "max_evals": 12, "catch": RuntimeError}
    assert jaxswarm.least_squares(diverges, PLANE, **options).status == Status.NO_FINITE_VALUE


def test_the_default_makes_headway_under_noise_on_a_small_budget():
    def simulate(x, *, key):
        return ((x - 1) ** 2).sum() + 0.05 * jax.random.normal(key)

    found = jaxswarm.minimize_batch(simulate, [(-5, 5)] * 3, runs=12, max_evals=60)
    assert np.median(((found.x - 1) ** 2).sum(1)) < 0.1
