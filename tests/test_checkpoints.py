import _thread
import os
import signal
import threading
import time

import numpy as np
import pytest
from trials import (
    BOX,
    START,
    Logged,
    Terrain,
    assert_same,
    bowl,
    rippled,
    search_one,
    search_python,
    search_rows,
    sized,
)

import jaxswarm
from jaxswarm import Status
from jaxswarm.files import checkpoint_file
from jaxswarm.files.storage import load_tree

PSO = sized("pso")
CHECKS = 2  # The points that a resume evaluates again.
ROWS = [Terrain(ripple=4)] * 12


@pytest.fixture
def path(tmp_path):
    return tmp_path / "search.safetensors"


def spent(path):
    return load_tree(path, "search checkpoint")["spent"] if path.exists() else 0


def failing_after(calls, error, fun=rippled):
    left = iter(range(calls))

    def failing(x):
        if next(left, None) is None:
            raise error
        return fun(x)

    return failing


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError, SystemExit])
def test_an_exception_saves_then_propagates_and_no_finished_evaluation_is_lost(path, error):
    with pytest.raises(error):
        search_python(PSO, failing_after(3 * PSO.size + 2, error), max_evals=300, checkpoint=path)
    fun = Logged(rippled)
    resumed = search_python(None, fun, max_evals=None, checkpoint=path, resume=True)
    assert_same(resumed, search_python(PSO, rippled, max_evals=300))
    assert len(fun.values) == 300 - (3 * PSO.size + 2) + CHECKS


def test_a_finished_search_resumes_with_a_check_of_two_points(path):
    first, fun = search_python(PSO, bowl, max_evals=100, checkpoint=path), Logged(bowl)
    assert_same(search_python(PSO, fun, max_evals=100, checkpoint=path, resume=True), first)
    np.testing.assert_array_equal(fun.points, [first.x, START])


def test_ctrl_c_stops_a_compiled_search_and_saves_it(path, monkeypatch):
    monkeypatch.setattr(checkpoint_file, "SECONDS_BETWEEN_SAVES", 0)
    ended = threading.Event()

    def press_ctrl_c():
        while not ended.wait(0.02):
            if spent(path) > PSO.size:
                return _thread.interrupt_main()

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=press_ctrl_c).start()
    try:
        with pytest.raises(KeyboardInterrupt):
            search_one(PSO, max_evals=2e9, checkpoint=path)
    finally:
        ended.set()
        signal.signal(signal.SIGINT, handler)
    budget = spent(path) + 100
    resumed = search_one(PSO, max_evals=budget, checkpoint=path, resume=True)
    assert_same(resumed, search_one(PSO, max_evals=budget))


SAVES_EACH_STEP = """
import sys
from jaxswarm.files.checkpoint_file import CheckpointFile
from trials import rippled, search_python, sized

CheckpointFile.save_if_due = CheckpointFile.save
search_python(sized("pso"), rippled, max_evals=10**9, checkpoint=sys.argv[1])
"""


def test_the_file_opens_whenever_the_process_is_killed(path, start_python):
    process = start_python(SAVES_EACH_STEP, path)
    while not spent(path):
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.05)
    # A frozen process has left on disk just what killing it then would.
    rng, progress, half_written = np.random.default_rng(0), [], 0
    while len(progress) < 100 or not half_written:
        process.send_signal(signal.SIGCONT)
        time.sleep(rng.uniform(0, 0.004))
        process.send_signal(signal.SIGSTOP)
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        progress.append(spent(path))
        half_written = len(list(path.parent.glob(".*.partial")))
    process.kill()
    assert process.wait() == -signal.SIGKILL
    assert progress == sorted(progress)
    budget = spent(path) + 100
    resumed = search_python(PSO, rippled, max_evals=budget, checkpoint=path, resume=True)
    assert_same(resumed, search_python(PSO, rippled, max_evals=budget))
    assert list(path.parent.iterdir()) == [path]


