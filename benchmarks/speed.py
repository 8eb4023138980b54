"""Speed, latency, memory and scaling, beside other libraries. It needs a quiet machine."""

import functools
import math
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import parts
from parts import timed
from speed_fresh import in_new_process, many_searches, one_search, warm_batch
from speed_peers import evosax_cma, evosax_pso

import jaxswarm
from jaxswarm import PSO
from jaxswarm.policies import DEFAULT

ROOT, FIRST_RELEASE = Path(__file__).parents[1], "a54e368"
SIDE = 5.0


# Written as a user would, and given to every library alike.
def rosenbrock(x, xp=jnp):
    return xp.sum(100 * (x[..., 1:] - x[..., :-1] ** 2) ** 2 + (1 - x[..., :-1]) ** 2, axis=-1)


def rastrigin(x, xp=jnp):
    return xp.sum(x**2 + 10 - 10 * xp.cos(2 * xp.pi * x), axis=-1)


class Shape(NamedTuple):
    searches: int = 1024
    particles: int = 32
    dimension: int = 10
    iterations: int = 200

    @property
    def evaluations(self):
        return self.searches * self.particles * self.iterations

    def shrunk(self, options):
        return self._replace(searches=shrunk(self.searches, options))


def shrunk(count, options):
    return math.ceil(count / options.shrink)


def ours(fun, shape, policy=None, **options):
    """Our batch, compiled: global-best PSO unless a policy is given."""
    batch = functools.partial(
        jaxswarm.minimize_batch,
        fun,
        [(-SIDE, SIDE)] * shape.dimension,
        policy=policy or PSO(shape.particles, "global"),
        runs=shape.searches,
        max_evals=shape.particles * shape.iterations,
        **{"dtype": jnp.float32} | options,
    )
    batch()
    return lambda: batch().fun


def fastest(call, seconds=1.0):
    """What a warm call returns, and its least time. It is repeated, twice at least."""
    times = []
    while len(times) < 2 or sum(times) < seconds:
        value, elapsed = timed(call)
        times.append(elapsed)
    return value, min(times)


def pso(options):
    """Global-best PSO beside evosax's, in float32"""
    for shape in (
        Shape(1, 32, 10, 200),
        Shape(1024, 16, 2, 200),
        Shape(4096, 16, 2, 500),
        Shape(),
        Shape(100_000, 16, 2, 10),
        Shape(128, 32, 100, 200),
        Shape(16, 32, 1000, 200),
        Shape(32, 1000, 10, 200),
        Shape(1, 1000, 1000, 100),
        Shape(dimension=24),
    )[: options.cases]:
        shape, fun = shape.shrunk(options), rastrigin if shape.dimension == 24 else rosenbrock
        _, seconds = fastest(ours(fun, shape))
        _, theirs = fastest(evosax_pso(fun, SIDE, *shape))
        times = {"ms": 1e3 * seconds, "evosax, ms": 1e3 * theirs, "times as fast": theirs / seconds}
        yield ({"function": fun.__name__} | shape._asdict() | times)


