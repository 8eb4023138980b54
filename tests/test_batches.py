"""A batch's axes, and the same searches on threads, under vmap, on devices and over hosts."""

import socket

import jax
import numpy as np
import pytest
from trials import CENTRE, D, Terrain, assert_same, search_rows, sized

from jaxswarm import Status
from jaxswarm.running import tiles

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
    monkeypatch.setattr(tiles, "runs_in_turn", lambda device: False)
    monkeypatch.setattr(tiles, "vmap_capacity", lambda *_: 2)
    assert_alike(begun(target=5, devices=jax.devices("cpu")[:n_devices]), expected)
    assert len(set(expected.nfev)) > 1  # Some stop while their neighbours go on.


def test_tiles_are_sized_to_the_devices_memory(monkeypatch):
    class Device:
        def __init__(self, memory):
            self.memory_stats = lambda: {"bytes_limit": memory}

    capacities, capacity = [], tiles.vmap_capacity

    def measure(shared, lane_bytes, device):
        capacities.extend(capacity(shared, lane_bytes, Device(m)) for m in (1, 2**30, 2**36))
        raise InterruptedError

    monkeypatch.setattr(tiles, "runs_in_turn", lambda device: False)
    monkeypatch.setattr(tiles, "vmap_capacity", measure)
    with pytest.raises(InterruptedError):
        begun()
    assert capacities[0] == 1
    assert capacities[2] == 64 * capacities[1]
    assert capacities[1] * 3 * D * PSO.size * 4 < 2**30 / 4  # Positions, velocities and bests.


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
