"""Specialises the default policy to one family of problems, and counts the evaluations saved.

The family: tune eight coupled resonators, each with side lobes about its unknown frequency. The
loss stands for a measurement, so the searches get no gradient.
"""

import argparse

import jax.numpy as jnp
import numpy as np

import jaxswarm
from jaxswarm.objectives import Problem

BOUNDS = [(0.0, 10.0)] * 8
TOLERANCE, BUDGET = 1e-4, 8000


def mismatch(settings, frequencies):
    detuning = settings - frequencies
    detuning += 0.03 * jnp.roll(detuning, 1)
    return (1 - jnp.sinc(2 * detuning) ** 2).sum()


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="train less, and test on fewer")
    parser.add_argument("--out", help="a file for the specialised policy")
    options = parser.parse_args(argv)
    frequencies = np.random.default_rng(0).uniform(1, 9, (1200, len(BOUNDS)))
    seen, unseen = frequencies[:1000], frequencies[1000:][: 30 if options.quick else None]

    general = jaxswarm.load_policy("portfolio")
    specialised = jaxswarm.train(
        general,
        mismatch,
        BOUNDS,
        dtype="float32",
        args=(seen,),
        in_axes=0,
        optimum=0.0,
        tolerance=TOLERANCE,
        target=TOLERANCE,
        max_evals=BUDGET,
        gradient=False,
        iterations=15 if options.quick else 100,
        problems=32,
        ppo=jaxswarm.PPO.for_policy(general, haste=5.0),  # Solving sooner is the point here.
        progress=True,
    ).policy
    if options.out:
        jaxswarm.save_policy(specialised, options.out)

    results = jaxswarm.sweep(
        {"general": general, "specialised": specialised},
        [
            Problem("resonators", mismatch, BOUNDS, (row,), optimum=0.0, instance=i)
            for i, row in enumerate(unseen)
        ],
        dtype="float32",
        runs=4,
        max_evals=BUDGET,
        tolerance=TOLERANCE,
        gradient=False,
    )
    print(results.table("nfev"))
    saved = results.difference("general", "specialised", "nfev")
    print(f"Evaluations saved on an unseen problem, with a 95% interval: {saved:.0f}")
    return saved


if __name__ == "__main__":
    main()
