"""Search quality on problems that people have, at default settings, beside other libraries.

python benchmarks/real_problems.py    # every part: about a CPU-minute each
python benchmarks/real_problems.py cosines --policies pso mine.safetensors --no-peers
"""

import jax.numpy as jnp
import numpy as np
import real_cases as cases
from parts import parser_for, run, timed
from peers import pycma
from real_cases import fertility
from real_peers import constrained_evolution, restarted_lbfgsb

import jaxswarm
from jaxswarm.policies import DEFAULT


def cosines(options):
    """2,000 damped cosines; a fit is good within 1.05 times the true curve's loss"""
    t, series, good = cases.cosine_series()

    def row(label, budget, losses, seconds):
        share = f"{np.mean(losses <= good[: len(losses)]):.2%}"
        cost = round(1e3 * seconds / len(losses), 2)
        names = "optimizer", "evaluations", "fits", "good", "ms a fit"
        return dict(zip(names, (label, budget, len(losses), share, cost), strict=True))

    for policy in options.policies:
        cases.fit_cosines(t, series, policy=policy, max_evals=6000, target=np.inf)  # Compiles.
        for budget in (6000, None):
            fits, seconds = timed(cases.fit_cosines, t, series, policy=policy, max_evals=budget)
            yield row(policy, budget or f"{fits.nfev.max()} (default)", fits.fun, seconds)
    if options.peers:
        measured = timed(cases.scipy_fits, cases.cosine_loss, cases.COSINE_BOUNDS, t, series[:100])
        yield row("differential_evolution", "its default", *measured)


def fertility_fits(options):
    """Fertility declines, warm, against SciPy's differential evolution at its defaults"""
    years, rates = cases.fertility_rates()
    if options.peers:
        bounds = fertility.BOUNDS.values()
        theirs, their_seconds = timed(cases.scipy_fits, cases.fertility_loss, bounds, years, rates)
        yield {"optimizer": "differential_evolution", "mean loss": theirs.mean()} | {
            "seconds": round(their_seconds, 3)
        }
    for policy in options.policies:
        cases.fit_fertility(years, rates, policy=policy)  # Compiles.
        fits, seconds = timed(cases.fit_fertility, years, rates, policy=policy)
        ours = cases.fertility_losses(fits, years, rates)
        row = {"optimizer": policy, "mean loss": ours.mean(), "seconds": round(seconds, 3)}
        if options.peers:
            row["times as fast"] = round(their_seconds / seconds, 1)
            row["within 1% of SciPy"] = f"{np.mean(ours <= 1.01 * theirs):.1%} of {len(ours)}"
            row["over 1% better"] = f"{np.mean(ours < 0.99 * theirs):.1%}"
        yield row


def constraints(options):
    """Constrained designs, 12,000 evaluations; solved is feasible and within 0.1% of the best"""
    for problem in (cases.pressure_vessel(), cases.hock_schittkowski(), cases.least_variance()):
        results = jaxswarm.sweep(options.policies, [problem], runs=200, max_evals=12_000)
        if options.peers:
            peers = {"differential_evolution": constrained_evolution}
            results += jaxswarm.sweep(peers, [problem], runs=options.peer_runs, max_evals=12_000)
        for row in shares(results, 1e-3 * problem.optimum):
            del row["median evaluations"]  # SciPy's count leaves out its infeasible points.
            feasible = np.isfinite(results.select(row["optimizer"]).values())
            yield row | {"feasible": f"{feasible.mean():.1%}"}


def regressions(options):
    """Badly scaled regressions in float64; solved is within 1% of the least loss"""
    instances = range(options.peer_runs)
    problems = [cases.regression(name, index) for name in cases.REGRESSIONS for index in instances]
    return with_and_without_gradients(problems, options, tolerance=1e-2, runs=4, peer_runs=1)


def clusters(options):
    """Lennard-Jones clusters in float64; solved is within 0.001 of the lowest known energy"""
    problems = [cases.lennard_jones(atoms) for atoms in cases.CLUSTERS]
    return with_and_without_gradients(problems, options, 1e-3, 20, options.peer_runs)


def nans(options):
    """A 10-D bowl that returns NaN, 10,000 evaluations; solved is within 1e-6"""
    problems = [cases.nan_region(), cases.nan_calls()]
    results = jaxswarm.sweep(options.policies, problems, runs=20, max_evals=10_000, tolerance=1e-6)
    yield from shares(results, 1e-6)
    for policy in options.policies:
        hopeless = jaxswarm.minimize(lambda x: x.sum() * jnp.nan, [(-5, 5)] * 10, policy=policy)
        row = {"problem": "always NaN", "optimizer": policy, "runs": 1}
        yield row | {"median evaluations": int(hopeless.nfev), "message": hopeless.message}


def with_and_without_gradients(problems, options, tolerance, runs, peer_runs):
    """L-BFGS-B is the peer for searches with gradients, and pycma for those without."""
    plan = {"evals_per_dimension": options.evals_per_dimension, "tolerance": tolerance}
    blind = {f"{policy}, gradient=False": policy for policy in options.policies}
    results = jaxswarm.sweep(options.policies, problems, runs=runs, **plan)
    results += jaxswarm.sweep(blind, problems, runs=runs, gradient=False, **plan)
    if options.peers:
        peers = {"L-BFGS-B, restarted": restarted_lbfgsb(problems), "pycma": pycma}
        results += jaxswarm.sweep(peers, problems, runs=peer_runs, **plan)
    return shares(results, tolerance)


def shares(results, tolerance):
    """For each problem and optimiser, the share of runs whose error is within the tolerance."""
    for row in results.summary("error"):
        part = results.select(row["optimizer"], row["problem"])
        yield {name: row[name] for name in ("problem", "dimension", "optimizer", "runs")} | {
            "solved": f"{np.mean(part.values('error') <= tolerance):.1%}",
            "median error": f"{row['median']:.2g}",
            "median evaluations": int(np.median(part.values("nfev"))),
        }


PARTS = {
    "cosines": cosines,
    "fertility": fertility_fits,
    "constraints": constraints,
    "regressions": regressions,
    "clusters": clusters,
    "nans": nans,
}


def main():
    parser = parser_for(PARTS, __doc__)
    parser.add_argument("--policies", nargs="+", default=[DEFAULT], help="names or files")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--peer-runs", type=int, default=10, help="and data sets a regression")
    parser.add_argument(
        "--evals-per-dimension", type=int, default=1000, help="of regressions and clusters"
    )
    run(PARTS, parser)


if __name__ == "__main__":
    main()
