"""Moves a search with a Python objective forward point by point."""

from __future__ import annotations

import dataclasses
from concurrent import futures
from typing import Any, NamedTuple

import numpy as np

from jaxswarm.core.evaluation import Evaluation
from jaxswarm.problem.python import Journal, PythonObjective
from jaxswarm.running import ledger, loop
from jaxswarm.running.identity import Witness
from jaxswarm.running.notebook import Notebook
from jaxswarm.running.python_stepper import CallingStepper
from jaxswarm.running.records import REPEAT
from jaxswarm.running.state import Run, Setup, State
from jaxswarm.running.steppers import proposed

_SECONDS_BETWEEN_LOOKS = 0.2


class _Call(NamedTuple):
    point: np.ndarray
    journal: Journal
    repeats: float | None  # The earlier value, if it checks for noise.


class AsynchronousStepper(CallingStepper):
    """Gives each worker a point as soon as it is free. A thread waits on each point's calls."""

    under_way = None

    def __init__(
        self, setup: Setup, objective: PythonObjective, args: Any, run: Run, notebook: Notebook
    ) -> None:
        assert objective.workers is not None
        super().__init__(dataclasses.replace(objective, after_call=None), args, run, notebook)
        self.capacity, self.submitted = objective.workers.capacity(), int(run.tally.nfev)
        self.threads = futures.ThreadPoolExecutor(self.capacity)
        self.calls: dict[futures.Future[Evaluation], _Call] = {}
        self.twins: list[np.ndarray] = []  # Points that wait for the same one's call.
        self.witness = Witness(None, np.nan)
        run = ledger.on_host(loop.reopen, setup, run)
        self.state = ledger.opened(State(setup, run, ledger.on_host(proposed, setup, run), False))

    setup = property(lambda self: self.state.setup)  # type: ignore[assignment]
    run = property(lambda self: self.state.run)

    @property
    def done(self) -> bool:
        return bool(self.state.done)

    @property
    def nfev(self) -> int:
        return int(self.run.tally.nfev)

    def limit(self, setup: Setup) -> None:
        self.state = ledger.with_setup(self.state, setup, keeps_step=False)

    def cut_short(self) -> None:
        """Nothing that has finished is unbooked."""

    def advance(self, single_step: bool) -> None:
        """Keeps the workers busy, and books what finishes within a moment."""
        self._fill()
        finished = futures.wait(self.calls, _SECONDS_BETWEEN_LOOKS, futures.FIRST_COMPLETED).done
        for future in sorted(finished, key=lambda future: future.exception() is not None):
            self._book(self.calls.pop(future), future.result())

    def _fill(self) -> None:
        waiting, self.twins = self.twins, []
        for point in waiting:
            self._submit(point)
        while len(self.calls) + len(self.twins) < self.capacity and not self.done:
            checking = any(call.repeats is not None for call in self.calls.values())
            if not checking and ledger.has_room(self.state) and self._is_check_due():
                point = np.asarray(self.run.tally.best_x)[:, 0]
                self.state = ledger.with_out(self.state, point)
                self._submit(point, float(self.run.tally.best.value))
                continue
            points, self.state = ledger.hand_out(self.state, 1)
            if not len(points):
                break
            self._submit(points[0])

    def _submit(self, point: np.ndarray, repeats: float | None = None) -> None:
        call, number = _Call(point, {}, repeats), self.submitted
        if repeats is not None:
            future = self.threads.submit(self._afresh, point, call.journal, number)
        elif self.notebook.outputs is not None and any(
            (c.point == point).all() for c in self.calls.values()
        ):
            return self.twins.append(point)
        else:
            inputs = point[None], self.args, call.journal, self.setup.sizes, self._keys(number, 1)
            future = self.threads.submit(self.notebook.evaluate, self.objective, *inputs)
        self.calls[future], self.submitted = call, number + 1
        return None

    def _book(self, call: _Call, evaluation: Evaluation) -> None:
        if evaluation.sizes != self.setup.sizes:  # It may have begun before they were known.
            inputs = (
                call.point[None],
                self.args,
                call.journal | self.notebook.forms,
                self.setup.sizes,
            )
            evaluation = self.objective.evaluate(*inputs).replace(free=evaluation.free)
        if setup := self._resized(evaluation):
            self.state = ledger.with_setup(self.state, setup)
        self.state = ledger.take_in(
            self.state, call.point, evaluation, None if call.repeats is None else REPEAT
        )
        self.witness = Witness(call.point, evaluation.value[0])
        if call.repeats is None:
            self.notebook.enter(call.point[None], evaluation, call.journal)
        elif self.notebook.checked(call.repeats, evaluation, call.journal):
            self.limit(self.setup.with_noise())
        self.notebook.keep_extras_of(np.asarray(self.run.tally.best_x)[:, 0], call.point)
