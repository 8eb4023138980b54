"""Gives SmartSwarm's particles a feature from the problem's domain: the downhill direction.

Two actors are trained alike on shifted, rotated and stretched bowls; for one of them the feature
is blanked. Both then search bowls that neither has seen.

    python examples/domain_features.py [--quick]
"""

import argparse
import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxswarm
from jaxswarm import objectives

NAME, DIMENSION, MAX_EVALS = "shifted_rotated_sphere", 20, 4_000


def bowls(instances):
    return [objectives.problem(NAME, DIMENSION, instance=i, condition=10) for i in instances]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="train and measure briefly")
    quick = parser.parse_args(arguments).quick
    seen, unseen = bowls(range(200)), bowls(range(200, 210 if quick else 250))
    fun, bounds = seen[0].fun, seen[0].bounds
    rows = jax.tree.map(lambda *leaves: np.stack(leaves), *(bowl.args for bowl in seen))

    def downhill(x, *args, shown):
        """A number for each coordinate. Unit length keeps it in range as the search closes in."""
        gradient = jax.grad(fun)(x, *args)
        return -shown * gradient / jnp.linalg.norm(gradient)

    def trial(label, shown):
        options = {"features": functools.partial(downhill, shown=shown), "max_evals": MAX_EVALS}
        training = jaxswarm.train(
            jaxswarm.SmartSwarm(n_features=1),
            fun,
            bounds,
            dtype="float32",
            args=rows,
            in_axes=0,
            iterations=6 if quick else 60,
            rollouts=1,
            **options,
        )
        return jaxswarm.sweep({label: training.policy}, unseen, dtype="float32", runs=4, **options)

    results = trial("blanked", np.zeros(DIMENSION)) + trial("downhill", np.ones(DIMENSION))
    print(results.table())
    return results


if __name__ == "__main__":
    main()
