"""jit=False: in turn, vectorised, and on workers."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from trials import BOX, CENTRE, START, D, Logged, assert_same, bowl, search_python, sized

import jaxswarm
from jaxswarm import Status

PSO = sized("pso")


def short(fun, **options):
    return search_python(PSO, fun, **{"max_evals": 60} | options)


def test_a_function_may_change_its_argument_and_reuse_its_output():
    output = np.zeros(1)

    def careless(x):
        x -= CENTRE
        output[0] = (x**2).sum()
        return output

    assert_same(short(careless), short(bowl))


def test_args_arrive_as_they_are():
    token, received = object(), []
    data = {"text": "a", "list": [1, 2]}
    short(lambda x, *args: received.append(args) or 0, args=(token, data))
    assert all(first is token and second is data for first, second in received)
    assert len(received) == 60


def test_a_masked_value_is_a_failure():
    result = short(lambda x: np.ma.masked if x[0] < 0 else bowl(x))
    assert result.n_nonfinite > 0
    assert result.x[0] >= 0


def test_vectorized_gets_only_live_rows_and_finds_the_same():
    fun = Logged(bowl)
    assert_same(short(fun, vectorized=True, max_evals=61), short(bowl, max_evals=61))
    assert fun.points[0].shape == (PSO.size, D)
    assert sum(map(len, fun.points)) == 61


@pytest.mark.parametrize(
    ("fun", "options", "message"),
    [
        (lambda x: x, {}, "scalar, not shape"),
        (lambda x: None, {}, "scalar, not None"),
        (lambda x: (1.0, 2.0), {}, "scalar, not a tuple of 2"),
        (lambda x: "1", {}, "real numbers"),
        (lambda x: 1j, {}, "real numbers"),
        (np.sum, {"vectorized": True}, "scalar for each point"),
    ],
)
def test_what_is_not_one_number_a_point_is_refused(fun, options, message):
    with pytest.raises((TypeError, ValueError), match=f"fun must return.*{message}"):
        short(fun, **options)


def test_a_callback_sees_each_step_and_only_true_stops():
    seen = []
    assert short(bowl, callback=lambda result: seen.append(result.nfev) or 7).nfev == 60
    assert seen == [*range(PSO.size, 60, PSO.size), 60]
    stopped = short(bowl, callback=lambda result: result.nfev > PSO.size)
    assert (stopped.status, stopped.nfev) == (Status.CALLBACK, 2 * PSO.size)


def test_history_is_the_running_minimum(capsys):
    fun = Logged(bowl)
    result = short(fun, history=True, progress=True, max_evals=250)
    running = np.minimum.accumulate(fun.values)
    np.testing.assert_array_equal(result.history, running[result.timeline.nfev - 1])
    assert result.timeline.nfev[-1] == 250
    assert "250/250" in capsys.readouterr().err


def test_a_batch_gives_each_row_its_data():
    shifts = np.array([0.0, 1.0])
    options = {"args": (shifts, "name"), "in_axes": (0, None), "policy": PSO, "x0": START}
    batch = jaxswarm.minimize_batch(lambda x, s, _: bowl(x - s), BOX, jit=False, **options)
    np.testing.assert_allclose(batch.x, CENTRE + shifts[:, None], atol=0.01)
    np.testing.assert_array_equal(batch.x[0], search_python(PSO, bowl).x)


def portable_bowl(folder):
    """Pickles by value, so that a worker need not import JAX. It notes the process that ran it."""
    centre = CENTRE

    def fun(x):
        (folder / str(os.getpid())).touch()
        return ((x - centre) ** 2).sum(-1)

    return fun


def ran_elsewhere(folder):
    processes = {int(path.name) for path in folder.iterdir()}
    return processes and os.getpid() not in processes


def test_worker_processes_change_nothing_and_end_with_the_search(tmp_path):
    assert_same(short(portable_bowl(tmp_path), workers=2), short(bowl))
    assert ran_elsewhere(tmp_path)
    for path in tmp_path.iterdir():
        with pytest.raises(ProcessLookupError):
            os.kill(int(path.name), 0)


def test_an_error_in_a_worker_process_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        short(lambda x: 1 / 0, workers=2)


def test_an_executor_is_used_and_left_open():
    with ThreadPoolExecutor(3) as pool:
        assert_same(short(bowl, workers=pool), short(bowl))
        assert pool.submit(abs, -1).result() == 1


def test_a_dask_cluster_changes_nothing(tmp_path):
    import distributed

    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    )
    with cluster, distributed.Client(cluster, set_as_default=False) as client:
        for workers in (client.get_executor(pure=False), client):
            assert_same(short(portable_bowl(tmp_path), workers=workers), short(bowl))
        hasty = short(portable_bowl(tmp_path), workers=client, asynchronous=True, eval_timeout=60)
        assert (hasty.nfev, hasty.fun) == (60, bowl(hasty.x))
    assert ran_elsewhere(tmp_path)
