"""Search quality on COCO's 24 BBOB functions, beside other libraries.

    python benchmarks/bbob.py                       # everything: about an hour of one core
    python benchmarks/bbob.py --policies portfolio schedule random --peers pycma --dimensions 10

A run's score is the share of 51 targets (errors from 1e2 to 1e-8) that it reaches. Finished runs
are kept in the output folder and reused, so a later call only runs what is new or has changed.
"""

import argparse
from pathlib import Path

import ioh
from peers import FOR_SMALL_BUDGETS, PEERS

import jaxswarm
from jaxswarm.experiments.text import as_markdown
from jaxswarm.objectives import Problem

GROUPS = {
    "separable": range(1, 6),
    "moderate": range(6, 10),
    "ill-conditioned": range(10, 15),
    "multimodal": range(15, 20),
    "weak structure": range(20, 25),
}
CONTROLLERS = ("schedule", "random")


def name_of(function):
    return f"f{function:02}"


def problem(function, dimension, instance):
    fun = ioh.get_problem(function, instance, dimension)
    bounds = [(-5, 5)] * dimension
    return Problem(name_of(function), fun, bounds, (), fun.optimum.y, instance=instance, jit=False)


def policy(name):
    if name in CONTROLLERS:
        return jaxswarm.load_policy("portfolio").replace(controller=name)
    return jaxswarm.load_policy(name)


def scores(parts, labels):
    """A row for each part of the results, and a column for each optimiser."""
    return as_markdown(
        [
            {"": title} | {label: f"{part.mean(label, 'score'):.3f}" for label in labels}
            for title, part in parts.items()
        ]
    )


def leads(parts, first, others):
    return as_markdown(
        [
            {"": title} | {o: f"{part.difference(first, o, 'score'):+.3f}" for o in others}
            for title, part in parts.items()
        ]
    )


def report(results, dimensions, budget):
    """The overall tables, and those by group and by function."""
    first, *others = labels = results.optimizers
    by_dimension = {f"{d}-D": results.select(dimension=d) for d in dimensions}
    overall = [f"# {budget} evaluations per dimension: scores, with 95% intervals"]
    overall += [scores(by_dimension, labels)]
    if others:
        overall += [f"## Lead of {first}, paired by instance", leads(by_dimension, first, others)]
    details = []
    for title, part in by_dimension.items():
        groups = {name: part.select(problem=list(map(name_of, fs))) for name, fs in GROUPS.items()}
        functions = {name_of(f): part.select(problem=name_of(f)) for f in range(1, 25)}
        details += [f"## {title}", scores(groups, labels), scores(functions, labels)]
    return "\n\n".join(overall), "\n\n".join(details)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--policies",
        nargs="*",
        default=["portfolio"],
        help="names or files; 'schedule' and 'random' are the portfolio under those controllers",
    )
    parser.add_argument(
        "--peers", nargs="*", default=list(PEERS), choices=[*PEERS, *FOR_SMALL_BUDGETS]
    )
    parser.add_argument("--dimensions", nargs="+", type=int, default=[2, 5, 10, 20, 40])
    parser.add_argument("--budgets", nargs="+", type=int, default=[1000, 100], help="per dimension")
    parser.add_argument("--instances", type=int, help="default: 15 up to 10-D, and 3 above")
    parser.add_argument("--out", type=Path, default=Path("results/bbob"))
    args = parser.parse_args()

    optimizers = {name: policy(name) for name in args.policies}
    optimizers |= {name: (PEERS | FOR_SMALL_BUDGETS)[name] for name in args.peers}
    for budget in args.budgets:
        problems = [
            problem(function, dimension, instance + 1)
            for dimension in args.dimensions
            for instance in range(args.instances or (15 if dimension <= 10 else 3))
            for function in range(1, 25)
        ]
        results = jaxswarm.sweep(
            optimizers,
            problems,
            runs=1,
            evals_per_dimension=budget,
            tolerance=1e-8,
            history=200,
            checkpoint=args.out / "cells.sqlite",
            resume=True,
            progress=True,
        )
        overall, details = report(results, args.dimensions, budget)
        print(overall, end="\n\n")
        (args.out / f"scores_{budget}.md").write_text(f"{overall}\n\n{details}\n", "utf-8")
        results.to_csv(args.out / f"records_{budget}.csv", overwrite=True)
        results.plot_targets().savefig(args.out / f"targets_{budget}.png", dpi=100)
    print(f"Scores by group and function, records and curves are in {args.out}")


if __name__ == "__main__":
    main()
