"""Pictures of searches. They need matplotlib: `pip install 'jaxswarm[plot]'`."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from jaxswarm.experiments import drawing
from jaxswarm.files.policies import resolve_policy
from jaxswarm.fitting import bands
from jaxswarm.fitting.fit import Fit
from jaxswarm.problem.bounds import read_bounds
from jaxswarm.problem.layout import named_entries
from jaxswarm.running import asktell
from jaxswarm.running.job import make_job
from jaxswarm.running.options import Options
from jaxswarm.running.records import Evaluations
from jaxswarm.running.result import Result

if TYPE_CHECKING:
    from matplotlib.animation import FuncAnimation
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_DRAWN_EVALS, MAX_PANELS = 1_000_000, 60
_RESOLUTION = 150


def convergence(
    results: Result | Mapping[str, Result],
    *,
    optimum: float | None = None,
    quantiles: tuple[float, float] = (0.25, 0.75),
    ax: "Axes | None" = None,
) -> "Axes":
    """The best value over time; for a batch, its median and a band between two quantiles.

    Args:
        results: A result made with `history=True`, or a dict of them by label.
        optimum: If given, the plot shows the distance from it.
    """
    if len(quantiles) != 2 or not 0 <= quantiles[0] < quantiles[1] <= 1:
        raise ValueError(f"quantiles must be two rising numbers from 0 to 1, not {quantiles}")
    labelled = results if isinstance(results, Mapping) else {"": results}
    histories = {str(label): _history(result) for label, result in labelled.items()}
    if not histories:
        raise ValueError("results is empty")
    ax, drawn = _axes(ax), []
    for index, (label, (nfev, best, _)) in enumerate(histories.items()):
        curves = best if optimum is None else np.maximum(best - optimum, 0)
        drawn.append(drawing.band(ax, nfev, curves, quantiles, label, index))
    drawing.fit_scale(ax, np.concatenate(drawn))
    ax.set(xlabel="evaluations", ylabel="best value" if optimum is None else "error")
    if any(histories):
        ax.legend()
    return ax


def choices(result: Result, policy: Any = None, *, ax: "Axes | None" = None) -> "Axes":
    """What the policy chose over time; for a batch, the share of searches under each choice.

    Args:
        result: A result made with `history=True`.
        policy: The `policy=` of that search, which names the choices.
    """
    nfev, _, chosen = _history(result)
    names = resolve_policy(policy).choices
    if chosen.max() >= len(names) or chosen.max() < 0:
        raise ValueError("policy must be the one that made this result, and one that makes choices")
    ax = _axes(ax)
    drawing.shares(ax, nfev, chosen, names)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    return ax


def swarm(
    fun: Callable[..., Any],
    bounds: Any,
    *,
    args: tuple[Any, ...] = (),
    jit: bool = True,
    max_evals: int = 1_000,
    ax: "Axes | None" = None,
    **options: Any,
) -> "Axes":
    """Run a search in two variables and draw every point that it tried over `fun`'s contours.

    `options` go to `init`: `policy`, `seed` and so on. The contours cost 22,500 evaluations.
    """
    ax, show, n_steps = _scene(fun, bounds, args, jit, ax, max_evals, options)
    show(n_steps - 1)
    return ax


def animation(
    fun: Callable[..., Any],
    bounds: Any,
    *,
    args: tuple[Any, ...] = (),
    jit: bool = True,
    max_evals: int = 1_000,
    ax: "Axes | None" = None,
    **options: Any,
) -> "FuncAnimation":
    """`swarm` with a frame for each step; keep it with `.save("swarm.gif", writer="pillow")`."""
    ax, show, n_steps = _scene(fun, bounds, args, jit, ax, max_evals, options)
    from matplotlib.animation import FuncAnimation

    return FuncAnimation(ax.get_figure(root=True), show, n_steps, interval=120)  # type: ignore[arg-type]


def fit(
    fit: Fit,
    model: Callable[..., Any],
    t: Any,
    y: Any,
    *,
    sigma: Any = None,
    row: Any = None,
    args: tuple[Any, ...] = (),
    level: float = 0.95,
    ax: "Axes | None" = None,
) -> "Axes":
    """The readings, the fitted curve with its confidence band, and the residuals underneath.

    `model`, `t`, `y`, `sigma` and `args` are as `curve_fit` had them. `row` picks a fit of a batch.
    """
    curve = bands.curve_of(fit, model, t, y, sigma, row, args, level)
    ax = _axes(ax)
    colour = ax.plot(curve.grid, curve.values, label="fit")[0].get_color()
    ax.fill_between(
        curve.grid, *curve.band, color=colour, alpha=0.25, linewidth=0, label=f"{level:.0%} band"
    )
    ax.errorbar(
        curve.t, curve.y, curve.sigma, fmt=".", color="black", elinewidth=0.6, label="readings"
    )
    ax.tick_params(labelbottom=False)
    ax.legend()
    below = ax.inset_axes((0, -0.33, 1, 0.28), sharex=ax)
    below.axhline(0, color=colour)
    below.errorbar(curve.t, curve.residuals, curve.sigma, fmt=".", color="black", elinewidth=0.6)
    below.set_ylabel("residual")
    return ax


def trials(result: Result, *, ax: "Axes | None" = None) -> "Axes":
    """Each evaluation's value in order, with the best feasible one so far. Needs `record=True`."""
    record, ax = _record(result), _axes(ax)
    order = np.arange(1, len(record) + 1)
    _scatter(ax, order, record)
    best = np.fmin.accumulate(
        np.where((record.violation == 0) & np.isfinite(record.fun), record.fun, np.nan)
    )
    ax.step(order, best, where="post", color="C3", label="best so far")
    ax.set(xlabel="evaluation", ylabel="value")
    ax.legend()
    return ax


