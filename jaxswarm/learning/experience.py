"""Gathers one iteration's decisions from a set of problems."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxswarm.core.learned import LearnedPolicy
from jaxswarm.learning.rollouts import Rollouts, roll_out
from jaxswarm.problem import precision
from jaxswarm.problem.losses import Loss
from jaxswarm.problem.workers import core_count
from jaxswarm.running import geometry
from jaxswarm.running.job import Job, make_job
from jaxswarm.running.options import Options
from jaxswarm.running.programs import compiled_for, program_for
from jaxswarm.running.result import Status

MOST_BYTES = 2**32  # Of one iteration's records.


@dataclasses.dataclass(frozen=True)
class Task:
    """Problems to train on, as `minimize_batch` takes them: one for each mapped row.

    Attributes:
        options: More keywords of `minimize`, such as `max_evals` or `constraints`. With a `loss`,
            they are those of `least_squares`, and `fun` returns residuals.
        optimum: The least value, if known. It shapes the reward; the policy never sees it.
        tolerance: The error at which a problem counts as solved.
        rows: Which rows to search; all unless given.
        float64: False searches in float32, as `dtype=jnp.float32` among the options does.
        n_particles: The swarm's size for these searches, in place of the policy's.
        weight: How much a reward here counts beside those of other tasks.
        thrift: PPO's `thrift` for these searches, in place of the setting.
    """

    fun: Callable[..., Any]
    bounds: Any
    args: Any = ()
    in_axes: Any = None
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    optimum: float | None = None
    tolerance: float | None = None
    rows: Iterable[int] | None = None
    float64: bool = True
    n_particles: int | None = None
    weight: float = 1.0
    thrift: float | None = None

    def __post_init__(self) -> None:
        if self.optimum is not None and not math.isfinite(self.optimum):
            raise ValueError(f"optimum must be finite, not {self.optimum!r}")
        if self.tolerance is not None and not 0 < self.tolerance < math.inf:
            raise ValueError(f"tolerance must be positive and finite, not {self.tolerance!r}")
        if not 0 < self.weight < math.inf:
            raise ValueError(f"weight must be positive and finite, not {self.weight!r}")
        if self.thrift is not None and not 0 <= self.thrift < math.inf:
            raise ValueError(f"thrift must be finite and at least 0, not {self.thrift!r}")

    def job(self, policy: LearnedPolicy, seed: int) -> Job:
        sized = policy.replace(n_particles=self.n_particles or policy.n_particles)
        options: dict[str, Any] = ({} if self.float64 else {"dtype": np.float32}) | self.options
        if options.get("loss") is not None:
            options["loss"] = Loss(options["loss"], options.pop("f_scale", 1.0))
            options.setdefault("agreement", "auto")
        elif "f_scale" in options:
            raise ValueError("f_scale needs a loss")
        read = Options(policy=sized, args=self.args, in_axes=self.in_axes, seed=seed, **options)
        return make_job(self.fun, self.bounds, read)


Family = Callable[[np.random.Generator], Iterable[Task]]


class Episode(NamedTuple):
    task: Task
    rollouts: Rollouts


def gather(policy: LearnedPolicy, tasks: Iterable[Task], rollouts: int, seed: int) -> list[Episode]:
    """Searches each problem `rollouts` times, a problem a core."""
    in_turn = geometry.is_cpu(precision.default_device())
    runs = np.arange(rollouts, dtype=np.int32)
    pool = ThreadPoolExecutor(core_count() if in_turn else 1)
    queued: list[Any] = []
    held = 0
    try:
        for task in tasks:
            if not isinstance(task, Task):
                raise TypeError(f"family must return Tasks, not {type(task).__name__}")
            job = task.job(policy, seed)
            x64 = job.setup.box.dtype == np.float64
            with job.running():
                capacity = _capacity(job.setup)
                for row in range(job.n_rows or 1) if task.rows is None else task.rows:
                    data = {i: np.asarray(rows[row]) for i, rows in job.arguments.rows.items()}
                    inputs = job.setup_of(row), job.objective, data, np.int32(len(queued)), runs
                    program = program_for(
                        roll_out, *inputs, alone=True, capacity=capacity, in_turn=in_turn
                    )
                    held += _bytes(program.eval_shape(*inputs))
                    if held > MOST_BYTES:
                        raise ValueError(
                            f"an iteration's decisions would take over {MOST_BYTES >> 30} GiB; "
                            "lower max_evals, problems or rollouts"
                        )
                    compiled = compiled_for(program, "training", *inputs)  # Once, not in threads.
                    queued.append((task, pool.submit(_call, compiled, inputs, x64)))
        return [Episode(task, future.result()) for task, future in queued]
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _capacity(setup: Any) -> int:
    needed = setup.policy.max_decisions(setup.box.dimension, int(setup.max_evals))
    return 1 << (needed - 1).bit_length()  # Few sizes, so that budgets share programs.


def _bytes(shapes: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(shapes))


def _call(compiled: Any, inputs: tuple[Any, ...], x64: bool) -> Rollouts:
    with jax.enable_x64(x64):
        rollouts = jax.device_get(compiled(*inputs))
    if (rollouts.status == Status.REFUSED).any():
        raise ValueError("this policy is undefined for the objective's negative values")
    longest = int(rollouts.valid.sum(1).max())
    return jax.tree.map(lambda leaf: leaf[:, :longest] if leaf.ndim > 1 else leaf, rollouts)
