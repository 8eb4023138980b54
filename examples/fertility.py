"""Fits a logistic decline to every country's fertility rate, in one call.

The data are the World Bank's births per woman from 1960 onward, as statsmodels ships them.

    python examples/fertility.py [--policy NAME] [--out results/fertility.png]
"""

import argparse
import time
from pathlib import Path

import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import fertility

import jaxswarm

BOUNDS = {"before": (1, 10), "after": (0.5, 8), "midpoint": (1940, 2040), "steepness": (0.01, 1)}
FEWEST_YEARS = 10


def load():
    """The years; the names and rates of the countries with enough data; the names of the rest."""
    table = fertility.load_pandas().data.set_index("Country Name").filter(regex=r"^\d{4}$")
    enough = table.count(axis=1) >= FEWEST_YEARS
    years = table.columns.to_numpy(float)
    return years, list(table.index[enough]), table[enough].to_numpy(), list(table.index[~enough])


def decline(p, years, xp=jnp):
    """Goes from the level `before` to the level `after`, and is halfway at `midpoint`."""
    done = (1 + xp.tanh(p["steepness"] / 2 * (years - p["midpoint"]))) / 2
    return p["before"] + (p["after"] - p["before"]) * done


def loss(p, years, rates, xp=jnp):
    """The mean squared error over the years that have a rate; the others are NaN."""
    known = ~xp.isnan(rates)
    return (xp.where(known, decline(p, years, xp) - rates, 0) ** 2).sum() / known.sum()


def fit(years, rates, **options):
    return jaxswarm.minimize_batch(loss, BOUNDS, args=(years, rates), in_axes=(None, 0), **options)


def plot(years, countries, rates, fitted, shown):
    figure, (curves, cloud) = plt.subplots(1, 2, figsize=(11, 4.2), layout="constrained")
    for row in shown:
        p = {name: values[row] for name, values in fitted.items()}
        (line,) = curves.plot(years, decline(p, years, np), label=countries[row])
        curves.plot(years, rates[row], ".", color=line.get_color(), markersize=3)
    curves.set(xlabel="year", ylabel="births per woman", title="Data and fits", ylim=0)
    curves.legend(frameon=False, fontsize="small", ncols=4, loc="lower center")
    drops = fitted["before"] - fitted["after"]
    dots = cloud.scatter(fitted["midpoint"], drops, c=fitted["after"], s=14)
    cloud.set(xlabel="midpoint of the decline", ylabel="drop in births per woman")
    cloud.set_title(f"All {len(countries)} fits")
    figure.colorbar(dots, label="level after")
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--policy", help="a name or a file, in place of the default")
    parser.add_argument("--out", type=Path, default=Path("results/fertility.png"))
    options = parser.parse_args(arguments)

    years, countries, rates, left_out = load()
    start = time.perf_counter()
    fits = fit(years, rates, policy=options.policy)
    fitted = {name: np.asarray(fits.x[name]) for name in BOUNDS}
    seconds, errors = time.perf_counter() - start, np.sqrt(fits.fun)
    print(f"Fitted {len(countries)} countries in {seconds:.1f} s, compilation included.")
    print(f"The median error is {np.median(errors):.3f} births per woman.\n")

    examples = ["Bangladesh", "Brazil", "China", "India", "Italy", "Kenya", "Korea, Rep."]
    shown = [countries.index(name) for name in examples]
    print(f"{'':12}" + "".join(f"{name:>11}" for name in [*BOUNDS, "error"]))
    for row in shown:
        numbers = [*(values[row] for values in fitted.values()), errors[row]]
        print(f"{countries[row]:12}" + "".join(f"{number:11.2f}" for number in numbers))
    print(f"\nToo little data (under {FEWEST_YEARS} years): {'; '.join(left_out)}.")

    options.out.parent.mkdir(parents=True, exist_ok=True)
    plot(years, countries, rates, fitted, shown).savefig(options.out, dpi=90)
    print(f"Saved {options.out}")


if __name__ == "__main__":
    main()