def variables(result: Result, *, columns: int = 4) -> "Figure":
    """The value against each variable, a panel each. Needs `record=True`."""
    record = _record(result)
    named = named_entries(record.x, 1)
    if len(named) > MAX_PANELS:
        raise ValueError(f"at most {MAX_PANELS} variables are drawn, not {len(named)}")
    shape = -(-len(named) // columns), min(len(named), columns)
    figure, axes = drawing.pyplot().subplots(
        *shape,
        figsize=(3 * shape[1], 2.8 * shape[0]),
        sharey=True,
        squeeze=False,
        layout="constrained",
    )
    for ax, (name, values) in zip(axes.flat, named.items(), strict=False):
        labelled = values.dtype.kind not in "iuf"
        places = np.array([drawing.literal(str(value)) for value in values]) if labelled else values
        _scatter(ax, places, record)
        if not labelled and values.min() > 0 and np.median(values) < values.max() / 30:
            ax.set_xscale("log")
        ax.set_xlabel(drawing.literal(name))
    for ax in axes.flat[len(named) :]:
        ax.remove()
    axes[0, 0].set_ylabel("value")
    return figure


def _record(result: Result) -> Evaluations:
    record = getattr(result, "evaluations", None)
    if record is None or np.ndim(record.fun) != 1:
        raise ValueError("this needs the result of one search with record=True")
    return record


def _scatter(ax: "Axes", places: np.ndarray, record: Evaluations) -> None:
    """Later points are darker, infeasible ones are hollow, and failures stand along the top."""
    finite, order = np.isfinite(record.fun), np.arange(len(record))
    good, bad = finite & (record.violation == 0), finite & (record.violation != 0)
    ax.scatter(places[good], record.fun[good], 14, order[good], cmap="Blues", vmin=-len(order) / 2)
    if bad.any():
        ax.plot(
            places[bad],
            record.fun[bad],
            "o",
            color="grey",
            fillstyle="none",
            markersize=3,
            label="infeasible",
        )
    if not finite.all():
        ax.plot(
            places[~finite],
            np.ones((~finite).sum()),
            "x",
            color="black",
            clip_on=False,
            transform=ax.get_xaxis_transform(),
            label="failed",
        )
    if finite.any():
        drawing.fit_scale(ax, record.fun[finite])


class _Step(NamedTuple):
    points: np.ndarray
    best: Result


def _scene(
    fun: Callable[..., Any],
    bounds: Any,
    args: tuple[Any, ...],
    jit: bool,
    ax: "Axes | None",
    max_evals: int,
    options: dict[str, Any],
) -> tuple["Axes", Callable[[int], None], int]:
    """Axes with contours, a function that shows one step of the search there, and their number."""
    layout, lower, upper, *_ = read_bounds(bounds)
    if layout.dimension != 2 or np.any(lower == upper):
        raise ValueError("a swarm is drawn for exactly two variables, both free to move")
    if max_evals > MAX_DRAWN_EVALS:
        raise ValueError(f"max_evals of a drawn search is at most {MAX_DRAWN_EVALS:,}")

    job = make_job(
        fun, bounds, Options(args=args, jit=jit, dtype=options.get("dtype"), policy="pso")
    )

    def evaluate(points: np.ndarray) -> np.ndarray:
        with job.running():
            return np.asarray(job.evaluate(points.T.astype(job.setup.box.dtype)).value, float)

    steps, state = [], asktell.init(bounds, max_evals=max_evals, **options)
    while not state.done:
        asked, state = asktell.ask(state)
        points = layout.flatten_points(asked, "points")
        state = asktell.tell(state, evaluate(points))
        steps.append(_Step(points, asktell.result(state)))

    ax = _axes(ax)
    _contours(ax, evaluate, lower, upper)
    ax.set(xlabel=drawing.literal(layout.describe(0)), ylabel=drawing.literal(layout.describe(1)))
    earlier = ax.scatter([], [], s=5, color="black", alpha=0.35, linewidths=0, label="earlier")
    marks: dict[str, Any] = {"edgecolors": "black", "linewidths": 0.5, "clip_on": False}
    latest = ax.scatter([], [], s=26, color="C1", label="latest", **marks)
    best = ax.scatter([], [], s=130, color="C3", marker="*", label="best", **marks)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)

    def show(index: int) -> None:
        points, result = steps[index]
        earlier.set_offsets(np.vstack([step.points for step in steps[: index + 1]]))
        latest.set_offsets(points)
        best.set_offsets(layout.flatten_points(result.x, "x"))
        ax.set_title(f"{int(result.nfev):,} evaluations, best {float(result.fun):.4g}")

    return ax, show, len(steps)


