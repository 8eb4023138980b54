"""A resume never returns another problem's answer, and an interruption loses next to nothing."""

import _thread
import dataclasses
import datetime
import errno
import functools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import psutil
import pytest
from scipy.interpolate import CubicSpline
from trials import BOX, Logged, assert_same, bowl, rippled, sized

import jaxswarm
from jaxswarm.files import checkpoint_file, policies
from jaxswarm.files.digest import digest
from jaxswarm.files.storage import load_tree
from jaxswarm.objectives import Problem
from jaxswarm.running import geometry

PSO = sized("pso")


@pytest.fixture
def search(tmp_path):
    options = {"policy": PSO, "max_evals": 100, "checkpoint": tmp_path / "file", "resume": True}
    return functools.partial(jaxswarm.minimize, bounds=BOX, **options)


class Private:
    def __init__(self, centre):
        self._centre, self._lock = centre, threading.Lock()

    def __call__(self):
        return self._centre


@dataclasses.dataclass(slots=True)
class Slotted:
    centre: float


# How each is made from a number, and how the number is read back.
HOLDERS = [
    (lambda c: datetime.date(2024, 1, c), lambda day: day.day),
    (lambda c: CubicSpline([0, 1], [c, c]), lambda curve: curve(0.0)),
    (lambda c: functools.partial(abs, c), lambda call: call()),
    (lambda c: np.ma.array([1, 2], mask=[c != 1, c == 1]), lambda masked: masked.sum()),
    (lambda c: pd.Series([0], index=[c]), lambda series: series.index[0]),
    (Slotted, lambda holder: holder.centre),
    (Private, lambda call: call()),
    (lambda c: lambda: c, lambda call: call()),
]


@pytest.mark.parametrize(("make", "read"), HOLDERS)
def test_other_args_of_any_kind_are_refused(search, make, read):
    def fun(x, holder):
        return bowl(x - read(holder))

    first = search(fun, args=(make(1),), jit=False)
    assert_same(search(fun, args=(make(1),), jit=False), first)
    with pytest.raises(ValueError, match=r"different.*args"):
        search(fun, args=(make(2),), jit=False)
    assert digest(make(1), with_code=True) == digest(make(1), with_code=True)
    assert digest(make(1), with_code=True) != digest(make(2), with_code=True)


def test_a_sweep_does_not_reuse_the_cells_of_other_args(tmp_path):
    def best(day):
        problem = Problem(
            "day", lambda x, day: abs(x[0] - day.day), [(0, 9)], args=(day,), jit=False
        )
        options = {"runs": 1, "max_evals": 400, "checkpoint": tmp_path / "cells", "resume": True}
        return jaxswarm.sweep([PSO], [problem], **options).cells[0].runs.x.round().item()

    assert [best(datetime.date(2024, 1, day)) for day in (3, 7)] == [3, 7]


@pytest.mark.parametrize("jit", [True, False])
@pytest.mark.parametrize("runs", [None, 2])
def test_an_edited_function_is_refused(search, jit, runs):
    if runs:
        search = functools.partial(jaxswarm.minimize_batch, runs=runs, **search.keywords)
    first = search(bowl, jit=jit)
    with pytest.raises(ValueError, match=r"different.*fun"):
        search(lambda x: bowl(x - 1e-3), jit=jit)
    assert_same(search(lambda y: bowl(y), jit=jit), first)


def test_a_compiled_edit_far_from_every_saved_point_is_refused(search):
    search(bowl)
    with pytest.raises(ValueError, match="code or closed-over data in fun"):
        search(lambda x: jnp.where((x > 4.99).all(), -1, bowl(x)))


def test_noise_is_not_taken_for_an_edit(search):
    rng = np.random.default_rng(0)
    first = search(lambda x: bowl(x) + rng.normal(), jit=False)
    for _ in range(20):
        assert search(lambda x: bowl(x) + rng.normal(), jit=False).fun == first.fun
    with pytest.raises(ValueError, match="different fun"):
        search(lambda x: bowl(x) + 1e4 + rng.normal(), jit=False)


def test_a_resume_checks_its_points_on_the_executor(search):
    def remote(x):
        assert threading.current_thread() is not threading.main_thread()
        return bowl(x)

    with ThreadPoolExecutor(2) as executor:
        first = search(remote, jit=False, workers=executor)
        assert_same(search(remote, jit=False, workers=executor), first)


def test_a_slow_host_callback_is_interrupted_after_a_step(search):
    def slow(x):
        calls.append(x)
        if len(calls) == 1:
            threading.Thread(target=_thread.interrupt_main).start()
        return bowl(x)

    def fun(x):
        return jax.pure_callback(slow, x[0], x, vmap_method="expand_dims")

    calls, handler = [], signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            search(fun, max_evals=10_000, checkpoint=None, resume=False)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert len(calls) == 1


def test_a_resume_keeps_the_precision_of_its_checkpoint(search):
    search(bowl, dtype=jnp.float32)
    assert search(bowl, max_evals=200).x.dtype == np.float32


