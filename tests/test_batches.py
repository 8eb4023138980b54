"""A batch's axes, and the same searches on threads, under vmap, on devices and over hosts."""

import socket
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from trials import BOX, CENTRE, D, Terrain, assert_same, bowl, search_rows, sized

from jaxswarm import Status
from jaxswarm.running import geometry, tiles
from jaxswarm.running.job import make_job
from jaxswarm.running.options import Options
from jaxswarm.running.plan import Plan

PSO = sized("pso")
ROWS = [Terrain(centre=CENTRE + row / 10) for row in range(7)]


def begun(rows=ROWS, policy=PSO, **options):
    """Searches so short that rounding cannot part them, as it does long ones."""
    return search_rows(policy, rows, max_evals=100, seed=2, **options)


def assert_alike(first, second):
    np.testing.assert_allclose(first.x, second.x, atol=1e-4)
    np.testing.assert_array_equal(first.nfev, second.nfev)


def test_the_axes_are_policies_rows_and_runs():
    other = PSO.replace(inertia=0.3)
    grid = begun(policy=[PSO, other], runs=3)
    assert (grid.x.shape, grid.message.shape) == ((2, 7, 3, D), (2, 7, 3))
    assert "42 x Used all of max_evals" in repr(grid)
    np.testing.assert_allclose(grid.x[0], begun(runs=3).x, atol=1e-4)
    np.testing.assert_allclose(grid.x[1, :, 0], begun(policy=other).x, atol=1e-4)


def test_a_search_does_not_depend_on_how_many_others_there_are():
    few, many = begun(ROWS[:2], runs=2), begun(runs=5)
    assert_same(few, jax.tree.map(lambda leaf: leaf[:2, :2], many))


def test_the_number_of_threads_changes_nothing(monkeypatch):
    results = []
    for cores in (1, 4):
        monkeypatch.setattr(tiles, "core_count", lambda cores=cores: cores)
        results.append(search_rows(PSO, ROWS, runs=9))
    assert_same(*results)


def test_a_callback_can_skip_the_rest(capsys):
    result = begun(runs=20, callback=lambda finished: True, progress=True)
    skipped = result.status == Status.CALLBACK
    assert 0 < skipped.sum() < 140
    assert not result.success[skipped].any()
    assert not result.nfev[skipped].any()
    np.testing.assert_array_equal(result.x[~skipped], begun(runs=20).x[~skipped])
    assert f"{140 - skipped.sum()}/140" in capsys.readouterr().err


@pytest.mark.parametrize("n_devices", [1, 3])
def test_the_accelerators_path_runs_the_same_searches_tile_by_tile(monkeypatch, n_devices):
    expected = begun(target=5)
    monkeypatch.setattr(geometry, "is_cpu", lambda device: False)
    monkeypatch.setattr(geometry, "_ASSUMED_MEMORY", 2**17)  # Room for a few at a time.
    assert_alike(begun(target=5, devices=jax.devices("cpu")[:n_devices]), expected)
    assert len(set(expected.nfev)) > 1  # Some stop while their neighbours go on.


def slots_on(memory, fun):
    device = SimpleNamespace(platform="gpu", memory_stats=lambda: {"bytes_limit": memory})
    job = make_job(fun, BOX, Options(policy=PSO))
    with job.running():
        return geometry.plan_geometry(Plan.of(job, [], 1).shared, 0, 10**9, device).slots


def test_tiles_are_sized_to_the_devices_memory():
    assert slots_on(1, bowl) == 1
    assert slots_on(2**36, bowl) == 64 * slots_on(2**30, bowl)
    assert slots_on(2**30, bowl) * 3 * D * PSO.size * 8 < 2**30 / 4  # The swarms' three arrays.


@pytest.mark.parametrize(
    "wrap", [jax.jit, jax.checkpoint, lambda f: lambda x: jax.lax.map(f, x[None])[0]]
)
def test_the_estimate_of_memory_sees_into_nested_programs(wrap):
    wide = wrap(lambda x: jnp.sin(x[0] * jnp.arange(100_000.0)).sum())
    assert slots_on(2**34, wide) * PSO.size * 100_000 * 8 < 2**34 / 4


@pytest.mark.parametrize(("n_rows", "runs"), [(1, None), (7, None), (7, 101)])
def test_any_batch_spreads_over_several_devices(n_rows, runs):
    devices = jax.devices("cpu")
    assert len(devices) == 3
    assert_alike(begun(ROWS[:n_rows], runs=runs, devices=devices), begun(ROWS[:n_rows], runs=runs))


HOST = """
import functools, os, sys
os.environ["no_proxy"] = os.environ["no_grpc_proxy"] = "127.0.0.1"
import jax, numpy as np
from jaxlib import _jax

# Gloo would otherwise listen on the address of this machine's name.
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
from trials import CENTRE, Terrain, search_rows, sized

address, host = f"127.0.0.1:{sys.argv[1]}", int(sys.argv[2])
jax.distributed.initialize(
    address, 2, host, coordinator_bind_address=address, cluster_detection_method="deactivate"
)
assert (jax.device_count(), jax.local_device_count()) == (2, 1)
rows = [Terrain(centre=CENTRE + row / 10) for row in range(7)]
options = dict(max_evals=100, seed=2, runs=3, devices=jax.devices(), checkpoint="b", resume=True)
# One host alone asks to stop, and then both resume from the file that the first wrote.
partly = search_rows(sized("pso"), rows, callback=lambda finished: host == 1, **options)
assert 0 < np.count_nonzero(partly.nfev) < 21
np.save(f"host{host}", search_rows(sized("pso"), rows, **options).x)
"""


def test_two_hosts_share_a_batch_and_each_gets_the_whole_result(start_python, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    for process in [start_python(HOST, port, host) for host in range(2)]:
        _, errors = process.communicate(timeout=300)
        assert process.returncode == 0, errors
    for host in range(2):
        np.testing.assert_allclose(
            np.load(tmp_path / f"host{host}.npy"), begun(runs=3).x, atol=1e-4
        )
