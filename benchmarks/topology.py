"""The shipped topology policy beside fixed topologies and random switching.

python benchmarks/topology.py [--policy mine.safetensors] [--no-peers]
"""

import argparse

import numpy as np
import real_cases as cases
from real_cases import fertility

import jaxswarm
from jaxswarm import PSO, TopologySwitch
from jaxswarm.experiments.text import as_markdown

FERTILITY_BUDGETS = (4_000, 20_000, 40_000)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--policy", default="topology", help="a name or a file")
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="skips fertility")
    options = parser.parse_args()
    policies = {"trained": jaxswarm.load_policy(options.policy), "random": TopologySwitch()}
    policies |= {name: PSO(topology=name) for name in ("ring", "global", "dynamic")}

    results = jaxswarm.sweep(
        {label: policy.replace(n_particles=20) for label, policy in policies.items()},
        ["rastrigin", "shifted_rastrigin"],
        dtype="float32",
        dimensions=[30],
        runs=options.runs,
        seed=options.seed,
        max_evals=20_000,
    )
    rows = [
        {"problem": name, "policy": label, "mean error": f"{part.mean(label, 'error'):.1f}"}
        | ({"minus trained": f"{part.difference(label, 'trained'):+.1f}"} if index else {})
        for name in ("rastrigin", "shifted_rastrigin")
        for part in [results.select(problem=name)]
        for index, label in enumerate(policies)
    ]
    print(f"## 30-D, 20 particles, 20,000 evaluations, 95% intervals\n\n{as_markdown(rows)}\n")

    t, series, good = cases.cosine_series()
    years, rates = cases.fertility_rates()
    if options.peers:
        theirs = cases.scipy_fits(cases.fertility_loss, fertility.BOUNDS.values(), years, rates)
    rows = []
    for label in ("trained", "random", "ring"):
        settings = {"policy": policies[label], "seed": options.seed}
        fits = cases.fit_cosines(t, series, max_evals=6_000, **settings)
        rows.append({"policy": label, "cosines, 6,000": f"{np.mean(fits.fun <= good):.1%}"})
        for budget in FERTILITY_BUDGETS if options.peers else ():
            fits = cases.fit_fertility(years, rates, max_evals=budget, **settings)
            close = cases.fertility_losses(fits, years, rates) <= 1.01 * theirs
            rows[-1][f"fertility, {budget:,}"] = f"{close.mean():.1%}"
    print(f"## Share of good fits, by evaluations a fit\n\n{as_markdown(rows)}")


if __name__ == "__main__":
    main()
