"""Fits, beside SciPy, lmfit and optimistix.

Time them on one core: taskset --cpu-list 0 python benchmarks/fits.py speed
"""

import contextlib
import functools
import resource
import warnings

import curves
import jax
import jax.numpy as jnp
import lmfit
import numpy as np
import optimistix
import parts
import scipy.optimize
import scipy.stats
from parts import Over
from regressions import REGRESSIONS, Regression

import jaxswarm

DIGITS = 1e-4
NIST = (
    "BENNETT5", "BOXBOD", "CHWIRUT1", "CHWIRUT2", "DANIWOOD", "ECKERLE4", "ENSO", "GAUSS1",
    "GAUSS2", "GAUSS3", "HAHN1", "KIRBY2", "LANCZOS1", "LANCZOS2", "LANCZOS3", "MGH09", "MGH10",
    "MGH17", "MISRA1A", "MISRA1B", "MISRA1C", "MISRA1D", "NELSON", "RAT42", "RAT43",
)  # fmt: skip
PEAK_BOUNDS = [(0, 5), (0, 10), (0.1, 2), (0, 5), (0, 10), (0.1, 2), (-1, 1), (-2, 2)]


def cosine(t, *p, xp=jnp):
    return curves.damped_cosine(p, t, xp)


def two_peaks(t, a, m, w, b, n, v, slope, level, xp=jnp):
    peaks = a * xp.exp(-(((t - m) / w) ** 2) / 2) + b * xp.exp(-(((t - n) / v) ** 2) / 2)
    return peaks + slope * t + level


def peak_series(count, seed=0):
    """As `cosine_series`, for two peaks anywhere on a slope."""
    rng, t = np.random.default_rng(seed), np.linspace(0, 10, 100)
    truths = rng.uniform([1, 1, 0.2] * 2 + [-0.3, -1], [4, 9, 1] * 2 + [0.3, 1], (count, 8))
    noise = 0.1 * rng.standard_normal((count, len(t)))
    return t, two_peaks(t, *truths.T[..., None], xp=np) + noise, 1.05 * (noise**2).mean(axis=1)


def errors(options):
    """Standard errors: the largest gap from each peer's, and the coverage of 95% intervals"""
    names = "two decays", "ring-down", "Richards growth", "two arcs", "two gaussians"
    for name in names[: options.problems]:
        problem = REGRESSIONS[name]
        t, ys, sigmas = zip(*map(problem.readings, range(options.rows)), strict=True)
        t, sigma, in_numpy = t[0], sigmas[0], functools.partial(problem.model, np)
        box = np.array(problem.truth)[:, None] * [0.7, 1.3]  # Alike terms then keep their order.
        fits = jaxswarm.curve_fit(
            functools.partial(problem.model, jnp), t, np.array(ys), box, sigma=sigma
        )
        reach = scipy.stats.t.ppf(0.975, fits.dof)[:, None] * fits.stderr
        gaps = {"SciPy": 0.0, "lmfit": 0.0}
        for y, x, stderr in zip(ys[:20], fits.x, fits.stderr, strict=False):
            covariance = scipy.optimize.curve_fit(in_numpy, t, y, x, sigma)[1]
            found = lmfit.minimize(
                lmfit_residuals, lmfit_parameters(x), args=(in_numpy, t, y, sigma)
            )
            theirs = np.sqrt(np.diag(covariance)), [p.stderr for p in found.params.values()]
            for peer, values in zip(gaps, theirs, strict=True):
                gaps[peer] = max(gaps[peer], abs(stderr / values - 1).max())
        yield {"model": name, **gaps, "covered": (abs(fits.x - problem.truth) <= reach).mean()}


def lmfit_parameters(x, box=None):
    parameters = lmfit.Parameters()
    for index, value in enumerate(x):
        low, high = (-np.inf, np.inf) if box is None else box[index]
        parameters.add(f"p{index}", value, min=low, max=high)
    return parameters


def lmfit_residuals(parameters, model, t, y, sigma):
    return (model(t, *parameters.valuesdict().values()) - y) / sigma


