"""The `jaxswarm` command. Each subcommand imports what it needs, to keep `--help` quick."""

import contextlib
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

app = typer.Typer(
    help="Global optimisation with particle swarms that learn.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_PAPER_FUNCTIONS = ["sphere", "rosenbrock", "ackley", "griewank", "rastrigin"]
_RESULT_FILES = ("records.csv", "table.md", "convergence.png", "boxes.png", "targets.png")
_FUNCTION_HELP = (
    "A built-in name, such as rastrigin or shifted_rotated_ackley, or module:name for a function "
    "or Problem of your own."
)
Functions = Annotated[
    list[str] | None,
    Option(
        "--function",
        "-f",
        metavar="NAME",
        help=f"{_FUNCTION_HELP} Repeatable; by default the five classics.",
    ),
]
Bounds = Annotated[
    tuple[float, float] | None,
    Option(metavar="LOW HIGH", help="The range of every variable. Your own function needs it."),
]
Runs = Annotated[int, Option(min=1, help="Independent searches of each problem.")]
Seed = Annotated[int, Option(min=0, help="The same seed gives the same results.")]
Jit = Annotated[bool, Option(help="With --no-jit, your function is called with NumPy arrays.")]
X64 = Annotated[bool, Option("--float64/--float32", help="The precision of the searches.")]
Resume = Annotated[bool, Option("--resume", help="Continue after an interruption.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what --out already holds.")]


@app.command()
def run(
    context: typer.Context,
    file: Annotated[Path, Argument(help="An XML experiment file.")],
    function: Functions = None,
    optimizer: Annotated[str | None, Option(help="aio or pso, whatever the file says.")] = None,
    bounds: Bounds = None,
    jit: Jit = True,
    runs: Runs = 5,
    seed: Seed = 0,
    x64: X64 = True,
    out: Annotated[Path | None, Option(help="A folder for records, table and plots.")] = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Run PSO or AIO from an XML experiment file.

    Example: jaxswarm run examples/aio.xml --function rastrigin
    """
    import jax

    from jaxswarm.experiments.experiment_file import read_experiment

    context.with_resource(jax.enable_x64(x64))
    experiment = read_experiment(file, optimizer)
    problems = _problems(function or _PAPER_FUNCTIONS, [experiment.dimension], bounds, jit)
    label, budget = type(experiment.policy).__name__, experiment.max_evals
    _note(f"{label}: {budget:,} evaluations a run")
    options = {"runs": runs, "seed": seed, "max_evals": budget, "dtype": _dtype(x64)}
    _sweep({label: experiment.policy}, problems, options, out, resume, overwrite)


@app.command()
def bench(
    context: typer.Context,
    out: Annotated[Path, Option(help="A folder for the records, table and plots.")],
    policy: Annotated[
        list[str] | None,
        Option(
            "--policy",
            "-p",
            metavar="NAME",
            help="A shipped name, a policy file, or module:name for a policy or peer of your own. "
            "Repeatable; by default all that ship. The others are tested against the first.",
        ),
    ] = None,
    function: Functions = None,
    dimension: Annotated[
        list[int] | None,
        Option("--dimension", "-d", metavar="N", min=1, help="Repeatable; by default 10."),
    ] = None,
    bounds: Bounds = None,
    jit: Jit = True,
    max_evals: Annotated[
        int | None, Option(min=1, help="The budget of a run; by default 1,000 a variable.")
    ] = None,
    runs: Runs = 25,
    seed: Seed = 0,
    x64: X64 = True,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Compare policies on functions, at equal evaluations.

    Example: jaxswarm bench -p pso -p aio -f rastrigin -d 10 -d 30 --out results/first
    """
    import jax

    context.with_resource(jax.enable_x64(x64))
    policies = {name: _imported(name) for name in policy or _shipped()}
    problems = _problems(function or _PAPER_FUNCTIONS, dimension or [10], bounds, jit)
    budget = {"max_evals": max_evals} if max_evals else {"evals_per_dimension": 1000}
    options = {"runs": runs, "seed": seed, "dtype": _dtype(x64)} | budget
    _sweep(policies, problems, options, out, resume, overwrite)


@app.command()
def train(
    name: Annotated[str, Argument(help="The shipped policy whose recipe to follow.")],
    out: Annotated[Path, Option(help="The policy file to write, such as mine.safetensors.")],
    function: Annotated[
        str | None, Option("--function", "-f", help=f"Train on this instead. {_FUNCTION_HELP}")
    ] = None,
    dimension: Annotated[
        int | None, Option("--dimension", "-d", min=1, help="Of --function; by default 10.")
    ] = None,
    bounds: Bounds = None,
    max_evals: Annotated[
        int | None, Option(min=1, help="The budget of each search of --function.")
    ] = None,
    start: Annotated[
        str | None, Option(help="A shipped name or a file, whose weights to start from.")
    ] = None,
    iterations: Annotated[int | None, Option(min=1, help="By default the recipe's.")] = None,
    seed: Annotated[int | None, Option(min=0, help="By default 0.")] = None,
    log: Annotated[Path | None, Option(help="A new CSV file, for a row an iteration.")] = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
) -> None:
    """Train a policy by its shipped recipe, or on one function.

    Example: jaxswarm train topology --out topology.safetensors
    """
    import jaxswarm
    from jaxswarm.learning.recipes import RECIPES

    if name not in RECIPES:
        raise ValueError(f"there is no recipe {name!r}; choose from {', '.join(RECIPES)}")
    recipe = dict(RECIPES[name])
    if function is not None:
        (problem,) = _problems([function], [dimension or 10], bounds, jit=True)
        kept = recipe.keys() & {"policy", "ppo", "iterations", "rollouts"}
        recipe = {key: recipe[key] for key in kept} | problem.keywords
        recipe |= {"fun": problem.fun, "bounds": problem.bounds, "optimum": problem.optimum}
        if not recipe.pop("jit"):
            raise ValueError(f"training needs a function that JAX can trace, unlike {function}")
    elif dimension or bounds or max_evals:
        raise ValueError("--dimension, --bounds and --max-evals need --function")
    changes: dict[str, Any] = {"iterations": iterations, "seed": seed, "max_evals": max_evals}
    if start is not None:
        changes["policy"] = jaxswarm.load_policy(start)
        if type(changes["policy"]) is not type(recipe["policy"]):
            raise ValueError(f"--start {start} is not the kind of policy that {name} trains")
    recipe |= {key: value for key, value in changes.items() if value is not None}
    if log is not None and log.resolve() == out.resolve():
        raise ValueError("--log and --out are the same file")

    checkpoint = Path(f"{out}.checkpoint")
    with _resumable(checkpoint, [out], resume, overwrite):
        training = jaxswarm.train(
            **recipe, checkpoint=checkpoint, resume=resume, log=log, progress=True
        )
        jaxswarm.save_policy(training.policy, out)
    _note(f"Wrote {out}")


@app.command()
def check(
    policy: Annotated[
        list[str] | None,
        Option(
            "--policy",
            "-p",
            metavar="NAME",
            help="A name or a file. Repeatable; by default all that ship.",
        ),
    ] = None,
    runs: Annotated[int, Option(min=20, help="Searches a policy. A GPU needs many.")] = 512,
) -> None:
    """Compare the active JAX backend with the CPU, and time it.

    The exit status is 1 if they disagree.
    """
    import jax
    from tqdm import tqdm

    from jaxswarm.experiments import selfcheck
    from jaxswarm.experiments.text import as_markdown
    from jaxswarm.problem.precision import host_device

    devices = jax.local_devices()[0], host_device()
    typer.echo(f"JAX {jax.__version__} on {devices[0].platform} ({devices[0].device_kind})")
    if devices[0] == devices[1]:
        typer.echo(f"JAX has only {devices[0].platform}, so that is compared with itself.")
    streams = selfcheck.streams_agree(*devices)
    typer.echo(f"The random streams {'agree' if streams else 'DISAGREE'}.")
    rows = []
    for name in tqdm(policy or _shipped(), unit="policy"):
        samples = (selfcheck.sample(name, device, runs) for device in devices)
        rows.append({"policy": name} | selfcheck.compare(*samples))
    typer.echo(as_markdown(rows))
    if not (streams and all(row["agrees"] for row in rows)):
        _note("Error: this backend disagrees with the CPU. JAX_PLATFORMS=cpu avoids it.")
        raise typer.Exit(1)


def main() -> None:
    """Runs the command line. With JAXSWARM_TRACEBACK=1, errors keep their tracebacks."""
    try:
        app(prog_name="jaxswarm")
    except Exception as error:
        if os.environ.get("JAXSWARM_TRACEBACK") == "1":
            raise
        if isinstance(error, ValueError | TypeError | OSError | ImportError):
            _note(f"Error: {error}".replace("jit=False", "--no-jit"))
        else:
            _note(f"Error: {type(error).__name__}: {error}\nJAXSWARM_TRACEBACK=1 shows where.")
        sys.exit(1)


def _note(text: str) -> None:
    typer.echo(text, err=True)


def _dtype(x64: bool) -> str | None:
    return None if x64 else "float32"


def _shipped() -> list[str]:
    from jaxswarm.policies import TRAINED, UNTRAINED

    return [*UNTRAINED, *TRAINED]


def _imported(name: str) -> Any:
    """What `module:name` refers to. Any other text is returned as it is."""
    if not re.fullmatch(r"[\w.]+:[\w.]+", name) or Path(name).is_file():
        return name
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())  # As `python -m` does, and a console script does not.
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError) as error:
        raise ValueError(f"cannot import {name}: {error}") from error


