"""Fills the docs' tables, and draws the README's picture, from the files in `results/`.

A table goes between `<!-- results: NAME -->` and `<!-- end -->`.
"""

import json
import re
from pathlib import Path

from matplotlib.figure import Figure

from jaxswarm.experiments.text import as_markdown

ROOT = Path(__file__).parents[1]
PLACE = re.compile(r"(<!-- results: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
EQUAL = "ours, as the peers"
OUR_COLOUR, THEIR_COLOUR = "#1f5fa8", "#b5b5b5"


def record(name):
    return json.loads((ROOT / "benchmarks" / "results" / f"{name}.json").read_text())


def table(name):
    found = record(name)
    rows = [
        {key: f"{value:,}" if type(value) is int else value for key, value in row.items()}
        for row in found["rows"]
    ]
    source = f"From `{found['command']}`, on {found['machine']}."
    return f"\n**{found['title']}.**\n\n{as_markdown(rows)}\n\n{source}\n\n"


def filled(text):
    return PLACE.sub(lambda place: place[1] + table(place[2]) + place[3], text)


def row(name, **wanted):
    """The last row that has these values."""
    return [each for each in record(name)["rows"] if wanted.items() <= each.items()][-1]


def best(found, peers):
    peer = max(peers, key=found.get)
    return {"jaxswarm": found["ours"], peer: found[peer]}


def by_optimiser(name, column):
    return {each["optimiser"]: each[column] for each in record(name)["rows"]}


def contests():
    """Each panel's title, its measure, and our figure beside the best specialist's."""
    fits = [row("fits-regressions", model="all", box=box) for box in ("tenfold", "decades")]
    fits = {key: sum(each[key] for each in fits) / 2 for key in (EQUAL, "SciPy", "lmfit")}
    fits["ours"] = fits[EQUAL]
    yield "Hard regressions", "share solved", best(fits, ["SciPy", "lmfit"])
    published = record("constraints-published")["rows"][-2]
    yield "Constrained problems", "share solved", best(published, ["SLSQP", "evolution"])
    yield "Noise", "decades below the noise", best(row("simulators-noise"), ["pycma"])
    small = row("bbob-small", **{"evaluations a variable": 20, "variables": 5})
    peers = ["COBYQA", "lq-CMA-ES", "Optuna", "PyBADS"]
    yield "100 evaluations in 5-D", "BBOB score", best(small, peers)
    tasks = [each for each in record("simulators-tuning")["rows"] if "ours" in each]
    errors = {"jaxswarm": sum(t["ours"] / t["Optuna"] for t in tasks) / len(tasks), "Optuna": 1}
    yield "Tuning scikit-learn", "relative error (less wins)", errors
    general = row("bbob-scores", variables=10)
    peers = ["pycma", "L-SHADE", "dual annealing"]
    yield "10,000 evaluations in 10-D", "BBOB score", best(general, peers)
    classics = by_optimiser("minima-classics", "median evaluations")
    yield "Classical functions", "evaluations (fewer wins)", best(classics, ["dual annealing"])
    speed = row("fits-speed", model="damped cosines")["times as fast"]
    yield "Many fits on a CPU", "relative speed", {"jaxswarm": speed, "optimistix": 1}
    crowd = row("speed-crowds-gpu")
    speeds = {"jaxswarm": crowd["default"], "evosax": crowd["evosax's CMA-ES"]}
    yield "Batches on a GPU", "million evaluations/s", speeds


def picture():
    figure = Figure((12.5, 5.6), layout="constrained")
    figure.get_layout_engine().set(hspace=0.12, wspace=0.06)
    for ax, (title, measure, bars) in zip(figure.subplots(3, 3).flat, contests(), strict=True):
        drawn = ax.barh(list(bars), list(bars.values()), color=[OUR_COLOUR, THEIR_COLOUR])
        ax.bar_label(drawn, fmt="%.3g", padding=3)
        ax.set_title(title, loc="left", fontsize=11, fontweight="bold")
        ax.set(xlabel=measure, xticks=[], xlim=(0, 1.3 * max(bars.values())), ylim=(1.6, -0.6))
        ax.tick_params(length=0)
        ax.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


if __name__ == "__main__":
    for page in (ROOT / "docs").glob("*.md"):
        page.write_text(filled(page.read_text()))
    picture().savefig(ROOT / "docs" / "images" / "specialists.png", dpi=80, bbox_inches="tight")
