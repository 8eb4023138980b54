"""A sweep's figures: a panel for each problem or dimension, and one legend."""

import io
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxswarm.experiments import drawing
from jaxswarm.experiments.cells import Cell, grouped

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_PANELS = 200
MAX_LEGEND_ENTRIES = 40
_CLOCKS = {"evaluations": "history_nfev", "iterations": "history_nit"}


def convergence(cells: Sequence[Cell], by: str) -> "Figure":
    if by not in _CLOCKS:
        raise ValueError(f"by must be 'evaluations' or 'iterations', not {by!r}")
    figure, panels = _panels(cells, "problem", "dimension")
    order = _order(cells)
    for ax, panel in panels:
        metric, drawn = _metric(panel), []
        for (label,), own in grouped(panel, "optimizer").items():
            clock = np.median(np.vstack([getattr(c.runs, _CLOCKS[by]) for c in own]), axis=0)
            curves = _floored(np.vstack([cell.curves(metric) for cell in own]), metric)
            drawn.append(drawing.band(ax, clock, curves, (0.25, 0.75), label, order[label]))
        drawing.fit_scale(ax, np.concatenate(drawn))
        ax.locator_params(axis="x", nbins=5)
        ax.set(xlabel=by, ylabel="error" if metric == "error" else "best value")
    return _with_legend(figure)


def boxes(cells: Sequence[Cell]) -> "Figure":
    figure, panels = _panels(cells, "problem", "dimension")
    order = _order(cells)
    for ax, panel in panels:
        metric, groups = _metric(panel), grouped(panel, "optimizer")
        samples, ticks = [], []
        for (label,), own in groups.items():
            values = _floored(np.concatenate([cell.values(metric) for cell in own]), metric)
            samples.append(values[np.isfinite(values)])
            failed = len(values) - len(samples[-1])
            ticks.append(drawing.literal(label) + (f" ({failed} failed)" if failed else ""))
        drawn = ax.boxplot(
            samples, patch_artist=True, medianprops={"color": "black"}, flierprops={"markersize": 3}
        )
        for box, (label,) in zip(drawn["boxes"], groups, strict=True):
            box.set(facecolor=drawing.style(order[label])["color"], alpha=0.7)
        ax.set_xticks(range(1, len(ticks) + 1), ticks, rotation=30, ha="right")
        ax.grid(alpha=0.3)
        edges = [np.quantile(values, (0.25, 0.75)) for values in samples if len(values)]
        # The boxes decide the scale, or one lucky run would flatten them all.
        if edges and np.max(edges) > drawing.WIDE_RATIO * np.min(edges):
            drawing.fit_scale(ax, np.concatenate(samples))
        ax.set(ylabel="error" if metric == "error" else "best value")
    return figure


def targets(cells: Sequence[Cell]) -> "Figure":
    figure, panels = _panels(sorted(cells, key=lambda cell: cell.dimension), "dimension")
    order = _order(cells)
    for ax, panel in panels:
        for (label,), own in grouped(panel, "optimizer").items():
            clock = np.unique(np.concatenate([cell.runs.history_nfev[0] for cell in own]))
            problems = grouped(own, "problem").values()
            scores = [np.mean([_score_at(c, clock) for c in group], axis=0) for group in problems]
            line: dict[str, Any] = {"label": drawing.literal(label), **drawing.style(order[label])}
            ax.plot(clock / own[0].dimension, np.mean(scores, axis=0), **line)
        ax.set(xscale="log", ylim=(0, 1))
        ax.set(xlabel="evaluations per dimension", ylabel="share of targets reached")
        ax.grid(alpha=0.3)
    return _with_legend(figure)


def choices(cells: Sequence[Cell]) -> "Figure":
    figure, panels = _panels(cells, "problem", "dimension")
    for ax, panel in panels:
        chosen = np.vstack([cell.runs.history_choice for cell in panel])
        drawing.shares(ax, panel[0].runs.history_nfev[0], chosen, panel[0].choices)
        ax.locator_params(axis="x", nbins=5)
    return _with_legend(figure)


def as_png(figure: "Figure") -> bytes:
    """Render the figure and close it."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120)
    drawing.pyplot().close(figure)
    return buffer.getvalue()


def _panels(
    cells: Sequence[Cell], *fields: str
) -> tuple["Figure", list[tuple["Axes", list[Cell]]]]:
    groups = list(grouped(cells, *fields).values())
    if len(groups) > MAX_PANELS:
        raise ValueError(f"a figure has at most {MAX_PANELS} panels; select fewer problems")
    columns = len(groups) if len(groups) <= 3 else math.ceil(math.sqrt(len(groups)))
    rows = math.ceil(len(groups) / columns)
    size = (max(6, 4.2 * columns), 3.2 * rows + 0.7)
    figure = drawing.pyplot().figure(figsize=size, layout="constrained")
    panels = []
    for index, group in enumerate(groups, start=1):
        name = f"{drawing.literal(group[0].problem)}, " if "problem" in fields else ""
        ax = figure.add_subplot(rows, columns, index, title=f"{name}{group[0].dimension}-D")
        panels.append((ax, group))
    return figure, panels


def _with_legend(figure: "Figure") -> "Figure":
    entries = {
        label: handle
        for ax in figure.axes
        for handle, label in zip(*ax.get_legend_handles_labels(), strict=True)
    }
    if len(entries) <= MAX_LEGEND_ENTRIES:
        entry_inches = 0.7 + 0.08 * max(map(len, entries))
        columns = max(1, int(figure.get_figwidth() / entry_inches))
        figure.set_figheight(figure.get_figheight() + 0.22 * (len(entries) // columns))
        place: dict[str, Any] = {"loc": "outside lower center", "ncols": columns, "frameon": False}
        figure.legend(list(entries.values()), list(entries), **place)
    return figure


def _order(cells: Sequence[Cell]) -> dict[str, int]:
    return {label: index for index, (label,) in enumerate(grouped(cells, "optimizer"))}


def _metric(cells: Sequence[Cell]) -> str:
    return "error" if all(cell.optimum is not None for cell in cells) else "fun"


def _floored(values: np.ndarray, metric: str) -> np.ndarray:
    """Rounding can put a value just below its optimum, where a logarithmic axis cannot go."""
    return np.maximum(values, 0) if metric == "error" else values


def _score_at(cell: Cell, clock: np.ndarray) -> np.ndarray:
    scores = np.pad(cell.curves("score").mean(axis=0), (1, 0))
    return scores[np.searchsorted(cell.runs.history_nfev[0], clock, side="right")]