def restarted(peer, model, data, box, budget, enough, seed):
    """The least sum of squares from random starts, by decades where the box allows it.

    The run ends early at `enough`, which only saves time.
    """
    (t, y, sigma), rng, spent, least = data, np.random.default_rng(seed), 0, np.inf

    def residuals(p):
        nonlocal spent, least
        if spent == budget or least <= enough:
            raise Over
        gaps = np.nan_to_num((model(t, *p) - y) / sigma, nan=1e100).clip(-1e100, 1e100)
        spent, least = spent + 1, min(least, gaps @ gaps)
        return gaps

    with (
        contextlib.suppress(Over),
        np.errstate(all="ignore"),
        warnings.catch_warnings(action="ignore"),
    ):
        while True:
            share = rng.random(len(box))
            low, high = box.T
            start = low * (high / low) ** share if box.all() else low + (high - low) * share
            with contextlib.suppress(ValueError, np.linalg.LinAlgError):
                if peer == "SciPy":
                    scipy.optimize.least_squares(residuals, start, bounds=box.T, x_scale="jac")
                else:
                    call = lambda p: residuals(list(p.valuesdict().values()))  # noqa: E731
                    lmfit.minimize(call, lmfit_parameters(start, box))
    return least


def regressions(options):
    """30 hard regressions: share of runs that reach the least sum of squares to four digits"""
    rows = []
    for name, problem in list(REGRESSIONS.items())[: options.problems]:
        data, model = problem.readings(0), functools.partial(problem.model, np)
        (t, y, sigma), budget = data, 1000 * len(problem.truth)
        for kind, box in ("tenfold", problem.tenfold_box()), ("decades", problem.decades_box()):
            fit = functools.partial(
                jaxswarm.curve_fit,
                functools.partial(problem.model, jnp),
                t,
                y,
                box,
                sigma=sigma,
                runs=options.runs,
            )
            fits = {"ours": fit(), "ours, as the peers": fit(gradient=False, max_evals=budget)}
            polished = scipy.optimize.least_squares(
                lambda p, t, y, sigma, f=model: (f(t, *p) - y) / sigma,
                problem.truth,
                bounds=box.T,
                x_scale="jac",
                args=data,
            )
            ends = {label: each.fun for label, each in fits.items()}
            enough = (1 + DIGITS) * min(2 * polished.cost, *map(min, ends.values()))
            for peer in ("SciPy", "lmfit"):
                runs = range(options.peer_runs)
                ends[peer] = np.array(
                    [restarted(peer, model, data, box, budget, enough, i) for i in runs]
                )
            enough = min(enough, (1 + DIGITS) * min(map(min, ends.values())))
            shares = {label: (values <= enough).mean() for label, values in ends.items()}
            rows.append(
                {"model": name, "box": kind, **shares, "evaluations": np.median(fits["ours"].nfev)}
            )
    yield from (row for row in rows if row["ours"] < 0.95)
    for kind in ("tenfold", "decades"):
        own = [row for row in rows if row["box"] == kind]
        yield {"model": "all", "box": kind} | {
            k: np.mean([row[k] for row in own]) for k in list(rows[0])[2:]
        }


def nist(options):
    """NIST's regressions, from boxes alone: share of runs that reach the least sum of squares"""
    rows = list(_nist_rows(options))
    yield from (row for row in rows if min(row["tenfold"], row["decades"]) < 0.95)
    means = {key: np.mean([row[key] for row in rows]) for key in list(rows[0])[1:]}
    yield {"problem": f"all {len(rows)}"} | means