def _problems(names: list[str], dimensions: list[int], bounds: Any, jit: bool) -> list[Any]:
    from jaxswarm import objectives
    from jaxswarm.running.job import Options, make_job

    problems = []
    for name in names:
        found = _imported(name)
        if isinstance(found, objectives.Problem):
            problems.append(found)
        elif isinstance(found, str):
            problems += [objectives.problem(name, size, box=bounds) for size in dimensions]
        elif bounds is None:
            raise ValueError(f"{name} needs --bounds LOW HIGH")
        else:
            problems += [objectives.Problem(name, found, [bounds] * n, jit=jit) for n in dimensions]
    for problem in problems:  # A faulty objective fails here, before there is a checkpoint.
        make_job(problem.fun, problem.bounds, Options(policy="pso", **problem.keywords))
    return problems


@contextlib.contextmanager
def _resumable(
    checkpoint: Path, outputs: Iterable[Path], resume: bool, overwrite: bool
) -> Iterator[None]:
    """Refuses to replace anything unasked. The checkpoint lasts until the outputs are written."""
    for path in outputs:
        if path.is_dir():
            raise IsADirectoryError(f"{path} is a folder, where a file is to be written")
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists; add --overwrite, or give another --out")
    if checkpoint.exists() and not resume:
        raise FileExistsError(f"{checkpoint} holds unfinished work; add --resume, or delete it")
    try:
        yield
    except KeyboardInterrupt:
        _note("Interrupted. Add --resume to the same command to continue.")
        raise
    checkpoint.unlink()


def _sweep(
    policies: dict[str, Any],
    problems: list[Any],
    options: dict[str, Any],
    out: Path | None,
    resume: bool,
    overwrite: bool,
) -> None:
    from jaxswarm.experiments.sweep import sweep

    def measure(**saving: Any) -> Any:
        results = sweep(policies, problems, progress=True, **options, **saving)
        typer.echo(results.table())
        return results

    if out is None:
        if resume or overwrite:
            raise ValueError("--resume and --overwrite need --out")
        measure()
        return
    checkpoint = out / "checkpoint.sqlite"
    with _resumable(checkpoint, (out / name for name in _RESULT_FILES), resume, overwrite):
        results = measure(checkpoint=checkpoint, resume=resume)
        if importlib.util.find_spec("matplotlib"):
            results.save(out, overwrite=overwrite)
        else:
            for name in _RESULT_FILES:  # Old plots would pass for these results.
                (out / name).unlink(missing_ok=True)
            results.to_csv(out / "records.csv")
            (out / "table.md").write_text(f"{results.table()}\n", encoding="utf-8")
            _note("Plots need matplotlib: pip install 'jaxswarm[plot]'")
    _note(f"Wrote {out}")
