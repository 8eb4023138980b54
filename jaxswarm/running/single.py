"""One search."""

from __future__ import annotations

import contextlib
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxswarm.files.leaves import named_leaves
from jaxswarm.problem.traced import TracedObjective
from jaxswarm.running import loop
from jaxswarm.running.asynchronous import AsynchronousStepper
from jaxswarm.running.checkpoints import Opened, open_job
from jaxswarm.running.conclusion import conclude
from jaxswarm.running.identity import Witness
from jaxswarm.running.job import Job
from jaxswarm.running.noise import confirming_evals
from jaxswarm.running.notebook import Notebook
from jaxswarm.running.options import Options, shows_options
from jaxswarm.running.programs import run_compiled
from jaxswarm.running.progress import progress_bar
from jaxswarm.running.python_searches import TimeUp, python_searches
from jaxswarm.running.python_stepper import PythonStepper
from jaxswarm.running.records import Notes
from jaxswarm.running.result import Result, Status
from jaxswarm.running.state import Run, Setup
from jaxswarm.running.steppers import CompiledStepper, first_run

_KIND = "search checkpoint"


@shows_options
def minimize(fun: Callable[..., Any], bounds: Any, **options: Any) -> Result:
    """Finds the lowest value of `fun` in a box. Works inside `jax.jit` and `jax.vmap`.

    Args:
        fun: Takes one point and then `*args`, and returns a scalar or an `Output`. A required
            keyword-only `key` gets a fresh JAX key.
        bounds: `(low, high)` pairs, a dict of such pairs, `scipy.optimize.Bounds` or
            `jaxswarm.Bounds`. `fun` and `Result.x` use the same structure. A `Float`, `Int` or
            `Choice` stands wherever a pair does. With `x0`, a limit may be None or infinite.
        policy: A `Policy`, a shipped policy's name, or the path of a saved one.
        args: Data for `fun`. New values never recompile.
        seed: An integer or a JAX key.
        max_evals: A hard limit on points evaluated: 1,000 a variable unless given, and then at
            least 2,000.
        target: Stop at a feasible value this low.
        patience: Stop after this many evaluations without improvement.
        max_time: Stop after this many seconds.
        agreement: Stop once this many independent starts have reached the best value.
        minima: How many distinct local minima to keep in `Result.minima`.
        x0: One starting point, or several along a first axis.
        known: An earlier result's `evaluations`, or `(points, values)`. They cost nothing.
        noisy: Whether values vary between calls; "auto" repeats a point or two to find out.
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
        asynchronous: Whether a free worker gets a point at once. Timing then changes the result.
        catch, eval_timeout: With `jit=False`, errors and a time in seconds that fail a point.
        vectorized: With `jit=False`, `fun` takes many points along a first axis.
        callback: Called with the result so far after each step; returning True stops.
        progress: Whether to show a progress bar.
        history: True, or a number of entries, records the best value over time.
        record: Whether to keep every evaluation in `Result.evaluations`.
        checkpoint: A file to save to every few seconds, at the end, and on any exception.
        resume: Whether to continue from `checkpoint` if it exists.

    Examples:
        >>> result = minimize(lambda x: ((x - 1) ** 2).sum(), [(-5, 5)] * 3, policy="pso")
        >>> [round(float(value), 2) for value in result.x]
        [1.0, 1.0, 1.0]
    """
    job, result, notes = search_once(fun, bounds, Options.of("minimize", options))
    return job.presented(result, notes)


def search_once(
    fun: Callable[..., Any], bounds: Any, options: Options
) -> tuple[Job, Result, list[Notes]]:
    opened = open_job(fun, bounds, options, _KIND)
    job, saved = opened.job, opened.file.saved
    with job.running():
        if job.objective is not None and job.traced:
            return job, run_compiled(whole_search, job.setup, job.objective), []
        if job.objective is not None:
            return (
                job,
                job.delivered(
                    _drive(CompiledStepper(job.setup, job.objective, _saved_run(opened)), opened)
                ),
                [],
            )
        with python_searches(opened) as searches:
            run = _saved_run(opened) or first_run(job.setup)
            notebook = saved and Notebook.read(saved.get("notebook"))
            stepper = searches.begin(job.setup, 0, run, notebook, saved and saved.get("under way"))
            result = job.delivered(_drive(stepper, opened))
        return job, result, [stepper.notes(result)]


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


def _drive(
    stepper: CompiledStepper | PythonStepper | AsynchronousStepper, opened: Opened
) -> Result:
    job, options, clock = opened.job, opened.job.options, _Clock(stepper, opened.job.deadline)

    def contents() -> dict[str, Any]:
        state = {"run": named_leaves(stepper.run), "spent": stepper.nfev, "under way": None}
        if not isinstance(stepper, CompiledStepper):
            state |= {
                "under way": stepper.under_way,
                "notebook": stepper.notebook.saved(),
            } | stepper.setup.learned
        return opened.description | state

    bar = progress_bar(options.progress, int(job.setup.max_evals), "evals", stepper.nfev)
    with bar, opened.file.saving(contents), contextlib.suppress(TimeUp):
        while not stepper.done and not clock.is_up():
            before = stepper.nfev if options.callback else 0
            stepper.advance(single_step=options.callback is not None)
            opened.note_witness(getattr(stepper, "witness", None) if opened.file.path else None)
            opened.file.save_if_due()
            if options.progress:
                bar.set_postfix(best=float(stepper.run.tally.best.value), refresh=False)
                bar.update(stepper.nfev - bar.n)
            if options.callback is not None and stepper.nfev > before:
                result = job.delivered(stepper.result())
                notes = [] if isinstance(stepper, CompiledStepper) else [stepper.notes(result)]
                if (
                    asks_to_stop(options.callback(job.presented(result, notes)))
                    and not stepper.done
                ):
                    return result.replace(status=np.int32(Status.CALLBACK))
    if not stepper.done and not isinstance(stepper, CompiledStepper):
        stepper.cut_short()
    result = stepper.result()
    out_of_time = result.status == Status.RUNNING or (
        clock.has_limited and result.status == Status.MAX_EVALS
    )
    return result.replace(status=np.int32(Status.MAX_TIME)) if out_of_time else result


class _Clock:
    """Ends a search at its deadline. A noisy one is given a budget that it can just finish."""

    def __init__(self, stepper: Any, deadline: float) -> None:
        self.stepper, self.deadline, self.has_limited = stepper, deadline, False
        self.began: tuple[float, int] | None = None

    def is_up(self) -> bool:
        if self.deadline == np.inf or self.has_limited or not (nfev := self.stepper.nfev):
            return False
        now, setup = time.monotonic(), self.stepper.setup
        if "noise" not in setup.shows:
            return now > self.deadline
        self.began = self.began or (now, nfev)  # After the first step, which compiles.
        needed = confirming_evals(np.int32(nfev + 10))
        pace = (now - self.began[0]) / max(nfev - self.began[1], 1)
        if now + needed * pace > self.deadline and nfev + needed < setup.max_evals:
            self.stepper.limit(
                setup.replace(max_evals=np.int32(nfev + needed), confirming_evals=needed)
            )
            self.has_limited = True
        return False


def asks_to_stop(answer: Any) -> bool:
    """Only True stops: a callback that ends in `file.write(...)` returns a count."""
    return answer is True or (getattr(answer, "dtype", None) == np.bool_ and bool(answer))