def _nist_rows(options):
    from sif2jax import cutest

    with jax.enable_x64():
        for name in [name for name in NIST if hasattr(cutest, name)][: options.problems]:
            problem = getattr(cutest, name)()
            residuals = jax.jit(lambda p, problem=problem: problem.constraint(p)[0])
            ends = [
                scipy.optimize.least_squares(residuals, start, x_scale="jac", max_nfev=10_000)
                for start in (getattr(cutest, name)(y0_iD=i).y0 for i in problem.provided_y0s)
            ]
            known = min(ends, key=lambda end: end.cost)
            truth, row = Regression(None, known.x, (0, 0), 0), {"problem": name}
            for kind, box in ("tenfold", truth.tenfold_box()), ("decades", truth.decades_box()):
                fits = jaxswarm.least_squares(residuals, box, runs=options.runs)
                enough = (1 + DIGITS) * min(2 * known.cost, fits.fun.min()) + 1e-20
                row |= {
                    kind: float((fits.fun <= enough).mean()),
                    f"{kind} evaluations": float(np.median(fits.nfev)),
                }
            yield row


def optimistix_fits(model, bounds, starts=16):
    """Levenberg-Marquardt from uniform starts under `vmap`, at optimistix's usual tolerances."""
    low, high = np.array(bounds, np.float32).T
    solver = optimistix.LevenbergMarquardt(rtol=1e-4, atol=1e-4)

    def fit(t, y, key):
        def residuals(p, _):
            return model(t, *p) - y

        def descend(start):
            end = optimistix.least_squares(residuals, solver, start, max_steps=50, throw=False)
            return (residuals(end.value, None) ** 2).sum()

        return jnp.nanmin(
            jax.vmap(descend)(jax.random.uniform(key, (starts, len(low)), minval=low, maxval=high))
        )

    batched = jax.jit(jax.vmap(fit, (None, 0, 0)))
    return lambda t, ys: batched(t, ys, jax.random.split(jax.random.key(0), len(ys)))


def speed(options):
    """Fits from bounds alone: share good, and time in float32 beside optimistix from 16 starts"""
    for name, model, bounds, (t, ys, good) in (
        (
            "damped cosines",
            cosine,
            curves.COSINE_BOUNDS,
            curves.cosine_series(options.rows),
        ),
        ("two peaks", two_peaks, PEAK_BOUNDS, peak_series(options.rows // 2)),
    )[: options.problems]:
        ours = functools.partial(jaxswarm.curve_fit, model, t, ys, bounds)
        theirs = functools.partial(optimistix_fits(model, bounds), np.float32(t), np.float32(ys))
        default, _, _ = ours(), ours(dtype=jnp.float32), parts.timed(theirs)
        fits, seconds = parts.timed(ours, dtype=jnp.float32)
        sums, their_seconds = parts.timed(theirs)
        shares = {"good": default.fun, "good in float32": fits.fun, "optimistix good": sums}
        yield (
            {"model": name}
            | {k: float(np.mean(v / len(t) <= good)) for k, v in shares.items()}
            | {
                "evaluations": float(fits.nfev.mean()),
                "ms a fit": 1e3 * seconds / len(ys),
                "times as fast": their_seconds / seconds,
            }
        )


def million(options):
    """One call, in which each damped cosine has its own bounds and start"""
    count = options.rows * (1 if options.tiny else 500)
    t, ys, good = np.linspace(0, 6, 40), np.empty((count, 40)), np.empty(count)
    for first in range(0, count, options.rows):  # In parts, so that the data's peak stays low.
        rows = slice(first, first + options.rows)
        _, ys[rows], good[rows] = curves.cosine_series(options.rows, first)
    tallest = np.maximum(ys.max(axis=1), -ys.min(axis=1))
    bounds = [(0, 4 * tallest), *curves.COSINE_BOUNDS[1:]]
    starts = np.column_stack(np.broadcast_arrays(tallest, 1, 5, 0))
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    fits, seconds = parts.timed(
        jaxswarm.curve_fit, cosine, t, ys, bounds, bounds_axes=0, x0=starts, x0_axes=0
    )
    growth = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    yield {
        "fits": count,
        "good": (fits.fun / len(t) <= good).mean(),
        "seconds": seconds,
        "MB beyond the data": growth >> 10,
    }


if __name__ == "__main__":
    sizes = {"rows": (2000, 2), "runs": (40, 2), "peer_runs": (5, 1), "problems": (None, 1)}
    parts.main(__file__, __doc__, [million, errors, regressions, nist, speed], **sizes)
