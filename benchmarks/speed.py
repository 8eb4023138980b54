"""Speed, latency, memory and scaling, beside other libraries. It needs a quiet machine.

python benchmarks/speed.py                  # every part: about fifteen minutes on two cores
python benchmarks/speed.py batch shapes     # some of them
"""

import functools
import math
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import loky
import numpy as np
from parts import parser_for, run, timed
from speed_fresh import in_new_process, many_searches, one_search, warm_batch, whole_sweep
from speed_peers import evosax_cma, evosax_pso, pyswarms_loop

import jaxswarm
from jaxswarm import PSO
from jaxswarm.policies import DEFAULT, TRAINED, UNTRAINED

ROOT, FIRST_RELEASE = Path(__file__).parents[1], "a54e368"
SIDE = 5.0
SHIPPED = [*UNTRAINED, *TRAINED]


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


def rounded(value):
    return float(f"{value:.3g}")


def rates(fun, batches):
    """A row for each `label: (shape, batch)`, with its speed relative to the first."""
    speeds = []
    for label, (shape, call) in batches.items():
        values, seconds = fastest(call)
        speeds.append(shape.evaluations / seconds)
        yield {
            "function": fun.__name__,
            "optimizer": label,
            "million evaluations/s": rounded(speeds[-1] / 1e6),
            "relative speed": rounded(speeds[-1] / speeds[0]),
            "median value": rounded(np.median(values)),
        }


def batch(options):
    """Global-best PSO: 1,024 searches x 32 particles x 10-D x 200 iterations, warm"""
    shape, few = Shape().shrunk(options), Shape(searches=8).shrunk(options)
    for fun in (rosenbrock, rastrigin):
        batches = {
            "evosax": (shape, evosax_pso(fun, SIDE, *shape)),
            "jaxswarm": (shape, ours(fun, shape)),
            "pyswarms, a loop": (few, pyswarms_loop(functools.partial(fun, xp=np), SIDE, *few)),
        }
        yield from rates(fun, batches)


def shapes(options):
    """Global-best PSO at other shapes, warm"""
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
    ):
        shape, fun = shape.shrunk(options), rastrigin if shape.dimension == 24 else rosenbrock
        _, seconds = fastest(ours(fun, shape))
        _, theirs = fastest(evosax_pso(fun, SIDE, *shape))
        times = {"ms": 1e3 * seconds, "evosax, ms": 1e3 * theirs, "times as fast": theirs / seconds}
        yield (
            {"function": fun.__name__}
            | shape._asdict()
            | {name: rounded(value) for name, value in times.items()}
        )


def topology(options):
    """The topology policy beside ring PSO, at the shape of the first table"""
    shape = Shape().shrunk(options)
    trained = jaxswarm.load_policy("topology").replace(n_particles=shape.particles)
    policies = {"ring PSO": PSO(shape.particles, "ring"), "topology": trained}
    for fun in (rosenbrock, rastrigin):
        yield from rates(fun, {name: (shape, ours(fun, shape, p)) for name, p in policies.items()})


def cma(options):
    """The default with gradient=False beside evosax's CMA-ES: 512 searches x 6,400 evaluations"""
    for dimension in (4, 8, 10, 16, 40):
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
        yield {name: rounded(value) for name, value in row.items()}


def default(options):
    """The default at its own settings, and inside `jax.jit`: 512 searches x 10-D x 6,400"""
    shape = Shape(512, 16, 10, 400).shrunk(options)
    for gradient in (False, True):
        row = {}
        for dtype in ("float32", "float64"):
            call = ours(rosenbrock, shape, options.default, gradient=gradient, dtype=dtype)
            row[f"{dtype}, million/s"] = shape.evaluations / fastest(call, 2)[1] / 1e6
        call = ours(rosenbrock, shape, options.default, gradient=gradient)
        row["CPU time in jit, times the plain call's"] = cpu_time(jax.jit(call)) / cpu_time(call)
        yield {"gradient": gradient} | {name: rounded(value) for name, value in row.items()}


