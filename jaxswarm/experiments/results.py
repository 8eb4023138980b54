"""What a sweep returns: records, statistics, a table and figures."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxswarm.experiments import figures, statistics
from jaxswarm.experiments.cells import Cell, grouped
from jaxswarm.experiments.statistics import Interval
from jaxswarm.experiments.text import as_csv, as_markdown
from jaxswarm.files.storage import write_atomically

if TYPE_CHECKING:
    import pandas
    from matplotlib.figure import Figure

SIGNIFICANCE = 0.05


class SweepResult:
    """The cells of a sweep. `a + b` joins two, such as sweeps made with different options.

    A metric is `"fun"`, the best value; `"error"`, its distance from the optimum; `"score"`, the
    share of 51 targets for the error that were reached; `"nfev"`; or `"seconds"`.
    """

    def __init__(self, cells: Iterable[Cell]) -> None:
        self.cells = tuple(cells)
        for key, group in grouped(self.cells, "optimizer", "problem", "dimension").items():
            if len({cell.instance for cell in group}) < len(group):
                raise ValueError(f"{key} appears twice; give the optimisers different labels")
            if len({(cell.max_evals, cell.runs.history.shape) for cell in group}) > 1:
                raise ValueError(f"the instances of {key} differ in budget, runs or history")

    def __add__(self, other: "SweepResult") -> "SweepResult":
        return SweepResult(self.cells + other.cells)

    def __repr__(self) -> str:
        problems = len(grouped(self.cells, "problem", "dimension"))
        runs = sum(len(cell.runs.fun) for cell in self.cells)
        return f"SweepResult(optimizers={len(self.optimizers)}, problems={problems}, runs={runs})"

    @property
    def optimizers(self) -> list[str]:
        """The labels, in the order given."""
        return list(dict.fromkeys(cell.optimizer for cell in self.cells))

    def select(
        self,
        optimizer: str | Sequence[str] | None = None,
        problem: str | Sequence[str] | None = None,
        dimension: int | Sequence[int] | None = None,
    ) -> "SweepResult":
        """The cells that match; each argument is one value or several."""
        cells: Sequence[Cell] = self.cells
        filters = {"optimizer": optimizer, "problem": problem, "dimension": dimension}
        for name, given in filters.items():
            if given is not None:
                wanted = set(np.atleast_1d(given).tolist())
                cells = [cell for cell in cells if getattr(cell, name) in wanted]
                if absent := wanted - {getattr(cell, name) for cell in cells}:
                    raise ValueError(f"no cell has {name}={min(absent)!r}")
        return SweepResult(cells)

    def values(self, metric: str = "fun") -> np.ndarray:
        """The metric for every run, in the order of `records`."""
        return np.concatenate([cell.values(metric) for cell in self.cells])

    def mean(self, optimizer: str, metric: str = "fun", confidence: float = 0.95) -> Interval:
        """The mean over problems, equally weighted, with Student's t interval."""
        problems = grouped(self.select(optimizer).cells, "problem", "dimension").values()
        strata = [_independent([cell.values(metric) for cell in cells]) for cells in problems]
        return statistics.t_interval(strata, confidence)

    def difference(
        self, first: str, second: str, metric: str = "fun", confidence: float = 0.95
    ) -> Interval:
        """The mean of `first` minus `second`, paired by run on the instances that both ran."""
        problems = grouped(self.select([first, second]).cells, "problem", "dimension").values()
        pairs = (_differences(cells, first, second, metric) for cells in problems)
        strata = [_independent(differences) for differences in pairs if differences]
        if not strata:
            raise ValueError(f"{first!r} and {second!r} have no problem in common")
        return statistics.t_interval(strata, confidence)

    def summary(self, metric: str = "fun", reference: str | None = None) -> list[dict[str, Any]]:
        """A row for each problem, dimension and optimiser, with instances pooled.

        `p` is Wilcoxon's signed-rank test against the reference (the first optimiser unless
        given), Holm-corrected over all the rows; `verdict` judges the row's optimiser at 5%.
        """
        (reference,) = self.select(reference or self.optimizers[0]).optimizers
        rows, tested = [], []
        for (problem, dimension), cells in grouped(self.cells, "problem", "dimension").items():
            by_optimizer = grouped(cells, "optimizer")
            baseline = by_optimizer.get((reference,), [])
            for (label,), own in by_optimizer.items():
                values = np.concatenate([cell.values(metric) for cell in own])
                row = {"problem": problem, "dimension": dimension, "optimizer": label}
                rows.append(row | _describe(values) | {"p": None, "verdict": None})
                if label != reference and (
                    differences := _differences(own + baseline, label, reference, metric)
                ):
                    test = statistics.signed_rank_test(np.concatenate(differences))
                    tested.append((rows[-1], *test))
        adjusted = statistics.holm([p for _, p, _ in tested])
        for (row, _, sign), p in zip(tested, adjusted, strict=True):
            direction = "better" if (sign > 0) == (metric == "score") else "worse"
            row.update(p=float(p), verdict=direction if p < SIGNIFICANCE else "tie")
        return rows

    def table(self, metric: str = "fun", reference: str | None = None) -> str:
        """`summary` as a Markdown table."""
        return as_markdown(self.summary(metric, reference))

    def records(self) -> list[dict[str, Any]]:
        """A dict for each run, with the settings in which the sweep's policies differ."""
        settings = {item for cell in self.cells for item in cell.settings.items()}
        names = [name for name, _ in settings]
        varying = sorted(name for name in set(names) if names.count(name) > 1)
        labels = ("optimizer", "problem", "dimension", "instance", "max_evals", "seed")
        measured = ("fun", "violation", "nfev", "njev", "nit", "seconds")
        records = []
        for cell in self.cells:
            columns = {name: getattr(cell.runs, name) for name in measured}
            if cell.optimum is not None:
                columns |= {metric: cell.values(metric) for metric in ("error", "score")}
            for run in range(len(cell.runs.fun)):
                record = {name: getattr(cell, name) for name in labels} | {"run": run}
                record |= {name: column[run].item() for name, column in columns.items()}
                records.append(
                    record | {n: cell.settings.get(n) for n in varying if n not in record}
                )
        return records

    def to_pandas(self) -> "pandas.DataFrame":
        """`records` as a data frame."""
        import pandas

        return pandas.DataFrame(self.records())

    def to_csv(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write `records`."""
        _write({Path(path): as_csv(self.records()).encode()}, overwrite)

    def save(self, folder: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """Write records.csv, table.md, convergence.png, boxes.png and, with optima, targets.png."""
        files = {
            "records.csv": as_csv(self.records()).encode(),
            "table.md": f"{self.table()}\n".encode(),
            "convergence.png": figures.as_png(self.plot_convergence()),
            "boxes.png": figures.as_png(self.plot_boxes()),
        }
        if all(cell.optimum is not None for cell in self.cells):
            files["targets.png"] = figures.as_png(self.plot_targets())
        _write({Path(folder, name): content for name, content in files.items()}, overwrite)
        if overwrite and "targets.png" not in files:  # It would pass for one of these results.
            Path(folder, "targets.png").unlink(missing_ok=True)

    def plot_convergence(self, by: str = "evaluations") -> "Figure":
        """The median and quartiles by `"evaluations"` or `"iterations"`, a panel a problem."""
        return figures.convergence(self.cells, by)

    def plot_boxes(self) -> "Figure":
        """Box plots of the final errors (or values, without an optimum), a panel a problem."""
        return figures.boxes(self.cells)

    def plot_targets(self) -> "Figure":
        """The share of targets reached over time, a panel a dimension."""
        return figures.targets(self.cells)

    def plot_choices(self, optimizer: str) -> "Figure":
        """How often a policy made each of its choices over time, a panel a problem."""
        return figures.choices(self.select(optimizer).cells)


def _differences(cells: Sequence[Cell], first: str, second: str, metric: str) -> list[np.ndarray]:
    """For each instance of one problem that both ran, the differences run by run."""
    differences = []
    for group in grouped(cells, "instance").values():
        values = {cell.optimizer: cell.values(metric) for cell in group}
        if first in values and second in values:
            common = min(len(values[first]), len(values[second]))
            pair = values[first][:common], values[second][:common]
            differences.append(statistics.paired_differences(*pair))
    return differences


def _independent(instances: list[np.ndarray]) -> np.ndarray:
    """What to resample: the instances' means, since runs on one are alike, or a lone one's runs."""
    return instances[0] if len(instances) == 1 else np.array([runs.mean() for runs in instances])


def _describe(values: np.ndarray) -> dict[str, Any]:
    lower, median, upper = statistics.quantiles(values, (0.25, 0.5, 0.75)).tolist()
    with np.errstate(invalid="ignore", over="ignore"):
        std = float(values.std(ddof=1)) if len(values) > 1 else np.nan
    spread = {"std": std, "median": median, "iqr": upper - lower}
    return {"runs": len(values), "mean": float(values.mean())} | spread


def _write(files: dict[Path, bytes], overwrite: bool) -> None:
    for path in files:
        if path.exists() and not overwrite:
            raise FileExistsError(f"{path} exists; pass overwrite=True to replace it")
    for path, content in files.items():
        write_atomically(path, content)
