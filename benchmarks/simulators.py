"""Dear, noisy and fragile objectives. `bbob.py small` has small budgets on BBOB."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cma
import jax
import numpy as np
import parts
import psutil
import tuning_tasks

import jaxswarm
from jaxswarm.objectives import ackley, rastrigin, rosenbrock


def tuning(options):
    """Error on fresh splits after 60 evaluations, and our lead in percent of Optuna's mean"""
    leads, budget, seeds = [], 6 if options.tiny else 60, options.seeds
    for name, task in list(tuning_tasks.TASKS.items())[: options.problems]:
        ours, theirs = np.zeros((2, seeds))
        for seed in range(seeds):
            found = jaxswarm.minimize(
                task.error, task.space, jit=False, max_evals=budget, seed=seed
            ).x
            ours[seed], theirs[seed] = (
                task.error(x, 1, 5) for x in (found, tuning_tasks.with_optuna(task, budget, seed))
            )
        leads.append(100 * (theirs - ours) / theirs.mean())
        yield {
            "task": name,
            "ours": ours.mean(),
            "Optuna": theirs.mean(),
            "lead": parts.interval(leads[-1], 1),
        }
    for count in sorted({min(options.runs, seeds), seeds}):
        first = np.ravel(np.array(leads)[:, :count])
        yield {"task": f"all, {count} seeds", "lead": parts.interval(first, 1)}


SHIFT, AXES = np.linspace(-1.5, 2, 5), np.linalg.qr(np.random.default_rng(0).normal(size=(5, 5)))[0]
NOISY = {
    "sphere": (lambda x: ((x - SHIFT) ** 2).sum(-1), 1.0),
    "ellipsoid": (lambda x: ((((x - SHIFT) @ AXES) * np.logspace(0, 1.5, 5)) ** 2).sum(-1), 1.0),
    "cone": (lambda x: abs(x - SHIFT).sum(-1), 0.3),
    "Rosenbrock": (rosenbrock, 1.0),
    "Ackley": (lambda x: ackley(x - SHIFT), 0.3),
    "Rastrigin": (lambda x: rastrigin(x - SHIFT), 3.0),
}


