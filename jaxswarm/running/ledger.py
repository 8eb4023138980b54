"""Hands points out and takes values in one at a time, in any order.

The points of the policy's step go out first, and the step ends when all are back. Meanwhile the
policy improvises further points. Every value is booked as it comes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxswarm.core.evaluation import Evaluation
from jaxswarm.problem import precision
from jaxswarm.problem.layout import is_traced
from jaxswarm.running import loop
from jaxswarm.running.programs import run_compiled
from jaxswarm.running.records import IMPROVISED, TOLD
from jaxswarm.running.state import Batch, Ledger, Run, Setup, State
from jaxswarm.running.steppers import proposed, regrown, snapped

_BUSY_SEEN = 64  # The latest points under way, which an improvised one keeps away from.
_SAME_POINT = 1e-6  # As a share of its size or its box, since a file may have rounded it.
_SAME_TRIAL = 0.05  # Of the box, since an instrument can be set only so finely.


def on_host(function: Callable[..., Any], setup: Setup, *inputs: Any) -> Any:
    """Runs a function of a setup. A float64 search stays NumPy, where no JAX setting rounds it."""
    in_numpy = isinstance(setup.box.least, np.ndarray) and setup.box.dtype == np.float64
    if in_numpy and not is_traced(inputs) and not precision.is_staging():
        with precision.computing_in(
            precision.FLOAT64, precision.host_device(), before=False, after=False
        ):
            return precision.to_numpy(run_compiled(function, setup, *inputs))
    return run_compiled(function, setup, *inputs)


def with_setup(state: State, setup: Setup, keeps_step: bool = True) -> State:
    """The search under a setup that has learned something. Else the step's points become loose."""
    with precision.computing_in(
        setup.box.dtype, precision.host_device(), before=False, after=False
    ):
        run = regrown(setup, state.run)
    pending, ledger = on_host(proposed, setup, run), state.ledger
    if keeps_step:
        pending = pending.replace(points=state.pending.points, live=state.pending.live)
    if ledger is not None:
        ledger = (
            ledger.replace(held=None)
            if keeps_step
            else ledger.replace(
                held=None, told=ledger.told & False, columns=np.full_like(ledger.columns, -1)
            )
        )
    return state.replace(setup=setup, run=run, pending=pending, ledger=ledger)


def opened(state: State) -> State:
    """The state with a ledger, in which any points that a plain `ask` gave are out."""
    if state.ledger is not None:
        return state
    if "loose" not in state.setup.shows:
        state = with_setup(state, state.setup.showing(loose=True))
    columns = np.flatnonzero(np.asarray(state.live) & bool(state.asked))
    told = np.zeros(len(state.live), bool)
    return state.replace(
        ledger=Ledger(_pending_points(state)[columns], columns, told, None, 0, len(columns))
    )


def hand_out(state: State, count: int | None) -> tuple[np.ndarray, State]:
    """New points: this many if the budget has room, or by default the rest of the step."""
    handed: list[np.ndarray] = []
    while count is None or len(handed) < count:
        state = _closed_if_stuck(state)
        ledger, waiting = _ledger(state), _waiting(state)
        if state.done or _room(state) <= 0 or (count is None and not len(waiting)):
            break
        if len(waiting):
            point, column = _pending_points(state)[waiting[0]], waiting[0]
        elif state.pending.confirms:
            break
        else:
            busy = np.full((_BUSY_SEEN, ledger.points.shape[1]), np.nan, ledger.points.dtype)
            busy[: min(len(ledger.points), _BUSY_SEEN)] = ledger.points[-_BUSY_SEEN:]
            found = on_host(
                loop.improvise, state.setup, state.run, busy.T, np.int32(ledger.improvised)
            )
            point, column = np.asarray(found)[:, 0], -1
            state = state.replace(ledger=ledger.replace(improvised=ledger.improvised + 1))
        state = with_out(state, point, column)
        handed.append(point)
    points = np.array(handed, state.setup.box.dtype).reshape(-1, state.setup.box.dimension)
    return points, state.replace(ledger=_ledger(state).replace(last_asked=len(points)))


def with_out(state: State, point: np.ndarray, column: int = -1) -> State:
    ledger = _ledger(state)
    points, columns = np.vstack([ledger.points, point]), np.append(ledger.columns, column)
    return state.replace(ledger=ledger.replace(points=points, columns=columns))


