"""Trains a policy on the user's problems or on generated ones."""

from __future__ import annotations

import csv
import dataclasses
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxswarm.core.learned import LearnedPolicy
from jaxswarm.files.checkpoint_file import CheckpointFile
from jaxswarm.files.leaves import named_leaves, restore_leaves
from jaxswarm.files.policies import is_shipped_name, resolve_policy
from jaxswarm.files.storage import PathLike, remove_partial_writes, write_atomically
from jaxswarm.learning.experience import Family, Task, gather
from jaxswarm.learning.families import KINDS, general_family
from jaxswarm.learning.learner import Learner, learn, new_learner
from jaxswarm.learning.ppo import PPO
from jaxswarm.problem import precision
from jaxswarm.problem.arguments import read_arguments
from jaxswarm.problem.bounds import read_bounds
from jaxswarm.problem.fingerprint import array_digest
from jaxswarm.running import identity
from jaxswarm.running.job import Job
from jaxswarm.running.options import Options, read_count, read_seed, shows_options
from jaxswarm.running.progress import progress_bar

_KIND = "training checkpoint"


@dataclasses.dataclass(frozen=True)
class Training:
    """The trained policy, and a dict of figures for each iteration."""

    policy: Any
    log: list[dict[str, float]] = dataclasses.field(repr=False)


@shows_options
def train(
    policy: Any,
    fun: Callable[..., Any] | None = None,
    bounds: Any = None,
    *,
    args: Any = (),
    in_axes: Any = None,
    loss: str | None = None,
    f_scale: float = 1.0,
    optimum: float | None = None,
    tolerance: float | None = None,
    family: Family | None = None,
    iterations: int = 100,
    problems: int = 16,
    rollouts: int = 8,
    ppo: PPO | None = None,
    seed: int = 0,
    progress: bool = False,
    log: PathLike | None = None,
    checkpoint: PathLike | None = None,
    resume: bool = False,
    **options: Any,
) -> Training:
    """Improves a policy by PPO. Judge the result on problems that it has not seen.

    Args:
        policy: A `LearnedPolicy`, or a name or path. Training starts from its weights.
        fun, bounds, args, in_axes: The problems, as in `minimize_batch`. Without `fun` and
            `family`, they are drawn from the built-in generated family.
        loss, f_scale: With a loss, such as "linear", the problems are fits: `fun` returns
            residuals, as in `least_squares`.
        optimum: The least value of `fun`, if known. It shapes the reward and nothing else.
        tolerance: The error below which there is no more reward.
        family: Instead of `fun`: takes a NumPy generator, and returns an iteration's `Task`s.
        iterations: How many times to gather searches and update the policy.
        problems: Rows drawn for each iteration.
        rollouts: Searches of each problem, which are compared with one another.
        ppo: Settings; `PPO.for_policy(policy)` unless given.
        log: A CSV file that gets a row for each iteration.
        checkpoint, resume: As in `minimize`. A resumed run ends as an uninterrupted one.
        **options: Keywords of `minimize` for the searches of `fun`, such as `max_evals`.
    """
    file = CheckpointFile(checkpoint, resume, _KIND)
    saved = file.saved
    # A later release may ship new weights under the same name.
    as_saved = saved and is_shipped_name(policy, saved["identity"]["policy"])
    policy = saved["identity"]["policy"] if as_saved else resolve_policy(policy)
    if not isinstance(policy, LearnedPolicy):
        raise TypeError(f"policy must be one that learns; {type(policy).__name__} has no weights")
    Options.of("train", options)
    options |= {} if (loss, f_scale) == (None, 1) else {"loss": loss, "f_scale": f_scale}
    iterations, problems, rollouts = (
        int(read_count(count, name, 0, 1_000_000))
        for name, count in {
            "iterations": iterations,
            "problems": problems,
            "rollouts": rollouts,
        }.items()
    )
    if ppo is not None and not isinstance(ppo, PPO):
        raise TypeError(f"ppo must be a PPO, such as PPO.for_policy(policy, epochs=2); got {ppo!r}")
    if resume and checkpoint is None:
        raise ValueError("resume=True needs a checkpoint path")
    if log is not None and checkpoint and Path(log).resolve() == Path(checkpoint).resolve():
        raise ValueError("log and checkpoint are the same file")
    # A later release may have other defaults, too.
    ppo = ppo or (PPO(**saved["identity"]["ppo"]) if saved else PPO.for_policy(policy))
    words = read_seed(seed)[0].tolist()
    call = {"policy": policy, "seed": words, "ppo": vars(ppo), "sizes": [problems, rollouts]}
    job = None
    if fun is None:
        if options or jax.tree.leaves((bounds, args, optimum, tolerance)):
            raise ValueError("bounds, args, optimum, tolerance and search options need fun")
        family = family or general_family(
            problems, [kind for kind in KINDS if policy.keeps_minima or not kind.agreement]
        )
    elif family is not None or bounds is None:
        raise ValueError("pass fun with bounds, or else family")
    else:
        if saved and options.get("dtype") is None:
            # Format 1 names no precision, as it followed JAX's.
            options["dtype"] = saved["identity"].get("precision", precision.jax_dtype())
        task = Task(fun, bounds, args, in_axes, options, optimum, tolerance)
        job = task.job(policy, 0)
        family = _rows_of(task, job.n_rows or 1, problems)
        call |= _identity_of(task, job) if file.path else {}

    if log is not None and saved is None and Path(log).exists():
        raise ValueError(f"log {log} exists; delete it or give another path")
    weights_seed = int(np.random.default_rng(words).integers(2**31))
    if policy.params is None:
        policy = policy.replace(params=policy.initial_params(weights_seed))
    run = _Run(policy.widened().exploring(True), None, [], 0)
    if saved is not None:
        file.refuse_differences(saved["identity"], call)
        run = _Run.restore(saved, ppo, checkpoint)
    witness = _checked_witness(job, file) if job and file.path else None

    saving = file.saving(lambda: {"identity": call, "witness": witness} | run.contents())
    with saving, progress_bar(progress, iterations, "iterations", len(run.log)) as bar:
        if log is not None and Path(log).parent.exists():
            remove_partial_writes(log)
        for iteration in range(len(run.log), iterations):
            rng = np.random.default_rng([*words, iteration])
            episodes = gather(run.policy, family(rng), rollouts, int(rng.integers(2**63)))
            if not episodes:
                raise ValueError("family returned no problems")
            n_observed = episodes[0].rollouts.observation.shape[-1]
            learner = run.learner or new_learner(run.policy, n_observed, ppo, weights_seed + 1)
            rate = ppo.learning_rate * (1 - (1 - ppo.final_rate) * iteration / iterations)
            learner, figures = learn(learner, episodes, ppo, rate, rng)
            rows = [*run.log, {"iteration": iteration + 1} | figures]
            run = _Run(learner.policy, learner, rows, n_observed)
            file.save_if_due()
            if log is not None:
                _write_log(log, rows)
            bar.set_postfix(best=figures["best"], entropy=figures["entropy"], refresh=False)
            bar.update(1)
    return Training(run.policy.exploring(False), run.log)


