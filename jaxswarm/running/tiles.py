"""Runs a batch tile by tile, so that working memory does not grow with it.

On a CPU a tile's searches run one after another: each then stays in the cache, takes only the
branch it needs and stops when it is done. Tiles go to a thread a core. On an accelerator, or
inside the user's `jit`, the same search runs under `vmap`.
"""

from __future__ import annotations

import collections
import functools
import math
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxswarm.problem.layout import is_key
from jaxswarm.problem.traced import TracedObjective
from jaxswarm.running import loop
from jaxswarm.running.programs import program_for, run_compiled
from jaxswarm.running.result import Result
from jaxswarm.running.state import Setup, Tally

_CPU_TILE_SEARCHES, _CPU_TILE_BYTES = 512, 2**22
_CPU_TILE_WORK = 2**23  # Coordinates evaluated: enough to hide the cost of a call.
_ASSUMED_MEMORY = 2**30  # Of a device that does not report its own.
_AXIS = "searches"


class Lane(NamedTuple):
    """What tells one search of a batch from the others."""

    policy: Any
    row: Any
    run: Any
    data: dict[int, Any]
    earlier: Tally | None = None


class Shared(NamedTuple):
    """What all searches of a batch have in common."""

    setup: Setup
    objective: TracedObjective
    policies: Any  # The policies of a list, stacked; otherwise None.


Outcome = tuple[Result, Tally | None]


def search(shared: Shared, lane: Lane, keep_tally: bool = False) -> Outcome:
    setup = shared.setup
    if shared.policies is not None:
        setup = setup.replace(policy=jax.tree.map(lambda leaf: leaf[lane.policy], shared.policies))
    run = loop.start(setup, lane.row, lane.run, lane.earlier)
    run = loop.advance(setup, run, functools.partial(shared.objective.evaluate, lane.data))
    return loop.conclude(setup, run), run.tally if keep_tally else None


def search_in_turn(shared: Shared, lanes: Lane, count: Array, *, keep_tally: bool) -> Outcome:
    """The first `count` lanes; the rest is padding that keeps the program's shape."""
    # Tracing once through `jit` gives the shapes now and the loop's body below.
    one = jax.jit(lambda i: search(shared, jax.tree.map(lambda a: a[i], lanes), keep_tally))
    blank = jax.tree.map(
        lambda leaf: jnp.zeros((len(lanes.row), *leaf.shape), leaf.dtype),
        one.eval_shape(jnp.int32(0)),
    )

    def fill(i: Array, outcomes: Outcome) -> Outcome:
        put = functools.partial(lax.dynamic_update_index_in_dim, index=i, axis=0)
        return jax.tree.map(put, outcomes, one(i))

    return lax.fori_loop(jnp.int32(0), count, fill, blank)


def search_at_once(shared: Shared, lanes: Lane, count: Array, *, keep_tally: bool) -> Outcome:
    return jax.vmap(lambda lane: search(shared, lane, keep_tally))(lanes)


def search_sharded(
    shared: Shared, lanes: Lane, count: Array, *, keep_tally: bool, mesh: Mesh, kernel: Any
) -> Outcome:
    whole, split = PartitionSpec(), PartitionSpec(_AXIS)
    outcomes = jax.shard_map(
        functools.partial(kernel, keep_tally=keep_tally),
        mesh=mesh,
        in_specs=(whole, split, whole),
        out_specs=split,
        check_vma=False,
    )(shared, lanes, count)
    return _replicated(outcomes, mesh=mesh)  # Every host returns the whole result.


