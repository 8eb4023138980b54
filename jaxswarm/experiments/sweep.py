"""`sweep`: optimisers x problems x seeds, at equal evaluations."""

import math
import os
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import Any

import jax
import numpy as np
from tqdm.auto import tqdm

from jaxswarm import objectives
from jaxswarm.core.policy import Policy
from jaxswarm.experiments.cells import Cell, Runs
from jaxswarm.experiments.checkpoint import Checkpoint
from jaxswarm.experiments.peers import Peer, run_peer
from jaxswarm.experiments.policies import run_policies, settings_of, structure_of
from jaxswarm.experiments.results import SweepResult
from jaxswarm.files.digest import digest, library_code
from jaxswarm.files.policies import resolve_policy
from jaxswarm.objectives import Problem
from jaxswarm.problem import precision
from jaxswarm.problem.bounds import read_bounds
from jaxswarm.problem.boxes import make_box
from jaxswarm.running.options import Options

Optimizer = Policy | Peer | str | os.PathLike[str]

MAX_HISTORY_ENTRIES = 500_000_000
_OPTIONS = (*Options.names("sweep"), "devices")
# Options that place runs without changing them, and the `jit` of the problems that each serves.
_PLACEMENT = {"workers": False, "devices": True}


def sweep(
    optimizers: Mapping[str, Optimizer] | Sequence[Optimizer],
    problems: Sequence[Problem | str],
    *,
    dimensions: Sequence[int] | None = None,
    runs: int = 25,
    seed: int = 0,
    max_evals: int | None = None,
    evals_per_dimension: int | None = None,
    tolerance: float | None = None,
    history: int = 100,
    checkpoint: str | os.PathLike[str] | None = None,
    resume: bool = False,
    progress: bool = False,
    **options: Any,
) -> SweepResult:
    """Run every optimiser on every problem, `runs` times, on the same budget.

    Args:
        optimizers: A list, or a dict by label, of policies, their names or files, and peers:
            outside optimisers written as `peer(fun, problem, max_evals, seed)`.
        problems: `Problem`s, or names from `objectives.NAMES`, taken at each of `dimensions`.
        runs: Independent runs on each problem. Run r has the same stream under every policy.
        max_evals, evals_per_dimension: The budget of a run; give one of the two.
        tolerance: End a run once it is this close to its problem's optimum.
        history: How many evenly spaced entries of each run's best value to keep.
        checkpoint: A file that keeps each cell as it finishes. An existing file is refused
            unless `resume` is set; then a cell is reused if all that went into it is unchanged.
        progress: Show a progress bar.
        options: `dtype`, `gradient`, `patience`, `equality_tolerance`, `features`, `workers` and
            `devices`, for `minimize_batch`.

    Examples:
        >>> results = sweep(["pso", "topology"], ["rastrigin"], dimensions=[10], max_evals=10_000)
        >>> print(results.table())  # doctest: +SKIP
    """
    if (max_evals is None) == (evals_per_dimension is None):
        raise ValueError("give the budget as either max_evals or evals_per_dimension")
    if resume and checkpoint is None:
        raise ValueError("resume=True needs a checkpoint")
    counts = {"runs": runs, "history": history, "the budget": max_evals or evals_per_dimension}
    for name, count in counts.items():
        if not isinstance(count, int | np.integer) or isinstance(count, bool) or count < 1:
            raise ValueError(f"{name} must be a positive integer, not {count!r}")
    if not isinstance(seed, int | np.integer) or seed < 0:
        raise ValueError(f"seed must be an integer of at least 0, not {seed!r}")
    labelled, tasks = _label(optimizers), _expand(problems, dimensions)
    _check_options(options, tasks, checkpoint)
    if len(labelled) * len(tasks) * int(runs) * int(history) > MAX_HISTORY_ENTRIES:
        raise ValueError(f"a sweep keeps at most {MAX_HISTORY_ENTRIES:,} entries; lower history")
    plans: list[dict[str, Any]] = [
        {
            "runs": int(runs),
            "seed": _seed_for(problem, seed),
            "max_evals": int(max_evals or problem.dimension * (evals_per_dimension or 0)),
            "target": _target_for(problem, tolerance),
            "history": int(history),
        }
        for problem in tasks
    ]
    for problem, plan in zip(tasks, plans, strict=True):
        _check(labelled.values(), problem, plan["max_evals"], options.get("dtype"))

    saved = None if checkpoint is None else Checkpoint(checkpoint, resume)
    keys = _keys(labelled, tasks, plans, options) if saved else [{} for _ in tasks]
    cells = []
    with tqdm(total=len(labelled) * len(tasks), unit="cell", disable=not progress) as bar:
        for problem, plan, key in zip(tasks, plans, keys, strict=True):
            bar.set_description(f"{problem.name} {problem.dimension}-D", refresh=False)
            done = saved.read(key) if saved else {}
            bar.update(len(done))
            missing = {label: each for label, each in labelled.items() if label not in done}
            for finished in _run(missing, problem, plan, options):
                if saved:
                    saved.add({key[label]: measured for label, measured in finished.items()})
                done |= finished
                bar.update(len(finished))
            cells += [_cell(*item, problem, plan, done[item[0]]) for item in labelled.items()]
    return SweepResult(cells)


def _check_options(options: dict[str, Any], problems: list[Problem], checkpoint: Any) -> None:
    if unknown := set(options) - set(_OPTIONS):
        raise TypeError(f"sweep takes no {min(unknown)!r}; its options are {', '.join(_OPTIONS)}")
    for name, jit in _PLACEMENT.items():
        if options.get(name) is not None and all(each.jit != jit for each in problems):
            raise ValueError(f"{name} serves problems with jit={jit}, and there are none")
    if checkpoint is not None and options.get("devices") is not None and jax.process_count() > 1:
        raise ValueError("a sweep over several hosts cannot take a checkpoint; save its result")


