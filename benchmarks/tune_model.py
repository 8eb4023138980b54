"""Tunes the model move's constants by CMA-ES, on generated problems alone.

    python benchmarks/tune_model.py --generations 25

Landscapes are scored by the share of 51 targets that they reach. Problems that are like tuning a
learner are scored by the decades that they gain, up to three. Each generation draws new ones.
"""

import argparse
import functools
from unittest import mock

import cma
import jax
import jax.numpy as jnp
import numpy as np

import jaxswarm
from jaxswarm.moves import flock, model, surrogate
from jaxswarm.objectives import family
from jaxswarm.running import loop
from jaxswarm.running.job import make_job
from jaxswarm.running.options import Options

ALONE = jaxswarm.Portfolio(moves=("model",), controller="schedule", schedule=("model",))
START = np.array([*model.HABITS, *surrogate.KERNEL, flock.DEAR_OPENING])
NAMES = (*model.Habits._fields, *surrogate.Kernel._fields, "DEAR_OPENING")
LABELS = 3


def draw_learner(rng, dimension):
    """Few variables matter, the error levels off, and a label moves the optimum."""
    weights = 10 ** rng.uniform(-1.5, 0.7, dimension - 1)
    centres = rng.uniform(-0.9, 0.9, dimension - 1) + rng.normal(0, 0.25, (LABELS, dimension - 1))
    mixing = np.eye(dimension - 1) + rng.normal(0, 0.7, (dimension - 1,) * 2) * (
        rng.random((dimension - 1,) * 2) < 0.2
    )
    floors = rng.permutation(np.r_[0, 10 ** rng.uniform(-2, -0.3, LABELS - 1)])
    return (
        weights[:, None] * mixing,
        centres.clip(-1, 1),
        floors,
        10 ** rng.uniform(-1.3, 0, dimension - 1),
        10 ** rng.uniform(-3.3, -2),
    )


def learner(x, member):
    frame, centres, floors, shelves, roughness = member
    label = x[-1].astype(int)
    z = frame @ (x[:-1] - centres[label])
    bowl = (jnp.where(z > 0, z, shelves * z) ** 2).sum() + floors[label]
    return bowl / (1 + bowl) + roughness * jnp.sin(1e3 * x.sum()) ** 2


# The objective, its members, the dimension, the budget, and the problems a generation.
KINDS = (
    (family.landscape, family.draw_landscape, 2, 40, 40),
    (family.landscape, family.draw_landscape, 2, 200, 12),
    (family.landscape, family.draw_landscape, 5, 100, 40),
    (family.landscape, family.draw_landscape, 8, 160, 8),
    (learner, draw_learner, 6, 60, 32),
)


@functools.cache
def scorer(fun, draw, dimension):
    box, member = [(-1, 1)] * dimension, draw(np.random.default_rng(0), dimension)
    labelled = np.arange(dimension)[:, None] == dimension - 1
    box[-1] = (0, LABELS - 1) if fun is learner else box[-1]
    options = Options(
        policy=ALONE,
        args=(jax.tree.map(np.asarray, member),),
        gradient=False,
        max_evals=40,
        integrality=labelled[:, 0] & (fun is learner),
    )
    setup = make_job(fun, box, options).setup
    setup = setup.replace(box=setup.box.replace(unordered=labelled)) if fun is learner else setup

    def score(constants, budget, member):
        def evaluate(points, *_):
            return loop.Evaluation(jax.vmap(fun, (1, None))(points, member[0]))

        habits, kernel, opening = np.split(constants, [len(model.HABITS), -1])
        with (
            mock.patch.object(model, "_habits", return_value=model.Habits(*habits)),
            mock.patch.object(surrogate, "KERNEL", surrogate.Kernel(*kernel)),
            mock.patch.object(flock, "DEAR_OPENING", opening[0]),
        ):
            own = jax.device_put(setup).replace(max_evals=budget)
            decades = jnp.log10(
                loop.advance(own, loop.start(own, member[1]), evaluate).tally.best.value
            )
        return (-decades / 6).clip(0, 0.5) if fun is learner else ((2 - decades) / 10).clip(0, 1)

    return jax.jit(
        lambda constants, budget, members: jax.lax.map(
            functools.partial(score, constants, budget), members
        )
    )


def scores(constants, seed, repeats=1):
    """The mean score on each kind."""
    rng, means = np.random.default_rng(seed), []
    for fun, draw, dimension, budget, count in KINDS:
        found = []
        for _ in range(repeats):
            members = family.stack([draw(rng, dimension) for _ in range(40)])
            members = jax.tree.map(
                lambda leaf, count=count: leaf[:count], (members, rng.integers(2**30, size=40))
            )
            found.append(scorer(fun, draw, dimension)(constants, np.int32(budget), members))
        means.append(found)
    return np.array([np.mean(found) for found in means])


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--generations", type=int, default=25)
    generations = parser.parse_args().generations
    jax.config.update("jax_enable_x64", True)
    spans = np.array(
        [
            3
            if name in surrogate.Kernel._fields or "daring" in name or "stall" in name
            else 0.5
            if "shrink" in name or name in ("grow", "keep")
            else 1.3
            for name in NAMES
        ]
    )
    search = cma.CMAEvolutionStrategy(
        0 * START, 0.4, {"seed": 1, "verbose": -9, "popsize": 16, "CMA_diagonal": True}
    )
    print("at the start", scores(START, 0, 4).round(3), flush=True)
    for generation in range(1, generations + 1):
        draws = search.ask()
        search.tell(
            draws,
            [
                -scores(START * np.exp(spans * draw), generation) @ [1, 0.5, 2, 1, 1.5]
                for draw in draws
            ],
        )
        if generation % 5 == 0:
            tuned = START * np.exp(spans * search.mean)
            print(
                scores(tuned, 0, 4).round(3),
                {n: float(f"{v:.2g}") for n, v in zip(NAMES, tuned, strict=True)},
                flush=True,
            )


if __name__ == "__main__":
    main()
