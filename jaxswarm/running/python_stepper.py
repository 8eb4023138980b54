"""Moves a search with a Python objective forward step by step."""

from __future__ import annotations

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxswarm.core.evaluation import Evaluation
from jaxswarm.problem.python import Journal, PythonObjective, failures
from jaxswarm.running import loop
from jaxswarm.running.conclusion import conclude
from jaxswarm.running.identity import Witness
from jaxswarm.running.notebook import Notebook, key_of
from jaxswarm.running.packing import Blocks, Packing
from jaxswarm.running.programs import program_for, run_compiled
from jaxswarm.running.records import REPEAT, Notes
from jaxswarm.running.result import Result
from jaxswarm.running.state import Batch, Run, Setup, stored
from jaxswarm.running.steppers import proposed, regrown, scatter, snapped


def _tell_and_ask(fixed: Blocks, packed: Blocks, evaluation: Evaluation, *, packings: Any) -> Any:
    """The packed search, and a row for each next point with its live flag as a last column.

    With `tells` off it only asks, which spares compiling that a second time.
    """
    (setup, tells), (run, batch) = packings[0].unpack(fixed), packings[1].unpack(packed)
    run = lax.cond(
        tells,
        lambda: loop.absorb(setup, run, batch, evaluation)[0],
        lambda: loop.reopen(setup, run),
    )
    batch = stored(loop.propose(setup, run))
    return packings[1].pack((run, batch)), jnp.concatenate(
        [setup.box.snap(batch.points), batch.live[None]]
    ).T


def _opening(setup: Setup, run: Run) -> Batch:
    """The first points, from the policy's first stage, which is quick to compile."""
    stage = loop.staging(setup, run, split=True).stages[0]
    batch = loop.propose(setup, loop.reopen(setup, run), stage)
    return Batch(batch.points, batch.live, False)


def _request(setup: Setup, batch: Batch) -> np.ndarray:
    return np.column_stack([snapped(setup.box, batch.points).T, batch.live]).astype(
        batch.points.dtype
    )


class CallingStepper:
    """What the steppers that call Python share. `setup` changes as calls show sizes or noise."""

    setup: Setup
    run: Any

    def __init__(self, objective: PythonObjective, args: Any, run: Run, notebook: Notebook) -> None:
        self.objective, self.args, self.notebook = objective, args, notebook
        self.word = int(run.stream.high) ^ int(run.stream.low)

    def result(self) -> Result:
        return run_compiled(conclude, self.setup, self.run)

    def notes(self, result: Result) -> Notes:
        extra = self.notebook.extras.get(
            key_of(self.setup.layout.flatten_points(result.x, "x")[0].astype(self.setup.box.dtype))
        )
        failure = "" if result.fun < np.inf else self.notebook.failure
        return Notes(extra, self.notebook.notes or (), failure)

    def _keys(self, first: int, count: int) -> np.ndarray | None:
        if not self.objective.functions.takes_key:
            return None
        return np.column_stack([np.full(count, self.word), np.arange(first, first + count)]).astype(
            np.uint32
        )

    def _resized(self, evaluation: Evaluation) -> Setup | None:
        """The setup for outputs of these sizes, if it is not the one in use."""
        if evaluation.sizes == self.setup.sizes:
            return None
        known = zip(self.setup.sizes[:-1], evaluation.sizes, strict=False)
        if (
            self.run.tally.best.value < np.inf
            and self.nfev
            and any(old and old != new for old, new in known)
        ):
            raise ValueError("fun and constraints must return as many values at every point")
        return self.setup.sized(evaluation.sizes)

    def _is_check_due(self) -> bool:
        return (
            self.notebook.is_check_due(self.setup, self.nfev) and self.run.tally.best.value < np.inf
        )

    def _afresh(self, point: np.ndarray, journal: Journal, number: int) -> Evaluation:
        uncached = dataclasses.replace(self.notebook, outputs=None)
        objective = dataclasses.replace(self.objective, after_call=None)
        return uncached.evaluate(
            objective, point[None], self.args, journal, self.setup.sizes, self._keys(number, 1)
        )

    @property
    def nfev(self) -> int:
        raise NotImplementedError


class _Moment(NamedTuple):
    """Replaced whole, so that Ctrl-C cannot land between two halves of a step."""

    packed: Any  # Blocks; or the run and its first batch, until a call has shown all the sizes.
    points: np.ndarray
    live: np.ndarray
    nfev: int
    journal: Journal

    @classmethod
    def of(cls, packed: Any, request: Any, nfev: int, journal: Journal) -> _Moment:
        rows = np.asarray(request)
        live = rows[:, -1] > 0
        return cls(packed, rows[live, :-1], live, nfev, journal)


