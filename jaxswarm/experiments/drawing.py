"""Drawing on matplotlib axes, shared by a sweep's figures and `jaxswarm.plot`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxswarm.experiments.statistics import quantiles

if TYPE_CHECKING:
    from matplotlib.axes import Axes

WIDE_RATIO = 20  # Values that span more than this get a logarithmic axis.


def pyplot() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need matplotlib: pip install 'jaxswarm[plot]'") from error
    return pyplot


def literal(text: str) -> str:
    """Text that matplotlib shows as it is: not as mathematics, and not hidden from a legend."""
    return (" " if text.startswith("_") else "") + text.replace("$", r"\$")


def style(index: int) -> dict[str, Any]:
    """A colour and a dash that tell forty lines apart."""
    return {"color": f"C{index % 10}", "linestyle": ("-", "--", ":", "-.")[index // 10 % 4]}


def band(
    ax: "Axes", x: np.ndarray, curves: np.ndarray, levels: Sequence[float], label: str, index: int
) -> np.ndarray:
    """Draw the median of (runs, entries) curves and the band between two quantiles; return all."""
    drawn = quantiles(curves, (levels[0], 0.5, levels[1]))
    low, median, high = np.where(np.isfinite(drawn), drawn, np.nan)
    ax.plot(x, median, label=literal(label), **style(index))
    ax.fill_between(x, low, high, color=style(index)["color"], alpha=0.2, linewidth=0)
    return drawn.ravel()


def fit_scale(ax: "Axes", values: np.ndarray) -> None:
    """Use a logarithmic y axis if the values suit one, with room for exact zeros."""
    values = values[np.isfinite(values)]
    positive = values[values > 0]
    ax.grid(alpha=0.3)
    if not len(positive) or values.min() < 0 or positive.max() < WIDE_RATIO * positive.min():
        return
    if len(positive) == len(values):
        ax.set_yscale("log")
        return
    floor = 10 ** max(np.floor(np.log10(positive.min())), -300)
    decades = np.log10(positive.max()) - np.log10(floor)
    ax.set_yscale("symlog", linthresh=floor, linscale=max(1, decades / 10))
    ax.yaxis.get_major_locator().set_params(numticks=7)  # type: ignore[call-arg]
    ax.set_ylim(-floor / 4, positive.max() * 10 ** (decades / 20))


def shares(ax: "Axes", x: np.ndarray, chosen: np.ndarray, names: Sequence[str]) -> None:
    """Stack the share of runs under each choice; `chosen` is (runs, entries) of indices."""
    if not names:
        raise ValueError("this optimiser makes no discrete choices")
    heights = [np.mean(chosen == index, axis=0) for index in range(len(names))]
    # An entry describes the stretch of evaluations that ends at it.
    padded = np.pad(heights, ((0, 0), (1, 0)), mode="edge")
    # matplotlib's cycle has ten colours, so hatching tells later choices from the first.
    hatches = ["//" * (index // 10) for index in range(len(names))]
    labels = [literal(name) for name in names]
    ax.stackplot(np.pad(x, (1, 0)), padded, labels=labels, hatch=hatches, step="pre")
    ax.set(xlabel="evaluations", ylabel="share of runs", xlim=(0, x[-1]), ylim=(0, 1))
