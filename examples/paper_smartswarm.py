"""Reruns Mostein (2023): SmartSwarm against PSO and a random swarm, in nine cases.

Trains the thesis's actor for each case on shifted copies of its function, and sets the results
beside the printed ones. The shipped "smartswarm", which has seen none of these functions, and PSO
as the thesis describes it run on the same evaluations.

    python examples/paper_smartswarm.py [--quick] [--printed] [--seed 0] [--out FOLDER] [--resume]
"""

import argparse
import dataclasses
import math
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import jaxswarm
from jaxswarm import objectives
from jaxswarm.experiments import SweepResult
from jaxswarm.experiments.text import as_markdown
from jaxswarm.learning.smartswarm_recipes import PRINTED_PPO
from jaxswarm.policies.smartswarm import CoordinatePSO, RandomSwarm, ThesisSmartSwarm

BOXES = {"rastrigin": (-5.12, 5.12), "sphere": (-10, 10), "rosenbrock": (-5, 10)}
THESIS_STEPS = {2: 35e6, 5: 50e6, 10: 100e6}
CANDIDATES = 12  # Actors to choose among, on 2-D Rastrigin.
METHODS = ("SmartSwarm", "thesis PSO", "random")
# For each of METHODS, the printed mean of the best value, and of the improvement in percent.
PRINTED = {
    ("rastrigin", 2): ((0.00555, 0.00177, 0.531), (99.9, 99.97, 88.332)),
    ("rastrigin", 5): ((13.602, 2.816, 12.661), (62.457, 92.175, 65.866)),
    ("rastrigin", 10): ((70.154, 26.05, 64.921), (31.884, 75.797, 38.604)),
    ("sphere", 2): ((2.571e-4, 2.447e-5, 0.01771), (99.933, 99.997, 96.278)),
    ("sphere", 5): ((2.178, 0.0199, 4.9256), (89.804, 99.877, 80.16)),
    ("sphere", 10): ((51.719, 0.796, 50.431), (56.443, 99.289, 56.029)),
    ("rosenbrock", 2): ((0.025, 3.158e-4, 0.05613), (99.144, 99.937, 96.603)),
    ("rosenbrock", 5): ((13.416, 2.625, 93.934), (97.285, 99.702, 86.645)),
    ("rosenbrock", 10): ((5089.6, 45.79, 5625.7), (66.533, 99.639, 58.699)),
}


class Case:
    def __init__(self, name, dimension, options):
        self.name, self.dimension, self.options = name, dimension, options
        self.problem = objectives.problem(name, dimension, box=BOXES[name])
        self.size, self.steps = 50 if dimension == 2 else 100, 100 * dimension
        self.max_evals = self.size * (1 + self.steps)
        # Rosenbrock's particles start within 5 of zero.
        region = (0.0, 2 / 3 if name == "rosenbrock" else 1.0)
        self.swarm = {"n_particles": self.size, "start_region": region}

    def train(self, log_deviation, seed=0, iterations=60, size=16, searches=None, **settings):
        """Many small swarms show the actor the bad starts that a few large ones would not."""
        policy = ThesisSmartSwarm(initial_deviation=math.exp(log_deviation), **self.swarm)
        ppo = jaxswarm.PPO.for_policy(policy, **settings)
        searches = searches or {2: 32, 5: 16, 10: 12}[self.dimension]
        if self.options.printed:
            ppo, size, searches = PRINTED_PPO, self.size, math.ceil(4096 / self.steps)
            iterations = round(THESIS_STEPS[self.dimension] / (searches * self.max_evals))
        seed += CANDIDATES * self.options.seed
        iterations = 6 if self.options.quick else iterations
        name = f"{self.name}_{self.dimension}_{log_deviation}_{seed}_{iterations}.checkpoint"
        return jaxswarm.train(
            policy.replace(n_particles=size), self.shifted, self.problem.bounds,
            args=(self.shifts(1000, 0),), in_axes=0, max_evals=size * (1 + self.steps),
            iterations=iterations, problems=searches, rollouts=1, ppo=ppo, seed=seed,
            checkpoint=self.options.out / name, resume=True, dtype="float32",
        )  # fmt: skip

    def trained(self):
        if (self.name, self.dimension) != ("rastrigin", 2) or self.options.printed:
            return self.train(-1 if self.dimension == 2 else -0.5)
        # One search in a hundred that sticks in the wrong well triples the printed mean, and most
        # actors grow that greedy. So train a dozen briefly, and choose on other shifted copies.
        brief = {"iterations": 30, "size": 50, "searches": 6, "discount": 0, "entropy_weight": 0.1}
        candidates = [self.train(-1, seed, **brief) for seed in range(CANDIDATES)]
        copies = [
            objectives.Problem("copy", self.shifted, self.problem.bounds, (shift,), instance=i)
            for i, shift in enumerate(self.shifts(10, 1))
        ]
        trial = self.sweep({i: each.policy for i, each in enumerate(candidates)}, copies)
        return candidates[int(min(trial.optimizers, key=lambda i: trial.mean(i).mean))]

    def compare(self, actor):
        ours = jaxswarm.load_policy("smartswarm").replace(n_particles=self.size)
        table_5_1 = {"topology": "global", "inertia": 0.7, "cognitive": 1.5, "social": 2.0}
        policies = {
            "SmartSwarm": actor.replace(n_particles=self.size),
            "thesis PSO": CoordinatePSO(**self.swarm),
            "random": RandomSwarm(**self.swarm),
            "PSO": jaxswarm.PSO(n_particles=self.size, **table_5_1),
            "ours": ours,
            "ours untrained": ours.replace(params=ours.initial_params(0)),
        }
        return self.sweep(policies, [self.problem], history=1 + self.steps)

    def sweep(self, policies, problems, history=1):
        return jaxswarm.sweep(
            policies, problems, runs=10 if self.options.quick else 100, max_evals=self.max_evals,
            history=history, checkpoint=self.options.out / "runs.sqlite", resume=True,
            dtype="float32",
        )  # fmt: skip

    def shifts(self, count, seed):
        reach = np.ptp(BOXES[self.name]) / 4
        return np.random.default_rng(seed).uniform(-reach, reach, (count, self.dimension))

    @property
    def shifted(self):
        function = self.problem.fun
        return lambda x, shift: function(x - shift)


