"""The shipped topology policy beside fixed topologies and random switching."""

import curves
import numpy as np
import parts

import jaxswarm
from jaxswarm import PSO, TopologySwitch

POLICIES = {"trained": jaxswarm.load_policy("topology"), "random": TopologySwitch()} | {
    name: PSO(topology=name) for name in ("dynamic", "ring", "global")
}


def rastrigin(options):
    """30-D in float32, 20 particles, 20,000 evaluations: mean error of 1,000 runs"""
    names = ["rastrigin", "shifted_rastrigin"][: options.problems]
    policies = {label: policy.replace(n_particles=20) for label, policy in POLICIES.items()}
    results = jaxswarm.sweep(
        policies, names, dtype="float32", dimensions=[30], runs=options.runs, max_evals=20_000
    )
    for label in policies:
        means = {name: results.select(problem=name).mean(label, "error") for name in names}
        yield {"policy": label} | {name: f"{mean:.1f}" for name, mean in means.items()}


def cosines(options):
    """Damped cosines as plain objectives, 6,000 evaluations: share of good fits"""
    t, series, good = curves.cosine_series(2 * options.runs)
    for label in ["trained", "random", "ring"][: options.problems]:
        fits = curves.fit_cosines(t, series, max_evals=6_000, policy=POLICIES[label])
        yield {"policy": label, "good": np.mean(fits.fun <= good)}


if __name__ == "__main__":
    parts.main(__file__, __doc__, [rastrigin, cosines], runs=(1000, 2), problems=(None, 1))