def test_a_shipped_name_defers_to_the_saved_weights(search, monkeypatch):
    first, shipped = search(bowl, policy="topology", jit=False), policies.load_policy("topology")
    retrained = jax.tree.map(lambda leaf: leaf * 2 if np.ndim(leaf) else leaf, shipped)
    monkeypatch.setattr(policies, "_shipped", lambda name: retrained)
    assert_same(search(bowl, policy="topology", jit=False), first)


@pytest.mark.parametrize(
    "change", [{"x0": np.ones(4)}, {"periodic": True}, {"constraints": lambda x: x - 1}]
)
def test_training_refuses_a_checkpoint_of_another_problem(tmp_path, change):
    options = {"iterations": 1, "problems": 1, "rollouts": 2, "max_evals": 300, "resume": True}
    options |= {"checkpoint": tmp_path / "training", "constraints": lambda x: x - 2}
    jaxswarm.train("topology", bowl, BOX, **options)
    with pytest.raises(ValueError, match="different"):
        jaxswarm.train("topology", bowl, BOX, **options | change)


def test_two_calls_cannot_share_a_checkpoint(search, tmp_path):
    def rival(result):
        with pytest.raises(ValueError, match="in use"):
            search(bowl, jit=False)
        return True

    assert search(bowl, jit=False, callback=rival).status == jaxswarm.Status.CALLBACK
    assert os.listdir(tmp_path) == ["file"]


def test_a_full_disk_does_not_cost_the_result(search, monkeypatch):
    def full(*contents):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill(result):
        monkeypatch.setattr(checkpoint_file, "save_tree", full)

    with pytest.warns(RuntimeWarning, match="No space left"):
        assert search(bowl, jit=False, callback=fill).nfev == 100


def test_a_replaced_file_keeps_its_mode(search, tmp_path):
    search(bowl, jit=False)
    (tmp_path / "file").chmod(0o600)
    search(bowl, jit=False, max_evals=200)
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


class Keyed(jaxswarm.Policy):
    def init(self, search):
        return jax.random.key(3)

    def ask(self, key, search):
        return jaxswarm.Proposal(jax.random.normal(key, (4, self.size)))

    def tell(self, key, feedback, search):
        return jax.random.split(key)[0], None


def test_a_key_in_a_policys_memory_is_saved(search):
    fun = Logged(bowl)
    search(fun, policy=Keyed(10), jit=False, callback=lambda result: True)
    search(fun, policy=Keyed(10), jit=False)
    assert len(np.unique(fun.points, axis=0)) == 100


@pytest.mark.parametrize("lanes", [False, True])
def test_ctrl_c_keeps_the_searches_under_way_in_a_batch(tmp_path, monkeypatch, lanes):
    monkeypatch.setattr(checkpoint_file, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(geometry, "_FEWEST_SEARCHES_FOR_LANES", 1 if lanes else 99)
    path, ended = tmp_path / "batch", threading.Event()
    batch = functools.partial(
        jaxswarm.minimize_batch, lambda x: jnp.sin(x**3).sum(), BOX, runs=2, policy=PSO
    )

    def spent():
        return load_tree(path, "batch checkpoint")["spent"] if path.exists() else 0

    def press_ctrl_c():
        while not ended.wait(0.02):
            if spent():
                return _thread.interrupt_main()

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press_ctrl_c).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            batch(max_evals=2e9, checkpoint=path)
    finally:
        ended.set()
        signal.signal(signal.SIGINT, handler)
    budget = spent() + 100
    assert budget > 100
    resumed = batch(max_evals=budget, checkpoint=path, resume=True)
    assert_same(resumed, batch(max_evals=budget, checkpoint=tmp_path / "whole"))


def test_a_vectorized_call_is_not_repeated_when_a_constraint_is_interrupted(search):
    fun, calls = Logged(rippled), iter(range(PSO.size + 5))

    def fence(x):
        return x[0] - 4 + 0 * next(calls)

    with pytest.raises(StopIteration):
        search(fun, jit=False, vectorized=True, constraints=fence)
    search(fun, jit=False, vectorized=True, constraints=lambda x: x[0] - 4)
    assert sum(map(len, fun.points)) == 100 + 2


SLEEPS_ON_WORKERS = """
import pathlib, time, os, jaxswarm
def slow(x):
    pathlib.Path(str(os.getpid())).touch()
    time.sleep(600)
jaxswarm.minimize(slow, [(0, 1)], policy="pso", jit=False, workers=2)
"""


def test_workers_end_with_a_terminated_search(start_python, tmp_path):
    process = start_python(SLEEPS_ON_WORKERS)
    while len(os.listdir(tmp_path)) < 2:
        assert process.poll() is None
        time.sleep(0.05)
    workers = [psutil.Process(int(name)) for name in os.listdir(tmp_path)]
    process.terminate()
    for _ in range(600):
        alive = [w for w in workers if w.is_running() and w.status() != psutil.STATUS_ZOMBIE]
        if not alive:
            break
        time.sleep(0.1)
    assert alive == []
