"""Drives a batch from Python: gathers its outcomes in order, and reports and saves them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Generator
from typing import Any

import jax
import numpy as np

from jaxswarm.files.leaves import named_leaves, restore_leaves
from jaxswarm.problem.layout import joined_rows
from jaxswarm.running import devices, loop
from jaxswarm.running.asynchronous import AsynchronousStepper
from jaxswarm.running.checkpoints import Opened, with_records_resized
from jaxswarm.running.conclusion import conclude
from jaxswarm.running.engine import Outcome, Ticket
from jaxswarm.running.identity import Witness
from jaxswarm.running.notebook import Notebook
from jaxswarm.running.plan import Plan
from jaxswarm.running.programs import run_compiled
from jaxswarm.running.progress import progress_bar
from jaxswarm.running.python_searches import TimeUp, python_searches
from jaxswarm.running.python_stepper import PythonStepper
from jaxswarm.running.records import Notes
from jaxswarm.running.result import Result, Status
from jaxswarm.running.single import asks_to_stop
from jaxswarm.running.state import Row, Run, Setup
from jaxswarm.running.steppers import first_run
from jaxswarm.running.tiles import Tiles, UnderWay

# Hosts meet after each wave of searches, to exchange their outcomes.
_FEWEST_WAVES, _MOST_IN_A_WAVE = 4, 2**16

Outcomes = Generator[Outcome | None, None, None]


class Collector:
    def __init__(self, opened: Opened, plan: Plan, chosen: list[Any]) -> None:
        self.opened, self.plan, self.job, self.devices = opened, plan, opened.job, chosen
        self.saving = opened.file.path is not None
        self.outcomes: Any = None
        self.finished = 0  # Searches before this one have met the limits of this call.
        self.started = 0  # Searches before this one have a tally, perhaps of a smaller budget.
        self.arriving: tuple[int, Outcome] | None = None
        self.resumed: UnderWay | None = None
        self.under_way: Callable[[], list[UnderWay]] = list
        self.stepper: tuple[int, PythonStepper | AsynchronousStepper] | None = None
        self.notes: dict[int, Notes] = {}
        self.shows = self.job.setup.shows  # As of the outcomes' shapes.
        self.saved_step: Any = None  # A Python search's place, and its unfinished step.
        if self.saving:
            self._allocate(self._blank())
        if opened.file.saved is not None:
            self._restore(opened.file.saved)

    def run(self) -> tuple[Result, list[Notes]]:
        options, total, file = self.job.options, self.plan.total, self.opened.file
        self._meet_other_hosts()
        writes = self.devices[0].process_index == jax.process_index()
        saving = file.saving(self._contents) if writes else contextlib.nullcontext()
        outcomes = self._python() if self.job.objective is None else self._compiled()
        bar = progress_bar(options.progress, total, "searches", self.finished)
        ending = Status.MAX_TIME
        with bar, saving, contextlib.closing(outcomes), contextlib.suppress(TimeUp):
            for outcome in outcomes:
                if outcome is not None:
                    self.arriving = self.finished, outcome
                    self._take_in()
                    bar.update(len(outcome[0].fun))
                file.save_if_due()
                if outcome is not None and self._is_told_to_stop():
                    ending = Status.CALLBACK
                    break
                if self._is_out_of_time():
                    break
        self._meet_other_hosts()
        if self.finished < total:
            self._conclude_the_rest(ending)
        notes = [self.notes.get(place, Notes()) for place in range(total)] if self.notes else []
        return self.outcomes[0], notes

    def _is_out_of_time(self) -> bool:
        if self.job.deadline == np.inf:
            return False
        return bool(
            devices.from_all_hosts(self.devices, time.monotonic() > self.job.deadline).any()
        )

    def _conclude_the_rest(self, ending: Status) -> None:
        """Searches that never began are blank. At a deadline, those under way give their best."""
        self._fit_outcomes()
        blank = self._blank()
        if self.outcomes is None:
            self._allocate((blank[0], None))
        results, unrun = self.outcomes[0], slice(max(self.finished, self.started), None)
        jax.tree.map(lambda a, new: a.__setitem__(unrun, new), results, blank[0])
        results.status[unrun] = ending
        if ending != Status.MAX_TIME:
            return
        if self.stepper is not None and self.stepper[0] >= self.finished:
            self.stepper[1].cut_short()
            self._put(self.stepper[0], self._python_outcome())
        for places, runs in self.under_way():
            rows = self.job.rows_at(self.plan.tickets(places).row)
            found = run_compiled(_concluded, self.job.setup, rows, runs)
            jax.tree.map(
                lambda a, new, places=places: a.__setitem__(places, new), self.outcomes[0], found
            )
        self.outcomes[0].status[self.outcomes[0].status == Status.RUNNING] = ending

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
        stop = asks_to_stop(callback(self.job.presented(self._head(self.finished)[0])))
        return bool(devices.from_all_hosts(self.devices, stop).any())

    def _meet_other_hosts(self) -> None:
        """No host may write the checkpoint until all have read it, nor leave until it is saved."""
        if self.saving:
            reached = devices.from_all_hosts(self.devices, np.int32([self.finished, self.started]))
            if (reached != reached[0]).any():
                raise ValueError(
                    f"the hosts read different files at checkpoint {self.job.options.checkpoint}; "
                    "put it on a file system that they share"
                )

    def _tickets(self, places: np.ndarray) -> Ticket:
        tickets = self.plan.tickets(places)
        data = {i: rows[tickets.row] for i, rows in self.job.arguments.rows.items()}
        return tickets._replace(
            data=data, own=self.job.rows_at(tickets.row), earlier=self._earlier(places)
        )

    def _compiled(self) -> Outcomes:
        first, total, hosts = self.finished, self.plan.total, devices.hosts_of(self.devices)
        if first == total:
            return
        share, own = -(-total // len(hosts)), devices.own(self.devices)
        tiles = Tiles(
            self.plan.shared,
            self._tickets,
            share,
            own,
            self.saving,
            self.resumed,
            self.job.deadline < np.inf,
        )
        self.under_way = tiles.under_way
        if len(hosts) == 1:
            options = self.job.options
            yield from tiles.run(first, total, options.progress or options.callback is not None)
            return
        size, blank = min(-(-share // _FEWEST_WAVES), _MOST_IN_A_WAVE), self._blank()
        for wave in range(first, total, size * len(hosts)):
            start = min(wave + size * hosts.index(jax.process_index()), total)
            end = min(start + size, total)
            parts = [part for part in tiles.run(start, end, False) if part is not None]
            parts += [(blank[0], blank[1] if self.saving else None)] * (size - (end - start))
            everyones = devices.from_all_hosts(self.devices, joined_rows(parts))
            yield jax.tree.map(lambda a, n=total - wave: np.concatenate(a)[:n], everyones)

    def _python(self) -> Outcomes:
        with python_searches(self.opened) as searches:
            for place in range(self.finished, self.plan.total):
                ticket, resumed = self.plan.tickets(place), self._resumed_at(place)
                setup = self._learned(self.plan.setup_of(ticket))
                run = resumed or first_run(setup, ticket.row, ticket.run, self._earlier(place))
                step = (
                    self.saved_step[1] if self.saved_step and self.saved_step[0] == place else None
                )
                notebook = (
                    Notebook.read(self.opened.file.saved.get("notebook")) if resumed else None
                )
                if not resumed and place in self.notes:  # It goes on from a smaller budget.
                    notebook = Notebook.new(setup, self.job.options.noisy).following(
                        self.notes[place], run
                    )
                stepper = searches.begin(setup, ticket.row, run, notebook, step)
                self.stepper = place, stepper
                while not stepper.done:
                    stepper.advance(single_step=True)
                    searches.after_call()
                    if stepper.nfev and not stepper.done:
                        yield None
                yield self._python_outcome()

    def _python_outcome(self) -> Outcome:
        assert self.stepper is not None
        self._fit_outcomes()
        place, stepper = self.stepper
        outcome = jax.device_get((stepper.result(), stepper.run.tally if self.saving else None))
        self.notes[place] = stepper.notes(outcome[0])
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], outcome)

    def _learned(self, setup: Setup) -> Setup:
        """What one Python search has found out, of sizes and noise, holds for those after it."""
        return setup.having_learned(self.stepper[1].setup.learned) if self.stepper else setup

    def _resumed_at(self, place: int) -> Run | None:
        if self.resumed is None or place not in self.resumed[0]:
            return None
        index = np.flatnonzero(self.resumed[0] == place)[0]
        return jax.tree.map(lambda leaf: leaf[index], self.resumed[1])

    def _earlier(self, places: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf[places], self.outcomes[1]) if self.saving else None

    def _blank(self) -> Outcome:
        blank = run_compiled(_unstarted, self._learned(self.job.setup))
        return jax.tree.map(lambda leaf: np.asarray(leaf)[None], blank)

    def _allocate(self, like: Outcome) -> None:
        total = self.plan.total
        self.outcomes = jax.tree.map(lambda a: np.zeros((total, *a.shape[1:]), a.dtype), like)

    def _fit_outcomes(self) -> None:
        """Makes room for what a Python search has shown, such as its constraints' values."""
        if (
            self.outcomes is None
            or self.stepper is None
            or self.stepper[1].setup.shows == self.shows
        ):
            return
        blank, self.shows = self._blank(), self.stepper[1].setup.shows
        blank = jax.tree.map(
            lambda a: a.repeat(self.plan.total, 0), (blank[0], blank[1] if self.saving else None)
        )
        self.outcomes = restore_leaves(blank, named_leaves(self.outcomes), "", fills=True)

    def _put(self, start: int, outcome: Outcome) -> None:
        if self.outcomes is None:
            self._allocate(outcome)
        for whole, part in zip(*map(jax.tree.leaves, (self.outcomes, outcome)), strict=True):
            whole[start : start + len(part)] = part

    def _head(self, count: int) -> Outcome:
        return jax.tree.map(lambda leaf: leaf[:count], self.outcomes)

    def _limits(self) -> list[float]:
        setup = self.job.setup
        limits = setup.max_evals, setup.target, setup.patience, setup.agreement
        return [float(limit) for limit in limits if limit is not None]

    def _contents(self) -> dict[str, Any]:
        self._take_in()
        self._fit_outcomes()
        outcomes, parts = self._head(max(self.finished, self.started)), self.under_way()
        step, spent = self.saved_step, outcomes[0].nfev.max(initial=0)
        if self.stepper is not None:
            place, stepper = self.stepper
            parts = [jax.tree.map(lambda leaf: np.asarray(leaf)[None], (place, stepper.run))]
            step = (place, stepper.under_way) if not step or place >= step[0] else step
        under_way = None
        if self.resumed is not None and self.resumed[0].max() > (self.stepper or [-1])[0]:
            parts = [*parts, self.resumed]
        if parts:
            places, runs = joined_rows(parts)
            latest = np.unique(places, return_index=True)[1]
            kept = latest[places[latest] >= self.finished]
            under_way = places[kept], named_leaves(jax.tree.map(lambda leaf: leaf[kept], runs))
            spent = runs.tally.nfev.max(initial=spent)
        return (
            self.opened.description
            | self._learned(self.job.setup).learned
            | {
                "outcomes": named_leaves(outcomes),
                "finished": self.finished,
                "under way": under_way,
                "step": step,
                "notebook": self.stepper[1].notebook.saved()
                if self.stepper
                else (self.opened.file.saved or {}).get("notebook"),
                "notes": {place: (own.extra, own.each) for place, own in self.notes.items()},
                "limits": self._limits(),
                "spent": int(spent),
            }
        )

    def _restore(self, saved: dict[str, Any]) -> None:
        self.started = len(saved["outcomes"]["0/fun"])
        path, head = str(self.opened.file.path), self._head(self.started)
        self.notes = {place: Notes(*notes) for place, notes in saved.get("notes", {}).items()}
        results, tallies = restore_leaves(
            head, with_records_resized(head, saved["outcomes"]), path, fills=True
        )
        self._put(0, (results, self.opened.regridded(tallies)))
        self.finished = saved["finished"] if saved["limits"] == self._limits() else 0
        self.saved_step, places = saved.get("step"), np.arange(self.started)
        if saved.get("under way") and len(saved["under way"][0]):
            own, leaves = saved["under way"]
            runs = self.opened.restored_run(leaves, len(own))
            rows = self.job.rows_at(self.plan.tickets(own).row)
            self.resumed = own, jax.device_get(run_compiled(_reopened, self.job.setup, rows, runs))
            places, tallies = joined_rows([(places, tallies), (own, runs.tally)])
        best = Witness(None, np.nan)
        for i in np.flatnonzero(np.isfinite(tallies.best.value))[:1]:
            best = Witness(
                tallies.best_x[i, :, 0], tallies.best.value[i], self.plan.tickets(places[i]).row
            )
        self.opened.check_values(best)


def _unstarted(setup: Setup) -> Outcome:
    run = loop.start(setup)
    return conclude(setup, run), run.tally


def _concluded(setup: Setup, rows: Row, runs: Run) -> Result:
    return jax.vmap(lambda row, run: conclude(setup.of_row(row), run))(rows, runs)


def _reopened(setup: Setup, rows: Row, runs: Run) -> Run:
    return jax.vmap(lambda row, run: loop.reopen(setup.of_row(row), run))(rows, runs)