def search_traced(shared: Shared, lanes: Lane, rows: dict[int, Array], *, tile: int) -> Result:
    """A whole batch as one program, for use inside the user's transformations."""
    shared, rows = lax.stop_gradient((shared, rows))
    total = len(lanes.row)
    tiles = -(-total // tile)
    index = jnp.minimum(jnp.arange(tiles * -(-total // tiles)), total - 1).reshape(tiles, -1)

    def one(i: Array) -> Result:
        lane = jax.tree.map(lambda leaf: leaf[i], lanes)
        return search(shared, lane._replace(data={k: a[lane.row] for k, a in rows.items()}))[0]

    results = lax.map(jax.vmap(one), index)
    return jax.tree.map(lambda leaf: leaf.reshape(index.size, *leaf.shape[2:])[:total], results)


def read_devices(devices: Any) -> list[Any]:
    """The devices to spread over: by default every local accelerator, or the CPU."""
    if devices is None:
        chosen = jax.config.jax_default_device  # type: ignore[attr-defined]
        if isinstance(chosen, jax.Device):
            return [chosen]
        local = jax.local_devices(backend=chosen)
        return local[:1] if local[0].platform == "cpu" else local
    listed = list(np.ravel(np.array(devices, object)))
    if not listed or not all(isinstance(device, jax.Device) for device in listed):
        raise TypeError(f"devices must be JAX devices, as from jax.devices(); got {devices!r}")
    if len(set(listed)) < len(listed) or len({device.platform for device in listed}) > 1:
        raise ValueError(f"devices must be distinct and of one kind; got {listed}")
    if all(device.process_index != jax.process_index() for device in listed):
        raise ValueError(f"devices must include one of this process's own; got {listed}")
    return listed


def from_all_hosts(devices: list[Any], numbers: list[int]) -> np.ndarray:
    """The numbers as each device's host has them, a row a device. Waits for every host."""
    own = np.array([numbers], np.int32)
    if len({device.process_index for device in devices}) == 1:
        return own
    split = NamedSharding(Mesh(np.array(devices), (_AXIS,)), PartitionSpec(_AXIS))
    rows = jax.make_array_from_callback((len(devices), len(numbers)), split, lambda _: own)
    return np.asarray(run_compiled(_replicated, rows, mesh=split.mesh))


def _replicated(tree: Any, *, mesh: Mesh) -> Any:
    return lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))


def runs_in_turn(device: Any) -> bool:
    return device.platform == "cpu"


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def vmap_capacity(shared: Shared, lane_bytes: int, device: Any) -> int:
    """How many searches fit in a quarter of a device's memory: a power of two."""
    setup = shared.setup
    state = _bytes(program_for(loop.start, setup).eval_shape(setup))
    evaluation = shared.objective.footprint * setup.policy.n_points * setup.box.dtype.itemsize
    pairs = 8 * setup.policy.n_points**2
    memory = (device.memory_stats() or {}).get("bytes_limit", _ASSUMED_MEMORY)
    return 2 ** int(math.log2(max(memory / 4 / (8 * state + evaluation + pairs + lane_bytes), 1)))


def _bytes(tree: Any) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def run_tiles(
    shared: Shared, lanes_of: Any, first: int, total: int, devices: list[Any], keep_tally: bool
) -> Iterator[Outcome]:
    """Yields the outcomes of searches `first` to `total`, in order, as NumPy arrays.

    `lanes_of` gives the lanes for an array of positions in the batch.
    """
    setup, in_turn = shared.setup, runs_in_turn(devices[0])
    threads = core_count() if in_turn and len(devices) == 1 else 1
    lane_bytes = (
        _bytes(lanes_of(np.zeros(1, int))) + 8 * setup.box.dimension + 24 * setup.history_size
    )
    share = -(-total // len(devices))
    if in_turn:
        capacity = min(max(_CPU_TILE_BYTES // lane_bytes, 1), _CPU_TILE_SEARCHES)
        by_work = _CPU_TILE_WORK // (int(setup.max_evals) * setup.box.dimension)
        per_device = max(min(capacity, by_work, -(-share // (4 * threads))), 1)
    else:
        local = next(d for d in devices if d.process_index == jax.process_index())
        capacity = min(vmap_capacity(shared, lane_bytes, local), 2 ** math.ceil(math.log2(share)))
        per_device = capacity
    kernel = search_in_turn if in_turn else search_at_once
    mesh = Mesh(np.array(devices), (_AXIS,))
    x64 = setup.box.dtype == np.float64

    def place(tree: Any, *axes: str) -> Any:
        if len(devices) == 1:
            return tree if axes else jax.device_put(tree, devices[0])
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.tree.map(
            lambda a: jax.make_array_from_callback(
                a.shape, sharding, (a if is_key(a) else np.asarray(a)).__getitem__
            ),
            tree,
        )

    def positions(start: int, count: int) -> np.ndarray:
        slots = np.arange(len(devices))[:, None] * count + np.arange(capacity)
        return np.minimum(start + slots, total - 1).ravel()

    shared = place(shared)
    inputs = shared, place(lanes_of(positions(first, 0)), _AXIS), np.int32(0)
    if len(devices) == 1:
        program = program_for(kernel, *inputs, keep_tally=keep_tally)
    else:
        program = program_for(
            search_sharded, *inputs, keep_tally=keep_tally, mesh=mesh, kernel=kernel
        )
    if threads > 1:
        program(*inputs)  # Compiles here, once, under the caller's settings.

    def run_tile(start: int) -> Outcome:
        size = min(per_device * len(devices), total - start)
        count = -(-size // len(devices))
        with jax.enable_x64(x64):
            lanes = place(lanes_of(positions(start, count)), _AXIS)
            outcome = program(shared, lanes, np.int32(count))
        used = (np.arange(len(devices))[:, None] * capacity + np.arange(count)).ravel()[:size]
        return jax.tree.map(lambda leaf: np.asarray(leaf)[used], outcome)

    starts = range(first, total, per_device * len(devices))
    if threads == 1 or len(starts) == 1:
        yield from map(run_tile, starts)
        return
    pool, queued = ThreadPoolExecutor(threads), collections.deque[Future[Outcome]]()
    try:
        for start in starts:
            queued.append(pool.submit(run_tile, start))
            if len(queued) > 2 * threads:
                yield queued.popleft().result()
        while queued:
            yield queued.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