def _check(optimizers: Iterable[Any], problem: Problem, max_evals: int, dtype: Any) -> None:
    """Finds bad bounds and settings now, not hours into the sweep."""
    dtype = precision.candidates(dtype, follows_jax=False)[0]
    limits = read_bounds(problem.bounds)
    make_box(limits, problem.integrality, problem.periodic, dtype, problem.x0 is not None)
    for optimizer in optimizers:
        if isinstance(optimizer, Policy):
            optimizer.prepare(problem.dimension, max_evals)


def _run(
    optimizers: dict[str, Any], problem: Problem, plan: dict[str, Any], options: dict[str, Any]
) -> Iterator[dict[str, Runs]]:
    groups: dict[Hashable, dict[str, Policy]] = defaultdict(dict)
    for label, optimizer in optimizers.items():
        if isinstance(optimizer, Policy):
            groups[structure_of(optimizer) if problem.jit else label][label] = optimizer
        else:
            yield {
                label: run_peer(
                    optimizer, problem, **plan, equality_tolerance=options.get("equality_tolerance")
                )
            }
    options = {k: v for k, v in options.items() if _PLACEMENT.get(k, problem.jit) == problem.jit}
    for group in groups.values():
        measured = run_policies(list(group.values()), problem, **plan, **options)
        yield dict(zip(group, measured, strict=True))


def _cell(label: str, optimizer: Any, problem: Problem, plan: dict[str, Any], runs: Runs) -> Cell:
    is_policy = isinstance(optimizer, Policy)
    return Cell(
        optimizer=label,
        problem=problem.name,
        dimension=problem.dimension,
        instance=problem.instance,
        max_evals=plan["max_evals"],
        seed=plan["seed"],
        optimum=problem.optimum,
        settings=settings_of(optimizer) if is_policy else {},
        choices=tuple(optimizer.choices) if is_policy else (),
        runs=runs,
    )


def _keys(
    optimizers: dict[str, Any],
    problems: list[Problem],
    plans: list[dict[str, Any]],
    options: dict[str, Any],
) -> list[dict[str, str]]:
    """For each problem, the checkpoint's key under each label.

    All are taken before anything runs, since an objective may change its own state.
    """
    searching = {name: value for name, value in sorted(options.items()) if name not in _PLACEMENT}
    setting = (version("jaxswarm"), searching)

    def identity(each: Any) -> Any:
        kind: type = type(each)
        return (
            (each, library_code(kind), setting)
            if isinstance(each, Policy)
            else (each, options.get("equality_tolerance"))
        )

    digests = {label: digest(identity(each), with_code=True) for label, each in optimizers.items()}
    return [
        {label: task + each for label, each in digests.items()}
        for task in (digest(pair, with_code=True) for pair in zip(problems, plans, strict=True))
    ]


def _label(optimizers: Any) -> dict[str, Policy | Peer]:
    if isinstance(optimizers, Mapping):
        pairs = [(str(label), each) for label, each in optimizers.items()]
    else:
        pairs = [(_name_of(each), each) for each in _listed("optimizers", optimizers)]
    if not pairs:
        raise ValueError("optimizers is empty")
    _refuse_repeats([label for label, _ in pairs], "pass a dict to give each its own label")
    for label, each in pairs:
        if isinstance(each, type):
            raise TypeError(f"optimiser {label!r} is a class; pass an instance of it")
    return {label: each if callable(each) else resolve_policy(each) for label, each in pairs}


def _name_of(optimizer: Any) -> str:
    if isinstance(optimizer, str | os.PathLike):
        return os.fspath(optimizer)
    return getattr(optimizer, "__name__", type(optimizer).__name__)


def _expand(problems: Any, dimensions: Any) -> list[Problem]:
    entries = _listed("problems", problems)
    if not entries:
        raise ValueError("problems is empty")
    sizes = [] if dimensions is None else _listed("dimensions", dimensions)
    if any(isinstance(entry, str) for entry in entries) != bool(sizes):
        raise ValueError("give dimensions exactly when some problems are given by name")
    expanded = []
    for entry in entries:
        if isinstance(entry, str):
            expanded += [objectives.problem(entry, size) for size in sizes]
        elif isinstance(entry, Problem):
            expanded.append(entry)
        else:
            raise TypeError(f"wrap {entry!r} as objectives.Problem(name, fun, bounds)")
    identities = [(each.name, each.dimension, each.instance) for each in expanded]
    _refuse_repeats(identities, "give each problem its own name, dimension or instance")
    return expanded


def _listed(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list, not {type(values).__name__}")
    return list(values)


def _refuse_repeats(names: Sequence[Hashable], remedy: str) -> None:
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise ValueError(f"{name!r} appears {count} times; {remedy}")


def _target_for(problem: Problem, tolerance: float | None) -> float | None:
    if tolerance is None:
        return None
    if not 0 <= tolerance < math.inf:
        raise ValueError(f"tolerance must be finite and at least 0, not {tolerance}")
    if problem.optimum is None:
        raise ValueError(f"tolerance needs an optimum, and {problem.name!r} states none")
    return float(problem.optimum + tolerance)


def _seed_for(problem: Problem, seed: int) -> int:
    """Problems get independent streams, or one lucky start would count in all of them."""
    entropy = [seed, zlib.crc32(problem.name.encode()), problem.dimension, problem.instance]
    return int(np.random.default_rng(entropy).integers(2**31))
