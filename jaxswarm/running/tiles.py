"""Runs a batch tile by tile, on a thread for each core or device.

Working memory does not grow with the batch. No call runs for long, so that Ctrl-C is heard and a
checkpoint can hold the searches under way.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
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
from jaxswarm.running.packing import Blocks
from jaxswarm.running.programs import compiled_for, program_for
from jaxswarm.running.state import Run
from jaxswarm.running.steppers import Pace

_SECONDS_BETWEEN_LOOKS = 0.2
_TILES_AHEAD = 4  # For each thread, past the oldest that is unfinished.
_TILES_TO_A_THREAD = 4  # At least, if the searches run in turn or someone is watching.

UnderWay = tuple[np.ndarray, Run]  # Places in the batch, and their searches along a first axis.


@dataclasses.dataclass
class _Station:
    """What one thread works with. Each call overwrites the pool, under the lock."""

    program: Any
    shared: Shared
    pool: Blocks
    device: Any
    pace: Pace
    lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)
    places: np.ndarray | None = None  # Of the searches in the pool.


class Tiles:
    """Runs searches on some of this host's devices.

    Args:
        tickets_of: Gives the tickets for an array of places in the batch.
        total: How many searches the batch has for this host.
        resumed: Searches to go on with, in place of new ones.
        may_stop: Whether `under_way` may be asked for though nothing is saved.
    """

    def __init__(
        self,
        shared: Shared,
        tickets_of: Callable[[np.ndarray], Ticket],
        total: int,
        devices: list[Any],
        keep_tally: bool,
        resumed: UnderWay | None,
        may_stop: bool = False,
    ) -> None:
        self.keeps_searches = keep_tally or may_stop
        self.tickets_of, self.resumed = tickets_of, resumed
        row_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(tickets_of(np.zeros(1, int))))
        self.geometry = geometry.plan_geometry(
            shared, row_bytes, -(-total // len(devices)), devices[0]
        )
        self.x64 = shared.setup.box.dtype == np.float64
        self.stopped = threading.Event()
        self.waiting: dict[int, UnderWay] = {}  # Finished tiles that have not been handed over.
        self.stations: list[_Station] = []
        self.idle = queue.SimpleQueue[_Station]()
        self.n_threads = max(core_count() if self.geometry.on_cpu else 1, len(devices))
        tickets, count = self._tickets(np.zeros(1, int)), np.int32(0)
        settings = {"geometry": self.geometry, "keep_tally": keep_tally}
        fresh, programs = np.True_, {}
        for device in itertools.islice(itertools.cycle(devices), min(self.n_threads, total)):
            pool = jax.device_put(self.geometry.empty_pool(np), device, may_alias=False)
            if device not in programs:
                inputs = jax.device_put(shared, device), tickets, pool, fresh, count, count
                program = program_for(engine.work, *inputs, alone=True, donated=2, **settings)
                programs[device] = compiled_for(program, device, *inputs), inputs[0]
            pace = Pace(shared.objective, shared.setup.policy.n_points, self.geometry.lanes)
            self.stations.append(_Station(*programs[device], pool, device, pace))
            self.idle.put(self.stations[-1])

    def run(self, first: int, end: int, watched: bool) -> Generator[Outcome | None, None, None]:
        """Yields the outcomes from `first` to `end` in order, and None now and then between."""
        shares = self.n_threads * (_TILES_TO_A_THREAD if watched or self.geometry.lanes == 1 else 1)
        n_tiles = shares * -(-(end - first) // (shares * self.geometry.slots))
        size = -(-(end - first) // max(n_tiles, 1))
        starts = iter(range(first, end, max(size, 1)))
        threads, queued = futures.ThreadPoolExecutor(len(self.stations)), collections.deque[Any]()
        try:
            while True:
                for start in itertools.islice(starts, _TILES_AHEAD * self.n_threads - len(queued)):
                    places = np.arange(start, min(start + size, end))
                    queued.append((start, threads.submit(self._finish, places)))
                if not queued:
                    return
                if futures.wait([queued[0][1]], _SECONDS_BETWEEN_LOOKS).done:
                    start, oldest = queued.popleft()
                    yield oldest.result()
                    self.waiting.pop(start, None)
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
        for station in self.stations:
            with station.lock:
                if station.places is not None:
                    found.append(self._searches(station.places, station.pool))
        return [*self.waiting.copy().values(), *found]

    def _searches(self, places: np.ndarray, pool: Blocks) -> UnderWay:
        used = {name: np.array(rows)[: len(places)] for name, rows in pool.items()}
        return places, jax.tree.map(lambda a: np.moveaxis(a, -1, 0), self.geometry.runs_in(used))

    def _tickets(self, places: np.ndarray) -> Ticket:
        return self.tickets_of(np.pad(places, (0, self.geometry.slots - len(places)), "edge"))

    def _finish(self, places: np.ndarray) -> Outcome:
        station = self.idle.get()
        try:
            with jax.enable_x64(self.x64):
                return self._finish_at(station, places)
        finally:
            self.idle.put(station)

    def _finish_at(self, station: _Station, places: np.ndarray) -> Outcome:
        count, tickets = np.int32(len(places)), self._tickets(places)
        fresh: np.bool_ = np.True_
        if self.resumed is not None and np.isin(self.resumed[0], places).any():
            with station.lock:
                station.places, inputs = None, (station.shared, tickets, station.pool, fresh)
                begun = station.program(*inputs, count, np.int32(0))[0]
                refilled = self._refilled(begun, places, *self.resumed)
                station.pool = jax.device_put(refilled, station.device, may_alias=False)
            fresh = np.False_
        while not self.stopped.is_set():
            with station.lock:
                effort, began = np.int32(station.pace.steps), time.monotonic()
                inputs = station.shared, tickets, station.pool, fresh
                station.places = None  # A call that fails leaves no pool.
                station.pool, outcome, left = station.program(*inputs, count, effort)
                station.pace.took(int(effort) - int(left), time.monotonic() - began)
                station.places, fresh = places, np.False_
            if np.asarray(outcome[0].status)[:count].all():
                if self.keeps_searches:
                    self.waiting[places[0]] = self._searches(places, station.pool)
                return jax.tree.map(lambda leaf: np.asarray(leaf)[:count], outcome)
            time.sleep(0)  # Lets a save have the lock.
        raise futures.CancelledError

    def _refilled(self, pool: Blocks, places: np.ndarray, saved: np.ndarray, runs: Run) -> Blocks:
        """The pool with the saved searches of these places."""
        pool, own = jax.tree.map(np.array, pool), np.isin(saved, places)
        slots = saved[own] - places[0]
        chosen = jax.tree.map(lambda leaf: np.moveaxis(leaf[own], 0, -1), runs)
        for name, block in self.geometry.packing.pack(chosen, np).items():
            pool[name][slots] = block.T
        return pool