@dataclasses.dataclass(frozen=True)
class _Run:
    """Replaced whole, so that an interruption never saves half an iteration."""

    policy: LearnedPolicy
    learner: Learner | None
    log: list[dict[str, float]]
    n_observed: int

    def contents(self) -> dict[str, Any]:
        return vars(self) | {"learner": named_leaves(self.learner)}

    @classmethod
    def restore(cls, saved: dict[str, Any], ppo: PPO, path: Any) -> _Run:
        learner = None
        if saved["log"]:
            like = new_learner(saved["policy"], saved["n_observed"], ppo, 0)
            learner = restore_leaves(like, saved["learner"], path)
            learner = learner._replace(
                kl_penalty=float(learner.kl_penalty), value_scale=float(learner.value_scale)
            )
        return cls(saved["policy"], learner, saved["log"], saved["n_observed"])


def _rows_of(task: Task, n_rows: int, count: int) -> Family:
    def draw(rng: np.random.Generator) -> list[Task]:
        return [dataclasses.replace(task, rows=rng.choice(n_rows, count, replace=count > n_rows))]

    return draw


def _identity_of(task: Task, job: Job) -> dict[str, Any]:
    rows = read_arguments(task.args, task.in_axes, None).rows
    arrays = [*read_bounds(task.bounds, job.options.bounds_axes)[1:3], *rows.values()]
    with job.running():
        return {
            "problem": [list(map(array_digest, arrays)), task.options.get("max_evals")],
            "optimum": task.optimum,
            "tolerance": task.tolerance,
            "target": job.options.target,
            "patience": job.options.patience,
        } | identity.identity_of(job)


def _checked_witness(job: Job, file: CheckpointFile) -> tuple[Any, ...]:
    """A point and its value. Refuses a checkpoint whose own point has another value now."""
    saved = file.saved and file.saved.get("witness")
    with job.running():
        if change := saved and identity.changed_value(job, [identity.Witness(*saved)]):
            raise file.refuse(change)
        return tuple(identity.first_witness(job))


def _write_log(path: PathLike, rows: list[dict[str, float]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]))
    writer.writeheader()
    writer.writerows(rows)
    write_atomically(path, text.getvalue().encode())
