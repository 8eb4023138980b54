"""One search."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxswarm.files.leaves import named_leaves
from jaxswarm.problem.python import PythonObjective
from jaxswarm.problem.traced import TracedObjective
from jaxswarm.problem.workers import open_workers
from jaxswarm.running import loop
from jaxswarm.running.checkpoints import Opened, open_job
from jaxswarm.running.conclusion import conclude
from jaxswarm.running.identity import Witness
from jaxswarm.running.job import Job
from jaxswarm.running.options import Options, shows_options
from jaxswarm.running.programs import run_compiled
from jaxswarm.running.progress import progress_bar
from jaxswarm.running.result import Result, Status
from jaxswarm.running.state import Run, Setup, saved_sizes
from jaxswarm.running.steppers import CompiledStepper, PythonStepper, first_run

_KIND = "search checkpoint"


@shows_options
def minimize(fun: Callable[..., Any], bounds: Any, **options: Any) -> Result:
    """Finds the lowest value of `fun` in a box. Works inside `jax.jit` and `jax.vmap`.

    Args:
        fun: Takes one point and then `*args`, and returns a scalar.
        bounds: `(low, high)` pairs, a dict of such pairs, `scipy.optimize.Bounds` or
            `jaxswarm.Bounds`. `fun` and `Result.x` use the same structure. A `Float` stands
            wherever a pair does. With `x0`, a limit may be None or infinite.
        policy: A `Policy`, a shipped policy's name, or the path of a saved one.
        args: Data for `fun`. New values never recompile.
        seed: An integer or a JAX key.
        max_evals: A hard limit on points evaluated: 1,000 a variable unless given, and then at
            least 2,000.
        target: Stop at a feasible value this low.
        patience: Stop after this many evaluations without improvement.
        agreement: Stop once this many independent starts have reached the best value.
        minima: How many distinct local minima to keep in `Result.minima`.
        x0: One starting point, or several along a first axis.
        integrality: A mask, shaped like a point, of the whole-numbered variables.
        periodic: A mask of the variables that wrap around.
        constraints: A function `g(x, *args)` whose entries must be <= 0, SciPy's
            `LinearConstraint` or `NonlinearConstraint`, or a list.
        equality_tolerance: How far an equality may miss. Unless given it is 1e-4, or 1e-4 of how
            much the function varies over the box if that is less.
        features: For policies with `n_features`: `features(x, *args)` returns an array that
            broadcasts to (n_features, dimension).
        gradient: Whether the policy may use `jax.grad(fun)`; "auto" if JAX can take it.
        dtype: float64 unless given, whatever JAX's setting; `jnp.float32` is faster.
        jit: False calls the functions from Python, with float64 NumPy arrays.
        workers: With `jit=False`, a process count (-1 for every core) or an executor.
        vectorized: With `jit=False`, `fun` takes many points along a first axis.
        callback: Called with the result so far after each step; returning True stops.
        progress: Whether to show a progress bar.
        history: True, or a number of entries, records the best value over time.
        checkpoint: A file to save to every few seconds, at the end, and on any exception.
        resume: Whether to continue from `checkpoint` if it exists.

    >>> result = minimize(lambda x: ((x - 1) ** 2).sum(), [(-5, 5)] * 3, policy="pso")
    >>> [round(float(value), 2) for value in result.x]
    [1.0, 1.0, 1.0]
    """
    return search_once(fun, bounds, Options.of("minimize", options))[1]


def search_once(fun: Callable[..., Any], bounds: Any, options: Options) -> tuple[Job, Result]:
    opened = open_job(fun, bounds, options, _KIND)
    job = opened.job
    with job.running():
        if job.objective is None:
            result = _search_in_python(opened)
        elif job.traced:
            return job, run_compiled(whole_search, job.setup, job.objective)
        else:
            result = _drive(CompiledStepper(job.setup, job.objective, _saved_run(opened)), opened)
        return job, job.delivered(result).trimmed()


def whole_search(setup: Setup, objective: TracedObjective) -> Result:
    # A search has no useful derivative, and its loop could not be reversed.
    setup, objective = jax.lax.stop_gradient((setup, objective))
    run = loop.advance(setup, loop.start(setup), functools.partial(objective.evaluate, {}))
    return conclude(setup, run)


def _saved_run(opened: Opened) -> Run | None:
    if opened.file.saved is None:
        return None
    run = opened.restored_run(opened.file.saved["run"])
    opened.check_values(Witness(run.tally.best_x[:, 0], run.tally.best.value))
    return run


def _search_in_python(opened: Opened) -> Result:
    job, saved = opened.job, opened.file.saved or {}

    def after_call() -> None:
        opened.note_witness(stepper.witness)
        opened.file.save_if_due()

    with open_workers(job.options.workers, job.setup.box.dtype == np.float64) as submit:
        run = _saved_run(opened) or first_run(job.setup)
        hook = after_call if opened.file.path else None
        objective = PythonObjective(job.functions, submit, job.options.vectorized, hook)
        args = job.arguments.original
        stepper = PythonStepper(job.setup, objective, args, run, saved.get("under way"))
        return _drive(stepper, opened)


def _drive(stepper: CompiledStepper | PythonStepper, opened: Opened) -> Result:
    job, options = opened.job, opened.job.options

    def contents() -> dict[str, Any]:
        state = {"run": named_leaves(stepper.run), "under way": stepper.under_way}
        return (
            opened.description
            | state
            | {"spent": stepper.nfev, "sizes": saved_sizes(stepper.setup.sizes)}
        )

    bar = progress_bar(options.progress, int(job.setup.max_evals), "evals", stepper.nfev)
    with bar, opened.file.saving(contents):
        while not stepper.done:
            stepper.advance(single_step=options.callback is not None)
            opened.file.save_if_due()
            if options.progress:
                bar.set_postfix(best=float(stepper.run.tally.best.value), refresh=False)
                bar.update(stepper.nfev - bar.n)
            if options.callback is not None:
                result = stepper.result()
                if asks_to_stop(options.callback(job.delivered(result))) and not stepper.done:
                    return result.replace(status=np.int32(Status.CALLBACK))
    return stepper.result()


def asks_to_stop(answer: Any) -> bool:
    """Only True stops: a callback that ends in `file.write(...)` returns a count."""
    return answer is True or (getattr(answer, "dtype", None) == np.bool_ and bool(answer))