def release(options):
    """The default with gradients, beside release 0.1, which needs the git history"""
    with tempfile.TemporaryDirectory() as old:
        archive = subprocess.check_output(["git", "archive", FIRST_RELEASE, "jaxswarm"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", old], input=archive, check=True)
        for work in ("rosenbrock", "fertility"):
            theirs, narrow, wide = (
                in_new_process(warm_batch, package, work=work, float64=float64)["warm, s"]
                for package, float64 in ((old, False), (None, False), (None, True))
            )
            row = {"0.1, s": theirs, "float32, s": narrow, "float64, s": wide}
            row["times as fast in float32"] = theirs / narrow
            yield {"work": work} | {name: rounded(value) for name, value in row.items()}


def cpu_time(call):
    times = []
    for _ in range(5):
        began = time.process_time()
        jax.block_until_ready(call())
        times.append(time.process_time() - began)
    return min(times)


def first(options):
    """The first result in a new process: 10-D Rosenbrock at default settings"""
    for policy in ("pso", "topology", options.default):
        yield {"policy": policy} | in_new_process(one_search, dimension=10, policy=policy)


def repeat(options):
    """A repeated `minimize` of 2,000 evaluations in 2-D, beside the same inside `jax.jit`"""
    for policy in ("pso", options.default):

        def search(seed, policy=policy):
            settings = {"policy": policy, "seed": seed, "dtype": jnp.float32}
            return jaxswarm.minimize(rosenbrock, [(-SIDE, SIDE)] * 2, **settings).fun

        calls = (functools.partial(each, 1) for each in (search, jax.jit(search)))
        whole, compute = (1e3 * np.median([timed(call)[1] for _ in range(51)]) for call in calls)
        times = {"median, ms": whole, "compute, ms": compute, "added, ms": whole - compute}
        yield {"policy": policy} | {name: rounded(value) for name, value in times.items()}


def memory(options):
    """Many searches of 96 evaluations in 2-D, from one call in a new process"""
    for policy in ("pso", options.default):
        for runs in (shrunk(100_000, options), shrunk(1_000_000, options)):
            measured = in_new_process(many_searches, policy=policy, runs=runs, max_evals=96)
            yield {"policy": policy, "searches": runs} | measured


def scaling(options):
    """Ten times the work of the first table"""
    base = Shape().shrunk(options)
    _, seconds = fastest(ours(rosenbrock, base))
    for name in ("searches", "dimension", "iterations"):
        _, longer = fastest(ours(rosenbrock, base._replace(**{name: 10 * getattr(base, name)})))
        yield {"ten times the": name, "times the time": rounded(longer / seconds)}


def stopping(options):
    """Stopping early: 1,024 searches of 32,000 evaluations on 10-D Rastrigin"""
    shape, times = Shape(iterations=1000).shrunk(options), []
    for limit in ({}, {"target": 30.0}, {"patience": 1000}):
        times.append(fastest(ours(rastrigin, shape, **limit), 0.3)[1])
        label = ", ".join(f"{name}={value}" for name, value in limit.items()) or "the budget"
        yield {"stop at": label, "seconds": rounded(times[-1])} | {
            "share of the time": rounded(times[-1] / times[0])
        }


def python(options):
    """What `jit=False` adds to an evaluation of a Python function in 10-D"""
    budget, bounds = shrunk(10_000, options), [(-SIDE, SIDE)] * 10
    fun, points = functools.partial(rastrigin, xp=np), np.linspace(-np.ones(10), 1, budget)
    _, bare = fastest(lambda: np.array([fun(x) for x in points]), 0.3)
    for policy in ("pso", "topology", options.default):
        settings = {"policy": policy, "max_evals": budget, "jit": False}
        _, seconds = fastest(functools.partial(jaxswarm.minimize, fun, bounds, **settings), 0.3)
        yield {"policy": policy, "microseconds added": rounded(1e6 * (seconds - bare) / budget)}


def workers(options):
    """320 evaluations of a Python function that computes for 50 ms, under PSO"""

    def slow(x):
        end = time.thread_time() + 0.05
        while time.thread_time() < end:
            pass
        return x @ x

    search = functools.partial(jaxswarm.minimize, slow, [(-1, 1)] * 10, policy=PSO(32), jit=False)
    times = []
    with loky.ProcessPoolExecutor(2) as pool:
        search(max_evals=32, workers=pool)
        for label, given in {"1": None, "2, started by the call": 2, "2, running": pool}.items():
            times.append(timed(search, max_evals=shrunk(320, options), workers=given)[1])
            row = {"workers": label, "seconds": rounded(times[-1])}
            yield row | {"times as fast": rounded(times[0] / times[-1])}


def large(options):
    """1,000-D Rosenbrock, 100,000 evaluations, in a new process"""
    for policy, gradient in (("pso", False), (options.default, False), (options.default, True)):
        settings = {"policy": policy, "gradient": gradient}
        budget = shrunk(100_000, options)
        yield settings | in_new_process(one_search, dimension=1000, max_evals=budget, **settings)


def sweep(options):
    """Every policy x 5 functions x 10-D and 30-D x 100 seeds x 10,000 evaluations, from cold"""
    functions = ["sphere", "rosenbrock", "ackley", "griewank", "rastrigin"]
    settings = {
        "optimizers": SHIPPED[: shrunk(len(SHIPPED), options)],
        "problems": functions[: shrunk(len(functions), options)],
        "dimensions": [10, 30],
        "runs": shrunk(100, options),
        "max_evals": 10_000,
    }
    yield {"policies": len(settings["optimizers"])} | in_new_process(whole_sweep, **settings)


PARTS = {
    part.__name__: part
    for part in (
        batch, shapes, topology, cma, default, release, first, repeat, memory, scaling, stopping,
        python, workers, large, sweep,
    )
}  # fmt: skip


def main():
    parser = parser_for(PARTS, __doc__)
    parser.add_argument("--default", default=DEFAULT, help="a policy to time as the default")
    parser.add_argument("--shrink", type=int, default=1, help="divides the work, for a dry run")
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}, {os.cpu_count()} cores\n")
    run(PARTS, parser)


if __name__ == "__main__":
    main()