def cma(options):
    """The default with gradient=False beside evosax's CMA-ES: 512 searches x 6,400 evaluations"""
    for dimension in (4, 8, 10, 16, 40)[: options.cases]:
        shape = Shape(512, 16, dimension, 400).shrunk(options)
        # A quarter of the searches take CMA-ES long enough, and it is as fast on each.
        few = shape._replace(searches=-(-shape.searches // 4))
        values, seconds = fastest(evosax_cma(rosenbrock, SIDE, *few))
        row = {"dimension": dimension, "CMA-ES, million/s": few.evaluations / seconds / 1e6}
        for dtype in ("float32", "float64"):
            found, seconds = fastest(
                ours(rosenbrock, shape, options.default, gradient=False, dtype=dtype), 2
            )
            row[f"{dtype}, million/s"] = shape.evaluations / seconds / 1e6
        row["times as fast"] = row["float32, million/s"] / row["CMA-ES, million/s"]
        row |= {"CMA-ES, median": np.median(values), "float64, median": np.median(found)}
        yield row


def crowds(options):
    """Large batches in float32, of 6,400 evaluations on 10-D Rosenbrock: million a second"""
    for searches in (4096, 32_768)[: options.cases]:
        shape = Shape(searches, 16, 10, 400).shrunk(options)
        calls = {
            "default": ours(rosenbrock, shape, options.default, gradient=False),
            "evosax's CMA-ES": evosax_cma(rosenbrock, SIDE, *shape),
            "our PSO": ours(rosenbrock, shape),
            "evosax's PSO": evosax_pso(rosenbrock, SIDE, *shape),
        }
        speeds = {name: shape.evaluations / fastest(call)[1] / 1e6 for name, call in calls.items()}
        yield {"searches": shape.searches} | speeds


def default(options):
    """The default at its own settings, and inside `jax.jit`: 512 searches x 10-D x 6,400"""
    shape = Shape(512, 16, 10, 400).shrunk(options)
    for gradient in (False, True)[: options.cases]:
        row = {}
        for dtype in ("float32", "float64"):
            call = ours(rosenbrock, shape, options.default, gradient=gradient, dtype=dtype)
            row[f"{dtype}, million/s"] = shape.evaluations / fastest(call, 2)[1] / 1e6
        call = ours(rosenbrock, shape, options.default, gradient=gradient)
        row["CPU time in jit, times the plain call's"] = cpu_time(jax.jit(call)) / cpu_time(call)
        yield {"gradient": gradient} | row


def release(options):
    """The default with gradients, beside release 0.1, which needs the git history"""
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "jaxswarm"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        for work in ("fertility", "rosenbrock")[: options.cases]:
            theirs, narrow, wide = (
                in_new_process(
                    warm_batch, package, work=work, float64=float64, policy=options.default
                )["warm, s"]
                for package, float64 in ((old, False), (None, False), (None, True))
            )
            row = {"0.1, s": theirs, "float32, s": narrow, "float64, s": wide}
            row["times as fast in float32"] = theirs / narrow
            yield {"work": work} | row


def cpu_time(call):
    times = []
    for _ in range(5):
        began = time.process_time()
        jax.block_until_ready(call())
        times.append(time.process_time() - began)
    return min(times)


def first(options):
    """The first result in a new process: 10-D Rosenbrock at default settings"""
    for policy in ("pso", "topology", options.default)[: options.cases]:
        yield {"policy": policy} | in_new_process(one_search, dimension=10, policy=policy)


def memory(options):
    """Many searches of 96 evaluations in 2-D, from one call in a new process"""
    for policy in ("pso", options.default)[: options.cases]:
        for runs in (shrunk(100_000, options), shrunk(1_000_000, options))[: options.cases]:
            measured = in_new_process(many_searches, policy=policy, runs=runs, max_evals=96)
            yield {"policy": policy, "searches": runs} | measured


def python(options):
    """What `jit=False` adds to an evaluation of a Python function in 10-D"""
    budget, bounds = shrunk(10_000, options), [(-SIDE, SIDE)] * 10
    fun, points = functools.partial(rastrigin, xp=np), np.linspace(-np.ones(10), 1, budget)
    _, bare = fastest(lambda: np.array([fun(x) for x in points]), 0.3)
    for policy in ("pso", "topology", options.default):
        settings = {"policy": policy, "max_evals": budget, "jit": False}
        _, seconds = fastest(functools.partial(jaxswarm.minimize, fun, bounds, **settings), 0.3)
        yield {"policy": policy, "microseconds added": 1e6 * (seconds - bare) / budget}


def large(options):
    """1,000-D Rosenbrock, 100,000 evaluations, in a new process"""
    for policy, gradient in (("pso", False), (options.default, False), (options.default, True))[
        : options.cases
    ]:
        settings = {"policy": policy, "gradient": gradient}
        budget = shrunk(100_000, options)
        yield settings | in_new_process(one_search, dimension=1000, max_evals=budget, **settings)


if __name__ == "__main__":
    sizes = {"default": (DEFAULT, "pso"), "shrink": (1, 1000), "cases": (None, 1)}
    chosen = [cma, crowds, default, pso, release, first, python, memory, large]
    parts.main(__file__, __doc__, chosen, **sizes)