def measured(results, measure, label=None):
    """The results with another figure in place of each run's best; history has a column a step."""
    return SweepResult(
        dataclasses.replace(
            cell,
            optimizer=label or cell.optimizer,
            runs=cell.runs._replace(fun=measure(cell.runs.history)),
        )
        for cell in results.cells
    )


def beside_print(results, which, digits):
    rows = {}
    for row in results.summary():
        case, label = (row["problem"], row["dimension"]), row["optimizer"]
        printed = dict(zip(METHODS, PRINTED[case][which], strict=True))
        text = f"{row['mean']:{digits}}"
        text += f" ({printed[label]:{digits}})" if label in printed else ""
        rows.setdefault(case, {"case": "{} {}-D".format(*case)})[label] = text
    return as_markdown(list(rows.values()))


def training_figure(logs):
    figure = Figure((12, 6), layout="constrained")
    axes = figure.subplots(2, 2, sharex=True).ravel()
    titles = "deviation of the action", "best value", "mean reward", "iteration of the best find"
    for (name, dimension), log in logs.items():
        column = {key: np.array([row[key] for row in log]) for key in log[0]}
        deviation = np.exp(column["entropy"]) / math.sqrt(2 * math.pi * math.e)
        curves = deviation, column["best"], column["reward"], 100 * column["found_at"]
        style = f"C{list(BOXES).index(name)}" + {2: "-", 5: "--", 10: ":"}[dimension]
        for ax, title, curve in zip(axes, titles, curves, strict=True):
            ax.plot(column["iteration"], curve, style, lw=1.2, label=f"{name} {dimension}-D")
            ax.set(title=title, yscale="log" if title in titles[:2] else "linear")
    figure.legend(*axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.supxlabel("PPO update")
    return figure


def sphere_figure(trainings):
    figure = Figure((10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    for log_deviation, training in trainings.items():
        left.semilogy([row["best"] for row in training.log], label=f"exp({log_deviation})")
    left.set(title="Sphere 2-D: best value in training", xlabel="PPO update")
    left.legend(title="starting deviation")
    actor, reach = trainings[-1].policy, np.linspace(-0.2, 0.2, 81)
    observation = np.tile(actor.params["mean"], (len(reach), len(reach), 1))
    observation[..., 1], observation[..., 0] = np.meshgrid(reach, reach)
    response = right.pcolormesh(reach, reach, np.tanh(actor.normal(observation)[0]), cmap="RdBu_r")
    response.set_clim(-1, 1)
    figure.colorbar(response, label="velocity / top speed")
    right.set(title="The actor's response", xlabel="(personal best - x) / W")
    right.set(ylabel="(global best - x) / W")
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one case, briefly")
    parser.add_argument("--printed", action="store_true", help="the thesis's PPO and steps; slow")
    parser.add_argument("--seed", type=int, default=0, help="of the training")
    parser.add_argument("--out", type=Path, default=Path("results/smartswarm"), help="a new folder")
    parser.add_argument("--resume", action="store_true", help="reuse the work saved in --out")
    options = parser.parse_args(arguments)
    out = options.out
    if not options.resume and any(out.glob("*")):
        parser.error(f"{out} is not empty; add --resume, or give another --out")

    trainings, results = {}, SweepResult([])
    for key in [("sphere", 2)] if options.quick else PRINTED:
        print("{} {}-D".format(*key), flush=True)
        case = Case(*key, options)
        trainings[key] = case.trained()
        results += case.compare(trainings[key].policy)
    deviations = {-1: trainings["sphere", 2], -0.5: Case("sphere", 2, options).train(-0.5)}

    brief = measured(results.select("PSO"), lambda best: best[:, 100], "PSO, 100 iterations")
    improvement = measured(results, lambda best: 100 * (1 - best[:, -1] / best[:, 0]))
    tables = {
        "Mean best value (printed)": beside_print(results + brief, 0, ".3g"),
        "Mean improvement on the initial best, % (printed)": beside_print(improvement, 1, ".3f"),
        "Spread, and rank tests against ours": results.table(reference="ours"),
    }
    report = "\n".join(f"## {title}\n\n{table}\n" for title, table in tables.items())
    print(report)
    (out / "tables.md").write_text(report, encoding="utf-8")
    results.to_csv(out / "records.csv", overwrite=options.resume)
    logs = {key: training.log for key, training in trainings.items()}
    training_figure(logs).savefig(out / "smartswarm_training.png", dpi=75)
    sphere_figure(deviations).savefig(out / "smartswarm_sphere.png", dpi=75)
    return results


if __name__ == "__main__":
    main()
