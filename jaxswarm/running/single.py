"""One search."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxswarm.problem.python import PythonObjective, open_workers
from jaxswarm.problem.traced import TracedObjective
from jaxswarm.running import loop
from jaxswarm.running.checkpoints import Opened, Saver, named_leaves, open_job, restore_leaves
from jaxswarm.running.job import Options
from jaxswarm.running.programs import run_compiled
from jaxswarm.running.progress import progress_bar
from jaxswarm.running.result import Result, Status
from jaxswarm.running.state import Run, Setup
from jaxswarm.running.steppers import CompiledStepper, PythonStepper
from jaxswarm.running.storage import PathLike

_KIND = "search checkpoint"


def minimize(
    fun: Callable[..., Any],
    bounds: Any,
    *,
    policy: Any = None,
    args: Any = (),
    seed: Any = 0,
    max_evals: int | None = None,
    target: float | None = None,
    patience: int | None = None,
    x0: Any = None,
    integrality: Any = None,
    periodic: Any = None,
    constraints: Any = None,
    features: Callable[..., Any] | None = None,
    gradient: bool | str = "auto",
    jit: bool = True,
    workers: Any = None,
    vectorized: bool = False,
    callback: Callable[[Result], Any] | None = None,
    progress: bool = False,
    history: bool | int = False,
    checkpoint: PathLike | None = None,
    resume: bool = False,
) -> Result:
    """Finds the lowest value of `fun` in a box. Works inside `jax.jit` and `jax.vmap`.

    Args:
        fun: Takes one point and then `*args`, and returns a scalar.
        bounds: `(low, high)` pairs, a dict of such pairs, `scipy.optimize.Bounds` or
            `jaxswarm.Bounds`. `fun` and `Result.x` use the same structure.
        policy: A `Policy`, a shipped policy's name, or the path of a saved one.
        args: Data for `fun`. New values never recompile.
        seed: An integer or a JAX key.
        max_evals: A hard limit on points evaluated: 1,000 a variable unless given, and then at
            least 2,000.
        target: Stop at a feasible value this low.
        patience: Stop after this many evaluations without improvement.
        x0: One starting point, or several along a first axis.
        integrality: A mask, shaped like a point, of the whole-numbered variables.
        periodic: A mask of the variables that wrap around.
        constraints: A function `g(x, *args)` whose entries must be <= 0, SciPy's
            `LinearConstraint` or `NonlinearConstraint`, or a list. Equalities hold within 1e-4.
        features: For policies with `n_features`: `features(x, *args)` returns an array that
            broadcasts to (n_features, dimension).
        gradient: Whether the policy may use `jax.grad(fun)`; "auto" if JAX can take it.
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
    keywords = {name: value for name, value in locals().items() if name not in ("fun", "bounds")}
    opened = open_job(fun, bounds, Options(**keywords), _KIND)
    job = opened.job
    if job.objective is not None:
        if job.traced:
            return run_compiled(whole_search, job.setup, job.objective)
        return _drive(CompiledStepper(job.setup, job.objective, _saved_run(opened)), opened)
    with open_workers(workers) as executor:
        objective = PythonObjective(job.functions, executor, vectorized)
        run = _saved_run(opened) or PythonStepper.start(job.setup)
        return _drive(PythonStepper(job.setup, objective, job.arguments.original, run), opened)


def whole_search(setup: Setup, objective: TracedObjective) -> Result:
    # A search has no useful derivative, and its loop could not be reversed.
    setup, objective = jax.lax.stop_gradient((setup, objective))
    run = loop.advance(setup, loop.start(setup), functools.partial(objective.evaluate, {}))
    return loop.conclude(setup, run)


def _saved_run(opened: Opened) -> Run | None:
    if opened.saved is None:
        return None
    setup = opened.job.setup
    with jax.enable_x64(setup.box.dtype == np.float64):
        like = jax.eval_shape(loop.start, setup)
    run = restore_leaves(like, opened.saved["run"], opened.job.options.checkpoint)
    return run.replace(tally=opened.regridded(run.tally))


def _drive(stepper: CompiledStepper | PythonStepper, opened: Opened) -> Result:
    options = opened.job.options

    def contents() -> dict[str, Any]:
        return opened.description | {"run": named_leaves(stepper.run), "spent": stepper.nfev}

    saver = Saver(options.checkpoint, _KIND, contents)
    budget = int(opened.job.setup.max_evals)
    with saver.guard(), progress_bar(options.progress, budget, "evals", stepper.nfev) as bar:
        while not stepper.done:
            stepper.advance(single_step=options.callback is not None)
            saver.save_if_due()
            if options.progress:
                bar.set_postfix(best=float(stepper.run.tally.best.value), refresh=False)
                bar.update(stepper.nfev - bar.n)
            if options.callback is not None:
                result = stepper.result()
                if asks_to_stop(options.callback(result)) and not stepper.done:
                    return result.replace(status=result.status + int(Status.CALLBACK))
    return stepper.result()


def asks_to_stop(answer: Any) -> bool:
    """Only True stops: a callback that ends in `file.write(...)` returns a count."""
    return answer is True or (getattr(answer, "dtype", None) == np.bool_ and bool(answer))
