"""The two ways to move one search forward: compiled, or with a Python objective."""

from __future__ import annotations

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxswarm.problem.python import PythonObjective
from jaxswarm.problem.traced import Evaluation, TracedObjective
from jaxswarm.running import loop
from jaxswarm.running.programs import float64_on_cpu, host_device, program_for, run_compiled
from jaxswarm.running.result import Result
from jaxswarm.running.state import Batch, Run, Setup, Tally

# Compiled code cannot be interrupted, so it returns to Python about this often.
_SECONDS_PER_CALL = 0.1


def advance(setup: Setup, run: Run, objective: TracedObjective, until_step: Array) -> Run:
    return loop.advance(setup, run, functools.partial(objective.evaluate, {}), until_step)


class CompiledStepper:
    """Runs many steps a call. One program does it, so where it pauses changes nothing."""

    def __init__(self, setup: Setup, objective: TracedObjective, run: Run | None) -> None:
        self.setup, self.objective = jax.device_put((setup, objective))
        if run is None:
            self.run = run_compiled(loop.start, self.setup)
        else:
            self.run = run_compiled(loop.reopen, self.setup, run)
        self.program = program_for(advance, self.setup, self.run, self.objective, np.int32(0))
        self.stride = 1

    @property
    def done(self) -> bool:
        return int(self.run.tally.status) != 0

    @property
    def nfev(self) -> int:
        return int(self.run.tally.nfev)

    def advance(self, single_step: bool) -> None:
        until = np.int32(min(int(self.run.tally.steps) + self.stride, np.iinfo(np.int32).max))
        began = time.monotonic()
        self.run = jax.block_until_ready(self.program(self.setup, self.run, self.objective, until))
        if not single_step:
            growth = _SECONDS_PER_CALL / (time.monotonic() - began + 1e-6)
            self.stride = max(int(self.stride * min(growth, 64)), 1)

    def result(self) -> Result:
        return run_compiled(loop.conclude, self.setup, self.run)


def _pack(tree: Any) -> dict[str, Array]:
    """One vector for each dtype: a call's overhead grows with the number of its arrays."""
    groups: dict[str, list[Array]] = {}
    for leaf in jax.tree.leaves(tree):
        groups.setdefault(leaf.dtype.name, []).append(leaf.ravel())
    return {name: jnp.concatenate(leaves) for name, leaves in groups.items()}


def _unpack(packed: dict[str, Any], form: tuple[Any, ...]) -> Any:
    structure, *specs = form
    offsets, leaves = dict.fromkeys(packed, 0), []
    for spec in specs:
        name = spec.dtype.name
        leaves.append(packed[name][offsets[name] : offsets[name] + spec.size].reshape(spec.shape))
        offsets[name] += spec.size
    return structure.unflatten(leaves)


def _form(tree: Any) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, *(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)


def _hand_over(setup: Setup, run: Run, batch: Batch) -> tuple[dict[str, Array], Array]:
    """The packed search, and a row for each point with its live flag as a last column."""
    request = jnp.concatenate([setup.box.snap(batch.points), batch.live[None]]).T
    return _pack((run, batch)), request


def _open(setup: Setup, run: Run) -> tuple[Any, ...]:
    run = loop.reopen(setup, run)
    batch = loop.propose(setup, run)
    return batch, _pack(setup), *_hand_over(setup, run, batch)


def _tell_and_ask(fixed: Any, packed: Any, evaluation: Evaluation, *, forms: Any) -> Any:
    setup, (run, batch) = _unpack(fixed, forms[0]), _unpack(packed, forms[1])
    run, _ = loop.absorb(setup, run, batch, evaluation)
    return _hand_over(setup, run, loop.propose(setup, run))


def scatter(evaluation: Evaluation, live: np.ndarray) -> Evaluation:
    """Spreads the values of the live points over all columns."""

    def spread(values: np.ndarray | None) -> np.ndarray | None:
        if values is None:
            return None
        full = np.zeros(values.shape[:-1] + live.shape)
        full[..., live] = values
        return full

    return Evaluation(*map(spread, evaluation))


class PythonStepper:
    """Calls the objective from Python between compiled float64 steps."""

    def __init__(
        self, setup: Setup, objective: PythonObjective, args: tuple[Any, ...], run: Run
    ) -> None:
        self.setup, self.objective, self.args = setup, objective, args
        with float64_on_cpu():
            batch, fixed, packed, request = run_compiled(_open, setup, run)
            # Committed arrays keep every step on the CPU, and on one compiled program.
            self.fixed, packed = jax.device_put((fixed, packed), host_device())
        self.forms = _form(setup), _form((run, batch))
        # One attribute, so that Ctrl-C cannot land between two halves of a step.
        self.current = packed, np.asarray(request), int(run.tally.nfev)
        self.program: Any = None

    @staticmethod
    def start(setup: Setup, row: int = 0, run: int = 0, earlier: Tally | None = None) -> Run:
        with float64_on_cpu():
            return run_compiled(loop.start, setup, np.uint32(row), np.uint32(run), earlier)

    @property
    def run(self) -> Run:
        return _unpack(jax.device_get(self.current[0]), self.forms[1])[0]

    @property
    def done(self) -> bool:
        return not self.current[1][:, -1].any()

    @property
    def nfev(self) -> int:
        return self.current[2]

    def advance(self, single_step: bool) -> None:
        packed, request, nfev = self.current
        live = request[:, -1] > 0
        points = request[live, :-1]
        evaluation = scatter(self.objective.evaluate(points, self.args), live)
        with jax.enable_x64(True):
            if self.program is None:
                inputs = self.fixed, packed, evaluation
                self.program = program_for(_tell_and_ask, *inputs, forms=self.forms)
            packed, request = self.program(self.fixed, packed, evaluation)
        self.current = packed, np.asarray(request), nfev + len(points)

    def result(self) -> Result:
        with float64_on_cpu():
            return to_numpy(run_compiled(loop.conclude, self.setup, self.run))


def to_numpy(tree: Any) -> Any:
    """Writable NumPy arrays and scalars, which stay float64 whatever JAX's setting."""
    return jax.tree.map(lambda leaf: np.array(leaf)[()], tree)
