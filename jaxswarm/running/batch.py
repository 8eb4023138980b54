"""Many searches from one call."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np

from jaxswarm.problem.layout import is_traced
from jaxswarm.problem.python import PythonObjective, open_workers
from jaxswarm.running import loop, tiles
from jaxswarm.running.checkpoints import (
    Opened,
    Saver,
    named_leaves,
    open_job,
    restore_leaves,
    sized_like,
)
from jaxswarm.running.job import Job, Options, prepare_policy, read_count, refuse_python_options
from jaxswarm.running.policy_files import resolve_policy
from jaxswarm.running.programs import float64_on_cpu, run_compiled
from jaxswarm.running.progress import progress_bar
from jaxswarm.running.result import Result, Status
from jaxswarm.running.single import asks_to_stop
from jaxswarm.running.state import Setup
from jaxswarm.running.steppers import PythonStepper
from jaxswarm.running.tiles import Lane, Outcome

MOST_SEARCHES = 1_000_000_000
_KIND = "batch checkpoint"


def minimize_batch(
    fun: Callable[..., Any],
    bounds: Any,
    *,
    in_axes: Any = None,
    runs: int | None = None,
    devices: Any = None,
    **options: Any,
) -> Result:
    """Runs a search for each row of the data, or independent searches, or both.

    Takes every keyword of `minimize`. The result's leading axes are (policies, rows, runs),
    leaving out those not asked for. A search's random stream depends on the seed, its row and
    its run alone.

    Args:
        in_axes: Which axis of each of `args` holds the rows, as in `jax.vmap`.
        runs: How many independent searches to run on each row.
        devices: The JAX devices to spread the batch over; by default all local accelerators.
        policy: May also be a list of policies that differ only in their numbers.
        callback: Gets the searches finished so far, along one axis. True skips the rest.

    >>> centres = np.array([1.0, 2.0, 3.0])
    >>> fits = minimize_batch(
    ...     lambda x, c: (x[0] - c) ** 2, [(0, 5)], args=(centres,), in_axes=0, policy="pso"
    ... )
    >>> [round(float(x), 2) for x in fits.x[:, 0]]
    [1.0, 2.0, 3.0]
    """
    known = {field.name for field in dataclasses.fields(Options)}
    for name in options.keys() - known:
        raise TypeError(f"minimize_batch() got an unexpected keyword argument {name!r}")
    listed = []
    if isinstance(options.get("policy"), list | tuple):
        listed = [resolve_policy(policy) for policy in options["policy"]]
        if not listed:
            raise ValueError("policy is an empty list")
        options["policy"] = listed[0]
    if is_traced(runs):
        raise TypeError("runs fixes the shape of the result, so it cannot be traced")
    runs = None if runs is None else int(read_count(runs, "runs", 1, MOST_SEARCHES))
    identity = {"runs": runs, "policy list": [jax.tree.leaves(policy) for policy in listed]}
    opened = open_job(fun, bounds, Options(**options), _KIND, in_axes, **identity)
    job = opened.job
    plan = _Plan.of(job, listed, runs)
    if devices is not None and (job.objective is None or plan.traced):
        raise ValueError("devices cannot be honoured with jit=False or inside jax.jit or vmap")
    if plan.traced:
        refuse_python_options(job.options)
        flat = _search_traced(plan)
    else:
        flat = _Collector(opened, plan, tiles.read_devices(devices)).run()
    result = jax.tree.map(lambda leaf: leaf.reshape(plan.shape + leaf.shape[1:]), flat)
    return result if job.objective is None or plan.traced else jax.device_put(result)


@dataclasses.dataclass(frozen=True)
class _Plan:
    """Numbers the searches of a batch."""

    job: Job
    policies: Any
    sizes: tuple[int | None, ...]  # Of policies, rows and runs; None for an absent axis.

    @classmethod
    def of(cls, job: Job, policies: list[Any], runs: int | None) -> _Plan:
        stacked = _stack(policies, job.setup) if policies else None
        plan = cls(job, stacked, (len(policies) or None, job.arguments.n_rows, runs))
        if not plan.shape:
            raise ValueError("minimize_batch needs runs=, or args with in_axes= to map over")
        if plan.total > MOST_SEARCHES:
            raise ValueError(
                f"runs and rows make {plan.total:,} searches; at most {MOST_SEARCHES:,}"
            )
        return plan

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for size in self.sizes if size is not None)

    @property
    def total(self) -> int:
        return math.prod(self.shape)

    @property
    def traced(self) -> bool:
        return self.job.traced or is_traced(self.policies)

    @property
    def shared(self) -> tiles.Shared:
        assert self.job.objective is not None
        return tiles.Shared(self.job.setup, self.job.objective, self.policies)

    def lanes(self, positions: Any) -> Lane:
        places = np.unravel_index(positions, [size or 1 for size in self.sizes])
        policy, row, run = (place.astype(np.int32) for place in places)
        return Lane(policy, row, run, {})


def _stack(policies: list[Any], setup: Setup) -> Any:
    """One policy whose leaves have a first axis over the list."""
    sizes = setup.box.dimension, 1 if is_traced(setup.max_evals) else int(setup.max_evals)
    prepared = [
        prepare_policy(sized_like(policy, setup.policy), *sizes, setup.box.dtype)
        for policy in policies
    ]
    shapes = [(jax.tree.structure(p), *map(np.shape, jax.tree.leaves(p))) for p in prepared]
    if any(shape != shapes[0] for shape in shapes):
        raise ValueError(
            "the policies in a list may differ only in their numbers, not in class or static "
            "settings such as n_particles; call once for each kind, or use jaxswarm.sweep"
        )
    xp = jax.numpy if is_traced(prepared) else np
    return jax.tree.map(lambda *leaves: xp.stack(leaves), *prepared)


def _search_traced(plan: _Plan) -> Result:
    rows = plan.job.arguments.rows
    row_bytes = sum(a.size // len(a) * a.dtype.itemsize for a in rows.values())
    tile = tiles.vmap_capacity(plan.shared, row_bytes, tiles.read_devices(None)[0])
    lanes = plan.lanes(np.arange(plan.total))
    return run_compiled(tiles.search_traced, plan.shared, lanes, rows, tile=tile)


def _unstarted(setup: Setup) -> Outcome:
    run = loop.start(setup)
    return loop.conclude(setup, run), run.tally


class _Collector:
    """Gathers finished tiles, and reports and saves them."""

    def __init__(self, opened: Opened, plan: _Plan, devices: list[Any]) -> None:
        self.opened, self.plan, self.job, self.devices = opened, plan, opened.job, devices
        self.saving = self.job.options.checkpoint is not None
        self.outcomes: Any = None
        self.finished = 0  # Searches before this one have met the limits of this call.
        self.started = 0  # Searches before this one have a tally, perhaps of a smaller budget.
        self.arriving: tuple[int, Outcome] | None = None
        if self.saving:
            self._allocate(self._blank())
        if opened.saved is not None:
            self._restore(opened.saved)

    def run(self) -> Result:
        options, total = self.job.options, self.plan.total
        self._meet_other_hosts()
        writes = self.devices[0].process_index == jax.process_index()
        saver = Saver(options.checkpoint if writes else None, _KIND, self._contents)
        outcomes = self._python() if self.job.objective is None else self._compiled()
        bar = progress_bar(options.progress, total, "searches", self.finished)
        with saver.guard(), bar, contextlib.closing(outcomes):
            for outcome in outcomes:
                self.arriving = self.finished, outcome
                self._take_in()
                bar.update(len(outcome[0].fun))
                saver.save_if_due()
                if self._is_told_to_stop():
                    break
        self._meet_other_hosts()
        if self.finished < total:
            blank, _ = self._blank()
            skipped = blank.replace(status=np.array([Status.CALLBACK], np.int32))
            unrun = slice(max(self.finished, self.started), None)
            jax.tree.map(lambda a, new: a.__setitem__(unrun, new), self.outcomes[0], skipped)
        return self.outcomes[0]

    def _take_in(self) -> None:
        """Safe to repeat, so that a save can finish it if Ctrl-C lands halfway."""
        if self.arriving is not None:
            start, outcome = self.arriving
            self._put(start, outcome)
            self.finished = start + len(outcome[0].fun)

    def _is_told_to_stop(self) -> bool:
        callback = self.job.options.callback
        if callback is None:
            return False
        stop = asks_to_stop(callback(self._head(self.finished)[0]))
        return bool(tiles.from_all_hosts(self.devices, [stop]).any())

    def _meet_other_hosts(self) -> None:
        """No host may write the checkpoint until all have read it, nor leave until it is saved."""
        if self.saving:
            reached = tiles.from_all_hosts(self.devices, [self.finished, self.started])
            if (reached != reached[0]).any():
                raise ValueError(
                    f"the hosts read different files at checkpoint {self.job.options.checkpoint}; "
                    "put it on a file system that they share"
                )

    def _compiled(self) -> Generator[Outcome, None, None]:
        def lanes_of(positions: np.ndarray) -> Lane:
            lanes = self.plan.lanes(positions)
            data = {i: rows[lanes.row] for i, rows in self.job.arguments.rows.items()}
            return lanes._replace(data=data, earlier=self._earlier(positions))

        first, total = self.finished, self.plan.total
        if first < total:
            shared = self.plan.shared
            yield from tiles.run_tiles(shared, lanes_of, first, total, self.devices, self.saving)

    def _python(self) -> Generator[Outcome, None, None]:
        job = self.job
        with open_workers(job.options.workers) as executor:
            objective = PythonObjective(job.functions, executor, job.options.vectorized)
            for position in range(self.finished, self.plan.total):
                lane, setup = self.plan.lanes(position), job.setup
                if self.plan.policies is not None:
                    pick = functools.partial(np.take, indices=lane.policy, axis=0)
                    setup = setup.replace(policy=jax.tree.map(pick, self.plan.policies))
                run = PythonStepper.start(setup, lane.row, lane.run, self._earlier(position))
                stepper = PythonStepper(setup, objective, job.arguments.of_row(lane.row), run)
                while not stepper.done:
                    stepper.advance(single_step=True)
                outcome = stepper.result(), stepper.run.tally if self.saving else None
                yield jax.tree.map(lambda leaf: leaf[None], outcome)

    def _earlier(self, positions: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[positions], self.outcomes[1]) if self.saving else None

    def _blank(self) -> Outcome:
        with contextlib.nullcontext() if self.job.options.jit else float64_on_cpu():
            blank = run_compiled(_unstarted, self.job.setup)
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], blank)

    def _allocate(self, like: Outcome) -> None:
        total = self.plan.total
        self.outcomes = jax.tree.map(lambda a: np.zeros((total, *a.shape[1:]), a.dtype), like)

    def _put(self, start: int, outcome: Outcome) -> None:
        if self.outcomes is None:
            self._allocate(outcome)
        for whole, part in zip(*map(jax.tree.leaves, (self.outcomes, outcome)), strict=True):
            whole[start : start + len(part)] = part

    def _head(self, count: int) -> Outcome:
        return jax.tree.map(lambda leaf: leaf[:count], self.outcomes)

    def _limits(self) -> list[float]:
        setup = self.job.setup
        return [float(setup.max_evals), float(setup.target), float(setup.patience)]

    def _contents(self) -> dict[str, Any]:
        self._take_in()
        outcomes = self._head(max(self.finished, self.started))
        return self.opened.description | {
            "outcomes": named_leaves(outcomes),
            "finished": self.finished,
            "limits": self._limits(),
            "spent": int(outcomes[0].nfev.max(initial=0)),
        }

    def _restore(self, saved: dict[str, Any]) -> None:
        results, tallies = restore_leaves(
            self.outcomes, saved["outcomes"], self.job.options.checkpoint
        )
        self._put(0, (results, self.opened.regridded(tallies)))
        self.started = len(results.fun)
        self.finished = saved["finished"] if saved["limits"] == self._limits() else 0