def _contours(
    ax: "Axes", evaluate: Callable[[np.ndarray], np.ndarray], lower: np.ndarray, upper: np.ndarray
) -> None:
    x, y = np.meshgrid(*np.linspace(lower, upper, _RESOLUTION).T)
    values = evaluate(np.column_stack([x.ravel(), y.ravel()])).reshape(x.shape)
    # Shading by rank shows the shape of any function, whatever its range.
    finite = np.sort(values[np.isfinite(values)])
    ranks = np.ma.array(np.searchsorted(finite, values), mask=~np.isfinite(values))
    levels = np.linspace(0, 1, 15) * max(len(finite), 1)
    ax.contourf(x, y, ranks, levels, cmap="Blues_r", alpha=0.75)
    ax.set(xlim=(lower[0], upper[0]), ylim=(lower[1], upper[1]))


def _history(result: Result) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The evaluations at each entry, and each search's best value and choice by then."""
    if not isinstance(result, Result):
        raise TypeError(f"expected a Result, not {type(result).__name__}")
    if result.timeline is None:
        raise ValueError("this result has no history; search with history=True")
    fields = (result.timeline.nfev, result.history, result.timeline.choice)
    nfev, best, chosen = (np.asarray(field).reshape(-1, field.shape[-1]) for field in fields)
    return nfev[0], best.astype(float), chosen


def _axes(ax: "Axes | None") -> "Axes":
    return drawing.pyplot().subplots(layout="constrained")[1] if ax is None else ax