def test_a_larger_budget_goes_on_with_the_saved_sizes_and_a_true_history(path):
    fun, options = Logged(rippled), {"checkpoint": path, "resume": True, "history": True}
    first = search_python("pso", fun, max_evals=80, **options)
    second = search_python("pso", fun, max_evals=2_000, **options)
    del fun.values[80 : 80 + CHECKS]
    assert second.nfev == len(fun.values) == 2_000
    assert second.fun == min(fun.values) < first.fun
    assert second.nit == 2_000 / 80 * first.nit
    running = np.minimum.accumulate(fun.values)
    np.testing.assert_array_equal(second.history, running[second.timeline.nfev - 1])


CALL = {"args": ({"gain": np.ones(3)},), "constraints": lambda x, data: x[0] - 4, "max_evals": 50}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"resume": False}, "exists: pass resume=True"),
        ({"bounds": BOX * 2}, "different bounds"),
        ({"args": ({"gain": np.array([1, 1, 2.0])},)}, "different args"),
        ({"seed": 1}, "different seed"),
        ({"x0": -START}, "different x0"),
        ({"constraints": None}, "different constraints"),
        ({"constraints": lambda x, data: x[0] - 3}, "different constraints"),
        ({"integrality": True}, "different integrality"),
        ({"periodic": True}, "different periodic"),
        ({"policy": PSO.replace(inertia=0.5)}, "different policy"),
        ({"policy": PSO.replace(n_particles=5)}, "different policy"),
        ({"policy": "aio"}, "different policy"),
        ({"dtype": np.float32}, "different precision"),
        ({"equality_tolerance": 0.1}, "different equality_tolerance"),
        ({"max_evals": 10}, "below the 50 evaluations"),
        ({"history": True}, "history cannot be turned on"),
    ],
)
def test_another_call_is_refused_and_the_file_left_alone(path, change, message):
    call = CALL | {"bounds": BOX, "policy": PSO, "x0": START, "jit": False, "checkpoint": path}
    jaxswarm.minimize(lambda x, data: bowl(x), **call)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message) as refusal:
        jaxswarm.minimize(lambda x, data: bowl(x), **call | {"resume": True} | change)
    assert str(path) in str(refusal.value)
    assert path.read_bytes() == before


def test_a_path_that_cannot_be_written_fails_before_any_evaluation(path):
    path.touch()
    with pytest.raises(OSError, match=path.name):
        search_python(PSO, failing_after(0, AssertionError), checkpoint=path / "inside")


def test_the_objective_may_change_the_working_directory(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    (elsewhere := path.parent / "case").mkdir()
    search_python(PSO, lambda x: os.chdir(elsewhere) or 0, max_evals=50, checkpoint=path.name)
    assert spent(path) == 50


def test_an_interrupted_batch_resumes_to_the_same_end(path):
    def interrupt(finished):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        search_rows(PSO, ROWS, checkpoint=path, callback=interrupt)
    assert 0 < load_tree(path, "batch checkpoint")["finished"] < len(ROWS)
    resumed = search_rows(PSO, ROWS, checkpoint=path, resume=True)
    assert_same(resumed, search_rows(PSO, ROWS, checkpoint=path.with_name("whole")))
    with pytest.raises(ValueError, match="different args"):
        search_rows(PSO, ROWS[1:], checkpoint=path, resume=True)


def test_a_batch_goes_on_with_a_larger_budget_even_if_stopped_on_the_way(path):
    options = {"checkpoint": path, "resume": True}
    first = search_rows(PSO, ROWS, max_evals=100, **options)
    partly = search_rows(PSO, ROWS, max_evals=900, callback=lambda finished: True, **options)
    assert set(partly.nfev) == {100, 900}
    second = search_rows(PSO, ROWS, max_evals=900, **options)
    assert (second.nfev == 900).all()
    assert (second.status == Status.MAX_EVALS).all()
    assert (second.fun <= first.fun).all()
    assert second.fun.mean() < first.fun.mean() / 2


def test_a_python_batch_keeps_every_finished_evaluation(path):
    def batch(fun, **options):
        options |= {"policy": PSO, "x0": START, "runs": 3, "max_evals": 50, "jit": False}
        return jaxswarm.minimize_batch(fun, BOX, **options)

    with pytest.raises(RuntimeError):
        batch(failing_after(120, RuntimeError), checkpoint=path)
    fun = Logged(rippled)
    assert_same(batch(fun, checkpoint=path, resume=True), batch(rippled))
    assert len(fun.values) == 150 - 120 + CHECKS