def pycma_mean(fun, noise, budget, seed):
    """With four times its usual population, and no rule to stop it early."""
    rng = np.random.default_rng(seed)
    search = cma.CMAEvolutionStrategy(
        rng.uniform(-4, 4, 5),
        2,
        {"popsize": 32, "bounds": [-5, 5], "seed": seed + 1, "verbose": -9},
    )
    for _ in range(budget // 32):
        points = search.ask()
        search.tell(points, list(np.asarray(fun(np.array(points))) + noise * rng.normal(size=32)))
    return search.result.xfavorite


def noise(options):
    """5-D with Gaussian noise: decades by which the true error lies below the noise"""
    rows = []
    for index, (name, (fun, size)) in enumerate(list(NOISY.items())[: options.problems]):
        compiled = jax.jit(jax.vmap(fun))

        def simulate(x, *, key, fun=fun, size=size):
            return fun(x) + size * jax.random.normal(key)

        def decades(x, compiled=compiled, size=size):
            return float(np.log10(size / np.asarray(compiled(np.array(x)))).mean())

        runs = {"runs": 5 * options.runs, "seed": index}
        found = {
            n: jaxswarm.minimize_batch(simulate, [(-5, 5)] * 5, max_evals=n, **runs)
            for n in (5000, 20_000)
        }
        covered = np.mean(
            [abs(each.fun - compiled(each.x)) < 2 * each.fun_stderr for each in found.values()]
        )
        theirs = [pycma_mean(compiled, size, 5000, seed) for seed in range(options.runs)]
        rows.append(
            {
                "function": name,
                "ours": decades(found[5000].x),
                "pycma": decades(theirs),
                "ours at 20,000": decades(found[20_000].x),
                "within two errors": covered,
            }
        )
    yield from rows
    yield {"function": "all"} | {
        key: np.mean([row[key] for row in rows]) for key in list(rows[0])[1:]
    }


def workers(options):
    """Lognormal run times about 0.3 s in 5-D: the share of the time that workers are busy"""
    for count, budget in [(2, 8)] if options.tiny else [(8, 200), (16, 400), (16, 800)]:
        row = {"workers": count, "evaluations": budget}
        for label, asynchronous in ("asynchronous", True), ("in steps", False):
            spans, rng = [], np.random.default_rng(0)

            def simulate(x, scale, spans=spans, rng=rng):
                began = time.perf_counter()
                time.sleep(scale * rng.lognormal(0, 0.7))
                spans.append((began, time.perf_counter()))
                return float(((x - 1) ** 2 + np.sin(3 * x)).sum())

            with ThreadPoolExecutor(count) as pool:
                settings = {
                    "jit": False,
                    "workers": pool,
                    "asynchronous": asynchronous,
                    "max_evals": budget,
                }
                jaxswarm.minimize(simulate, [(-5, 5)] * 5, args=(1e-3,), **settings)  # Compiles.
                spans.clear()
                jaxswarm.minimize(
                    simulate, [(-5, 5)] * 5, args=(0.3 if asynchronous else 0.02,), **settings
                )
            row[label] = np.diff(spans).sum() / np.ptp(spans) / count
        yield row


def choosing(options):
    """Milliseconds to choose a point in 10-D, by the points that are recorded"""
    rng = np.random.default_rng(0)
    for count in (100, 1000, 10_000)[: options.problems]:
        points, stamps = rng.uniform(-5, 5, (count, 10)), []

        def fun(x, stamps=stamps):
            stamps.append(time.perf_counter())
            return float(np.sum(x**4 + np.sin(3 * x)))

        known = points, np.sum(points**4 + np.sin(3 * points), axis=1)
        jaxswarm.minimize(fun, [(-5, 5)] * 10, jit=False, known=known, record=True, max_evals=200)
        yield {"recorded": count, "median": 1e3 * np.median(np.diff(stamps))}


FRAGILE = """
import os, subprocess, sys, time, jaxswarm

def fun(x):
    luck = int(abs(x[0]) * 1e9) % 20
    if luck == 0: raise RuntimeError("diverged")
    if luck == 1: os._exit(1)
    if luck == 2: subprocess.run(["sleep", "600"])
    return float((x**2).sum())

for seed in range(int(sys.argv[1])):
    print(seed, flush=True)
    result = jaxswarm.minimize(
        fun, [(-1, 2)] * 2, jit=False, policy="pso", max_evals=24, workers=2, seed=seed,
        catch=RuntimeError, eval_timeout=0.3, asynchronous=seed % 2 == 1,
        checkpoint=str(seed), resume=True,
    )
    assert result.nfev == 24 and result.success
"""


def fragile(options):
    """Objectives that raise, hang or kill their worker, with `kill -9` of every tenth search"""
    runs, kills, rng = 2 if options.tiny else 5 * options.runs, 0, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        for victim in [*range(3, runs, 10), None]:
            with subprocess.Popen(
                [sys.executable, "-c", FRAGILE, str(runs)],
                cwd=folder,
                stdout=subprocess.PIPE,
                text=True,
            ) as search:
                if any(int(line) == victim for line in search.stdout):
                    time.sleep(rng.uniform(0, 0.8))
                    search.kill()
                    kills += 1
        time.sleep(2)
        left = 0
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                left += process.cwd() == os.path.realpath(folder)
        finished = len(list(Path(folder).glob("[0-9]*"))) * (search.returncode == 0)
    yield {"searches": runs, "kills": kills, "finished": finished, "processes left": left}


if __name__ == "__main__":
    chosen = [tuning, noise, workers, choosing, fragile]
    parts.main(__file__, __doc__, chosen, runs=(20, 2), seeds=(50, 2), problems=(None, 1))