class PythonStepper(CallingStepper):
    """Calls the objective between compiled steps, so the result does not depend on the workers.

    `under_way`, as saved from an earlier stepper, has the outputs of an unfinished step.
    """

    def __init__(
        self,
        setup: Setup,
        objective: PythonObjective,
        args: Any,
        run: Run,
        notebook: Notebook,
        under_way: Any = None,
    ) -> None:
        super().__init__(objective, args, run, notebook)
        self.setup, (points, journal) = setup, under_way or (None, {})
        if run.tally.steps or run.tally.nfev:
            self._open(setup, run, (points, journal))
            return
        batch = jax.device_get(run_compiled(_opening, setup, run))
        batch = batch if points is None else batch.replace(points=points)
        self.now = _Moment.of((jax.device_get(run), batch), _request(setup, batch), 0, journal)

    def _open(self, setup: Setup, run: Run, under_way: Any = None) -> None:
        (points, journal), run = under_way or (None, {}), jax.device_get(run)
        shapes = program_for(proposed, setup, run).eval_shape(setup, run)
        search = run, jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), shapes)
        packings = Packing.of((setup, np.True_)), Packing.of(search)
        asks, tells = (
            jax.device_put(packings[0].pack((setup, flag), np)) for flag in (np.False_, np.True_)
        )
        live = np.ones(shapes.live.shape, bool)
        nothing = failures(len(live), setup.sizes, self.objective.functions).replace(free=live)
        inputs = (
            asks,
            jax.device_put(packings[1].pack(search, np)),
            scatter(nothing, live, setup.box.dtype),
        )
        program = program_for(_tell_and_ask, *inputs, packings=packings, alone=True)
        packed, request = program(*inputs)
        if (
            points is not None
        ):  # Another program proposed these, and may have rounded them otherwise.
            run, batch = packings[1].unpack(jax.device_get(packed))
            batch = batch.replace(points=points)
            packed = jax.device_put(packings[1].pack((run, batch), np))
            request = _request(setup, batch)
        now = _Moment.of(packed, request, int(run.tally.nfev), journal)
        self.setup, self.program, self.fixed, self.packing, self.now = (
            setup,
            program,
            tells,
            packings[1],
            now,
        )

    def limit(self, setup: Setup) -> None:
        self._open(setup, self.run)

    @property
    def _search(self) -> tuple[Run, Batch]:
        packed = self.now.packed
        return packed if isinstance(packed, tuple) else self.packing.unpack(jax.device_get(packed))

    @property
    def run(self) -> Run:  # type: ignore[override]
        return self._search[0]

    @property
    def under_way(self) -> tuple[Array, Journal]:
        return self._search[1].points, self.now.journal

    @property
    def witness(self) -> Witness:
        """A point of this step whose value is in, or one whose value is NaN."""
        for index, value in self.now.journal.get("fun", {}).items():
            if index < len(self.now.points):
                return Witness(self.now.points[max(index, 0)], np.ravel(value)[0])
        return Witness(None, np.nan)

    @property
    def done(self) -> bool:
        return not len(self.now.points)

    @property
    def nfev(self) -> int:
        return self.now.nfev

    def advance(self, single_step: bool) -> None:
        if not self.now.journal and self._is_check_due():
            self._check_for_noise()
            if self.done:
                return
        evaluation = self._evaluated(self.objective, self.now.journal)
        now = self.now
        inputs = self.fixed, now.packed, scatter(evaluation, now.live, now.points.dtype)
        packed, request = self.program(*inputs)
        self.now = _Moment.of(packed, request, now.nfev + int((evaluation.free == 0).sum()), {})
        self.notebook.enter(now.points, evaluation, now.journal)
        if self.notebook.extras:
            self.notebook.keep_extras_of(self.run.tally.best_x[:, 0], now.points[0])

    def cut_short(self) -> None:
        """Books what the step under way has finished."""
        now, journal = self.now, {kind: dict(done) for kind, done in self.now.journal.items()}
        unfinished = np.array([i not in journal.get("fun", {}) for i in range(len(now.points))])
        if unfinished.all():
            return
        for kind in self.objective.kinds:
            journal[kind] = dict.fromkeys(range(len(unfinished)), np.nan) | journal.get(kind, {})
        evaluation = self._evaluated(dataclasses.replace(self.objective, after_call=None), journal)
        evaluation = evaluation.replace(free=(evaluation.free > 0) | unfinished)
        self.notebook.enter(now.points, evaluation, journal)
        self._open(
            self.setup,
            self._overheard(now.points, evaluation, self.setup.policy.choice(self.run.recalled)),
        )

    def _evaluated(self, objective: PythonObjective, journal: Journal) -> Evaluation:
        points = self.now.points
        keys = self._keys(self.nfev, len(points))
        evaluation = self.notebook.evaluate(
            objective, points, self.args, journal, self.setup.sizes, keys
        )
        if setup := self._resized(evaluation):
            self._open(setup, regrown(setup, self.run), self.under_way)
        elif isinstance(self.now.packed, tuple):
            self._open(self.setup, self.run, self.under_way)
        return evaluation

    def _overheard(self, points: np.ndarray, evaluation: Evaluation, move: Any) -> Run:
        evaluation = scatter(evaluation, np.ones(len(points), bool), points.dtype)
        return jax.device_get(
            run_compiled(loop.overhear, self.setup, self.run, points.T, evaluation, np.int32(move))
        )

    def _check_for_noise(self) -> None:
        tally, journal = self.run.tally, Journal()
        evaluation = self._afresh(tally.best_x[:, 0], journal, self.nfev)
        run, setup = self._overheard(tally.best_x.T, evaluation, REPEAT), self.setup
        if self.notebook.checked(float(tally.best.value), evaluation, journal):
            setup = setup.with_noise()
            run = regrown(setup, run)
        self._open(setup, run)
