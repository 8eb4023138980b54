"""Makes the steppers of one call with `jit=False`."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxswarm.problem.python import PythonObjective
from jaxswarm.running.asynchronous import AsynchronousStepper
from jaxswarm.running.checkpoints import Opened
from jaxswarm.running.notebook import Notebook
from jaxswarm.running.python_stepper import PythonStepper
from jaxswarm.running.state import Run, Setup


class TimeUp(BaseException):
    """`max_time` has passed within a step. No `catch` may hold it."""


class PythonSearches:
    """They share the call's workers, its clock and its checkpoint."""

    def __init__(self, opened: Opened, objective: PythonObjective) -> None:
        self.opened, self.objective, self.row = opened, objective, 0
        self.stepper: PythonStepper | AsynchronousStepper | None = None

    def begin(
        self, setup: Setup, row: int, run: Run, notebook: Notebook | None, under_way: Any
    ) -> PythonStepper | AsynchronousStepper:
        job, self.row = self.opened.job, row
        if notebook is None:
            notebook = Notebook.new(setup, job.options.noisy)
        objective, args = self.objective, job.arguments.of_row(row)
        if self.opened.file.path is not None or job.deadline < np.inf:
            objective = dataclasses.replace(objective, after_call=self.after_call)
        self.close()
        if "loose" in setup.shows and objective.workers is not None:
            self.stepper = AsynchronousStepper(setup, objective, args, run, notebook)
        else:
            self.stepper = PythonStepper(setup, objective, args, run, notebook, under_way)
        return self.stepper

    def after_call(self) -> None:
        stepper = self.stepper
        assert stepper is not None
        self.opened.note_witness(stepper.witness._replace(row=self.row))
        self.opened.file.save_if_due()
        has_value = stepper.nfev or stepper.witness.x is not None
        if (
            has_value
            and time.monotonic() > self.opened.job.deadline
            and "noise" not in stepper.setup.shows
        ):
            raise TimeUp

    def close(self) -> None:
        if isinstance(self.stepper, AsynchronousStepper):
            self.stepper.threads.shutdown(wait=False, cancel_futures=True)


@contextlib.contextmanager
def python_searches(opened: Opened) -> Iterator[PythonSearches]:
    with (
        opened.job.python_objective(opened.job.options.workers) as objective,
        contextlib.closing(PythonSearches(opened, objective)) as searches,
    ):
        yield searches