def take_in(
    state: State, point: np.ndarray, evaluation: Evaluation, move: int | None = None
) -> State:
    """Books one point, whose evaluation has one column."""
    setup, ledger = state.setup, _ledger(state)
    evaluation = jax.tree.map(lambda leaf: np.asarray(leaf, setup.box.dtype), evaluation)
    place, is_same = _place_of(point, ledger.points, setup)
    column = -1 if place is None else int(ledger.columns[place])
    move = move or (TOLD if place is None else IMPROVISED)
    run = on_host(
        _heard,
        setup,
        state.run,
        state.pending,
        point[:, None],
        evaluation,
        np.int32(column),
        np.int32(move),
    )
    if place is not None:
        out, asked = len(ledger.points), ledger.last_asked
        ledger = ledger.replace(
            points=np.delete(ledger.points, place, 0),
            columns=np.delete(ledger.columns, place),
            # Once the last ask is broken into, it counts as more than are out, and so is refused.
            last_asked=out if place >= out - asked else asked,
        )
    if column >= 0:
        own, evaluation = np.arange(len(ledger.told)) == column, evaluation.replace(free=None)
        held = ledger.held or jax.tree.map(lambda leaf: np.full_like(leaf, np.nan), evaluation)
        held = jax.tree.map(lambda new, old: np.where(own, new, old), evaluation, held)
        ledger = ledger.replace(told=ledger.told | own, held=held)
        if not is_same:  # The policy must hear where the value was really taken.
            points = np.where(own, point[:, None], state.pending.points)
            state = state.replace(pending=state.pending.replace(points=points))
    state = state.replace(run=run, ledger=ledger)
    is_whole = column >= 0 and (ledger.told >= np.asarray(state.live)).all()
    return _closed(state) if is_whole else state


def has_room(state: State) -> bool:
    return _room(state) > 0


def _ledger(state: State) -> Ledger:
    assert state.ledger is not None
    return state.ledger


def _pending_points(state: State) -> np.ndarray:
    return snapped(state.setup.box, state.pending.points).T


def _waiting(state: State) -> np.ndarray:
    """The columns of the step that have not gone out."""
    ledger = _ledger(state)
    return np.setdiff1d(np.flatnonzero(np.asarray(state.live) & ~ledger.told), ledger.columns)


def _room(state: State) -> int:
    budget = state.setup.max_evals if state.pending.confirms else state.setup.search_evals
    return int(budget) - int(state.run.tally.nfev) - len(_ledger(state).points)


def _closed_if_stuck(state: State) -> State:
    """Under noise, a step that other points have left no room for gives way to the last ones."""
    if state.done or _room(state) > 0 or len(_ledger(state).points) or state.pending.confirms:
        return state
    return _reopened(state, state.run)


def _closed(state: State) -> State:
    held = _ledger(state).held
    return _reopened(state, on_host(_informed, state.setup, state.run, state.pending, held))


def _reopened(state: State, run: Run) -> State:
    ledger, pending = _ledger(state), on_host(proposed, state.setup, run)
    return state.replace(
        run=run, pending=pending, ledger=ledger.replace(told=ledger.told & False, held=None)
    )


def _place_of(point: np.ndarray, out: np.ndarray, setup: Setup) -> tuple[int | None, bool]:
    """Which of the points that are out this one stands for, and whether it is that very point."""
    box = jax.device_get(setup.box)
    width = np.where(box.most - box.least < np.inf, box.most - box.least, 0)[:, 0]
    labelled = False if box.unordered is None else box.unordered[:, 0]
    for is_same, share, size in (
        (True, _SAME_POINT, np.maximum(abs(point), width)),
        (False, _SAME_TRIAL, np.where(labelled, 1, np.where(width > 0, width, abs(point)))),
    ):
        with np.errstate(all="ignore"):
            gaps = np.nan_to_num(abs(out - point) / size).max(1, initial=0)
        if gaps.size and gaps.min() <= share:
            return int(gaps.argmin()), is_same
    return None, False


def _heard(
    setup: Setup,
    run: Run,
    pending: Batch,
    point: Any,
    evaluation: Evaluation,
    column: Any,
    move: Any,
) -> Run:
    return loop.overhear(
        setup,
        run,
        point,
        evaluation,
        jnp.where(column >= 0, loop.move_of(setup, run, pending), move),
    )


def _informed(setup: Setup, run: Run, pending: Batch, held: Evaluation) -> Run:
    score = held.score(setup.tolerance, pending.live, run.tally.scales)
    return loop.inform(setup, run, pending, held, score)[0]
