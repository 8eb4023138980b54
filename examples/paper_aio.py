"""Reruns Mofrad and Chang (2018): AIO against PSO on five functions, in float64.

The paper compares the two after equal iterations, when AIO has used ten times the evaluations.
This does both that and the comparison at equal evaluations, and then takes AIO apart.

    python examples/paper_aio.py [--quick] [--out results/aio] [--resume]
"""

import argparse
from pathlib import Path

import numpy as np

import jaxswarm
from jaxswarm.policies.aio import ParticleSwarm

FUNCTIONS = ["sphere", "rosenbrock", "ackley", "griewank", "rastrigin"]
PARTICLES, SWARMS = 50, 5
AIO = jaxswarm.AIO(n_particles=PARTICLES, n_swarms=SWARMS)
PSO = jaxswarm.PSO(
    PARTICLES, "global", inertia=0.74, cognitive=1.49445, social=1.49445, max_speed=0.4
)
ABLATIONS = {
    "frozen automata": AIO.replace(reward_rate=0.0, penalty_rate=0.0),
    "one population": AIO.replace(populations=(ParticleSwarm(),)),
}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one small function, briefly")
    parser.add_argument("--out", type=Path, default=Path("results/aio"), help="a new folder")
    parser.add_argument("--resume", action="store_true", help="reuse the runs saved in --out")
    options = parser.parse_args(arguments)
    out = options.out
    if not options.resume and any(out.glob("*")):
        parser.error(f"{out} is not empty; add --resume, or give another --out")
    functions, dimension, iterations = FUNCTIONS, 30, 10_000
    if options.quick:
        functions, dimension, iterations = ["rastrigin"], 10, 100

    def sweep(policies, functions, evals_per_iteration=AIO.n_points * SWARMS):
        return jaxswarm.sweep(
            policies,
            functions,
            dimensions=[dimension],
            runs=10,
            max_evals=iterations * evals_per_iteration,
            history=200,
            checkpoint=out / "runs.sqlite",
            resume=True,
            progress=True,
        )

    by_evaluations = sweep({"PSO": PSO, "AIO": AIO}, functions)
    by_iterations = sweep({"PSO": PSO}, functions, PARTICLES) + by_evaluations.select("AIO")
    hard = [name for name in functions if name not in ("sphere", "ackley")]
    ablated = sweep(ABLATIONS, hard)
    apart = by_evaluations.select("AIO", hard) + ablated
    tables = {
        "Equal iterations, as in the paper": by_iterations.table(reference="PSO"),
        "Equal evaluations": by_evaluations.table(reference="PSO"),
        "Parts of AIO taken away": apart.table(),
    }
    report = "\n".join(f"## {title}\n\n{table}\n" for title, table in tables.items())
    print(report)
    (out / "tables.md").write_text(report, encoding="utf-8")
    (by_evaluations + ablated).to_csv(out / "records.csv", overwrite=options.resume)
    # Sphere's axis spans over 300 decades, a ratio that overflows harmlessly in matplotlib.
    with np.errstate(over="ignore"):
        by_iterations.plot_convergence("iterations").savefig(out / "aio_iterations.png", dpi=80)
        by_evaluations.plot_convergence("evaluations").savefig(out / "aio_evaluations.png", dpi=80)
    return {"equal iterations": by_iterations, "equal evaluations": by_evaluations, "parts": apart}


if __name__ == "__main__":
    main()
