"""Fits a logistic decline to every country's fertility rate, in one call.

The data are the World Bank's births per woman from 1960 onward, as statsmodels ships them.

    python examples/fertility.py [--policy NAME] [--out results/fertility.png]
"""

import argparse
import time
from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
from statsmodels.datasets import fertility

import jaxswarm

BOUNDS = {"before": (1, 10), "after": (0.5, 8), "midpoint": (1940, 2040), "steepness": (0.01, 1)}


def load():
    """The years, and a table of rates with a row for each country. Missing ones are NaN."""
    table = fertility.load_pandas().data.set_index("Country Name").filter(regex=r"^\d{4}$")
    return table.columns.to_numpy(float), table


def decline(years, before, after, midpoint, steepness):
    """Goes from the level `before` to the level `after`, and is halfway at `midpoint`."""
    return before + (after - before) * (1 + jnp.tanh(steepness / 2 * (years - midpoint))) / 2


def plot(years, rates, fits, shown):
    figure, (curves, cloud) = plt.subplots(1, 2, figsize=(11, 5), layout="constrained")
    jaxswarm.plot.fit(fits, decline, years, rates, row=rates.index.get_loc(shown), ax=curves)
    curves.set(ylabel="births per woman", title=f"{shown}, with its 95% band")
    x, errors = fits.x, fits.stderr
    clear = (errors["midpoint"] < 5) & (errors["after"] < 1)
    cloud.errorbar(
        x["midpoint"][clear],
        x["after"][clear],
        errors["after"][clear],
        errors["midpoint"][clear],
        ".",
        elinewidth=0.6,
    )
    cloud.set(xlabel="midpoint of the decline", ylabel="births per woman after it")
    cloud.set_title(f"The {clear.sum()} clear declines, with their standard errors")
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--policy", help="a name or a file, in place of the default")
    parser.add_argument("--out", type=Path, default=Path("results/fertility.png"))
    options = parser.parse_args(arguments)

    years, rates = load()
    start = time.perf_counter()
    fits = jaxswarm.curve_fit(decline, years, rates, BOUNDS, policy=options.policy)
    seconds, table = time.perf_counter() - start, fits.to_pandas()
    print(f"Fitted {fits.success.sum()} countries in {seconds:.1f} s, compilation included.\n")

    print(f"{'':12}" + "".join(f"{name:>19}" for name in BOUNDS))
    for country in ("Bangladesh", "Brazil", "China", "India", "Italy", "Kenya", "Korea, Rep."):
        fit = table.loc[country]
        cells = (
            f"{fit[name]:.2f} +- {fit[f'{name}_stderr']:.2f}{'*' * int(fit[f'{name}_on_limit'])}"
            for name in BOUNDS
        )
        print(f"{country:12}" + "".join(f"{cell:>19}" for cell in cells))
    print("* is on a limit of its bounds.")
    print(f"\nToo little data: {'; '.join(table.index[~fits.success])}.")

    options.out.parent.mkdir(parents=True, exist_ok=True)
    plot(years, rates, fits, "Kenya").savefig(options.out, dpi=90)
    print(f"Saved {options.out}")


if __name__ == "__main__":
    main()
