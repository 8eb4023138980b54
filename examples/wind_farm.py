"""Places the 16 turbines of IEA Wind Task 37's first case study for the most energy.

The wake model, turbine and wind rose are those of Baker et al. (2019), "Best practices for wake
model and optimization algorithm selection in wind farm layout optimization".

    python examples/wind_farm.py [--max-evals 32000] [--out results/wind_farm.png]
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np

import jaxswarm

RADII = {16: 1300.0, 36: 2000.0, 64: 3000.0}  # Of the site in metres, by the number of turbines.
DIAMETER, RATED_MEGAWATTS, THRUST, WAKE_GROWTH = 130.0, 3.35, 8 / 9, 0.0324555
CUT_IN, WIND_SPEED = 4.0, 9.8  # The wind always blows at the rated speed.
# How often it comes from each of 16 directions, clockwise from the north.
ROSE = np.array([25, 24, 29, 36, 63, 65, 100, 122, 63, 38, 39, 83, 213, 46, 32, 22]) / 1000
BEARINGS = np.linspace(0, 2 * np.pi, len(ROSE), endpoint=False)[:, None, None]


def energy(layout):
    """Megawatt hours a year, for rows of (east, north). Wakes are Gaussian, and add in squares."""
    east, north = (layout[:, None] - layout).transpose(2, 0, 1)
    down = -east * np.sin(BEARINGS) - north * np.cos(BEARINGS)
    across = east * np.cos(BEARINGS) - north * np.sin(BEARINGS)
    width = WAKE_GROWTH * jnp.maximum(down, 0) + DIAMETER / 8**0.5
    depth = 1 - jnp.sqrt(1 - THRUST / (8 * (width / DIAMETER) ** 2))
    squares = jnp.where(down > 0, depth**2 * jnp.exp(-((across / width) ** 2)), 0)
    speed = WIND_SPEED * (1 - jnp.sqrt(squares.sum(-1) + 1e-30))
    power = RATED_MEGAWATTS * (jnp.maximum(speed - CUT_IN, 0) / (WIND_SPEED - CUT_IN)) ** 3
    return 8760 * (ROSE * power.sum(-1)).sum()


def rules(layout):
    """Each turbine lies on the site, and two diameters from every other."""
    one, other = np.triu_indices(len(layout), 1)
    return {
        "boundary": (layout**2).sum(-1) - RADII[len(layout)] ** 2,
        "spacing": (2 * DIAMETER) ** 2 - ((layout[one] - layout[other]) ** 2).sum(-1),
    }


def site(turbines=16):
    corner = np.full((turbines, 2), RADII[turbines])
    return jaxswarm.Bounds(-corner, corner)


def rings():
    """The case study's own layout: one turbine in the middle, and rings of 5 and 10."""
    turns = np.r_[0, np.arange(5) / 5, np.arange(10) / 10]
    spots = np.repeat([0, 650, 1300], [1, 5, 10]) * np.exp(2j * np.pi * turns)
    return np.column_stack([spots.real, spots.imag])


def plot(layouts):
    figure, axes = plt.subplots(
        1, len(layouts), figsize=(9, 4.6), layout="constrained", sharey=True
    )
    for ax, (name, layout) in zip(axes, layouts.items(), strict=True):
        ax.add_patch(plt.Circle((0, 0), RADII[16], fill=False, linestyle="--", color="grey"))
        for spot in layout:  # Discs that touch are two diameters apart.
            ax.add_patch(plt.Circle(spot, DIAMETER, alpha=0.25))
        ax.plot(*layout.T, "1", markersize=11, color="C0")
        ax.set(aspect="equal", xlabel="east (m)", title=f"{name}: {energy(layout):,.0f} MWh")
    axes[0].set_ylabel("north (m)")
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--max-evals", type=int)
    parser.add_argument("--out", type=Path, default=Path("results/wind_farm.png"))
    options = parser.parse_args(arguments)

    farm = jaxswarm.minimize(
        lambda x: -energy(x), site(), constraints=rules, max_evals=options.max_evals
    )
    with jax.enable_x64():
        print(f"The rings give {energy(rings()):,.0f} MWh a year, and the search {-farm.fun:,.0f}.")
        print(f"{(farm.constraints['boundary'] > -1).sum()} turbines stand on the boundary.")
        figure = plot({"Rings": rings(), "Found": farm.x})
    options.out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.out, dpi=80)
    print(f"Saved {options.out}")


if __name__ == "__main__":
    main()
