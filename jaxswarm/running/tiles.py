"""Runs a batch tile by tile, on a thread for each core or device.

Working memory does not grow with the batch. No call runs for long, so that Ctrl-C is heard and a
checkpoint can hold the searches under way.
"""

from __future__ import annotations

import collections
import dataclasses
import queue
import threading
import time
from collections.abc import Callable, Generator
from concurrent import futures
from typing import Any

import jax
import numpy as np

from jaxswarm.problem.workers import core_count
from jaxswarm.running import engine, geometry
from jaxswarm.running.engine import Outcome, Shared, Ticket
from jaxswarm.running.programs import program_for
from jaxswarm.running.state import Run
from jaxswarm.running.steppers import Pace

_SECONDS_BETWEEN_LOOKS = 0.2
_TILES_TO_A_THREAD = 4  # At least, if the searches run in turn or someone is watching.

UnderWay = tuple[np.ndarray, Run]  # Places in the batch, and their searches along a first axis.


@dataclasses.dataclass
class _Tile:
    places: np.ndarray
    pool: Any = None  # As of the latest call.


class Tiles:
    """Runs searches on some of this host's devices.

    Args:
        tickets_of: Gives the tickets for an array of places in the batch.
        total: How many searches the batch has for this host.
        resumed: Searches to go on with, in place of new ones.
    """

    def __init__(
        self,
        shared: Shared,
        tickets_of: Callable[[np.ndarray], Ticket],
        total: int,
        devices: list[Any],
        keep_tally: bool,
        resumed: UnderWay | None,
    ) -> None:
        self.tickets_of, self.resumed = tickets_of, resumed
        row_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(tickets_of(np.zeros(1, int))))
        self.geometry = geometry.plan_geometry(
            shared, row_bytes, -(-total // len(devices)), devices[0]
        )
        self.x64 = shared.setup.box.dtype == np.float64
        self.open = collections.deque[tuple[_Tile, futures.Future[Outcome]]]()
        self.stopped = threading.Event()
        self.idle = queue.SimpleQueue[Any]()
        self.n_threads = max(core_count() if self.geometry.on_cpu else 1, len(devices))
        work = shared.objective.work(shared.setup.policy.n_points) * self.geometry.lanes
        tickets, count = self._tickets(np.zeros(1, int)), np.int32(0)
        fresh, empty = np.zeros(self.geometry.slots, bool), self.geometry.empty_pool(np)
        stations = []
        for device in devices:
            placed, pool = jax.device_put((shared, empty), device)
            inputs = placed, tickets, pool, fresh, count, count
            settings = {"geometry": self.geometry, "keep_tally": keep_tally}
            program = program_for(engine.work, *inputs, alone=True, **settings)
            # Compiled here, once, under the caller's settings, which other threads lack.
            stations.append((program.lower(*inputs).compile(), placed, pool, device))
        for thread in range(self.n_threads):
            self.idle.put((*stations[thread % len(stations)], Pace(work)))

    def run(self, first: int, end: int, watched: bool) -> Generator[Outcome | None, None, None]:
        """Yields the outcomes from `first` to `end` in order, and None now and then between."""
        shares = self.n_threads * (_TILES_TO_A_THREAD if watched or self.geometry.lanes == 1 else 1)
        n_tiles = shares * -(-(end - first) // (shares * self.geometry.slots))
        size = -(-(end - first) // max(n_tiles, 1))
        starts = iter(range(first, end, max(size, 1)))
        threads = futures.ThreadPoolExecutor(self.n_threads)
        try:
            while True:
                while len(self.open) < 4 * self.n_threads and (start := next(starts, end)) < end:
                    tile = _Tile(np.arange(start, min(start + size, end)))
                    self.open.append((tile, threads.submit(self._finish, tile)))
                if not self.open:
                    return
                oldest = self.open[0][1]
                if futures.wait([oldest], _SECONDS_BETWEEN_LOOKS).done:
                    yield oldest.result()
                    self.open.popleft()
                else:
                    yield None
        except BaseException:
            self.stopped.set()
            raise
        finally:
            threads.shutdown(cancel_futures=True)

    def under_way(self) -> list[UnderWay]:
        """The searches of every tile that has begun and has not yet been handed over."""
        found = []
        for tile, _ in list(self.open):
            if (pool := tile.pool) is not None:
                used = {name: np.asarray(rows)[: len(tile.places)] for name, rows in pool.items()}
                runs = self.geometry.runs_in(used)
                found.append((tile.places, jax.tree.map(lambda a: np.moveaxis(a, -1, 0), runs)))
        return found

    def _tickets(self, places: np.ndarray) -> Ticket:
        return self.tickets_of(np.pad(places, (0, self.geometry.slots - len(places)), "edge"))

    def _finish(self, tile: _Tile) -> Outcome:
        station = program, shared, pool, device, pace = self.idle.get()
        count, fresh = len(tile.places), np.ones(self.geometry.slots, bool)
        try:
            with jax.enable_x64(self.x64):
                if self.resumed is not None:
                    pool = jax.device_put(self._refilled(tile.places, fresh, *self.resumed), device)
                tickets = self._tickets(tile.places)
                while not self.stopped.is_set():
                    effort, began = np.int32(pace.steps), time.monotonic()
                    pool, outcome, left = program(
                        shared, tickets, pool, fresh, np.int32(count), effort
                    )
                    pace.took(int(effort) - int(left), time.monotonic() - began)
                    tile.pool, fresh = pool, np.zeros_like(fresh)
                    if np.asarray(outcome[0].status)[:count].all():
                        return jax.tree.map(lambda leaf: np.asarray(leaf)[:count], outcome)
            raise futures.CancelledError
        finally:
            self.idle.put(station)

    def _refilled(self, places: np.ndarray, fresh: np.ndarray, saved: np.ndarray, runs: Run) -> Any:
        """A pool with the saved searches of these places, which are then not `fresh`."""
        pool, own = self.geometry.empty_pool(np), np.isin(saved, places)
        slots = saved[own] - places[0]
        fresh[slots] = False
        chosen = jax.tree.map(lambda leaf: np.moveaxis(leaf[own], 0, -1), runs)
        for name, block in self.geometry.packing.pack(chosen, np).items():
            pool[name][slots] = block.T
        return pool
