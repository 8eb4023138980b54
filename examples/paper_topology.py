"""Reruns Lira, Macedo, Siqueira and Bastos-Filho (2023): PPO picks PSO's topology.

For 10 and for 30 dimensions it trains an agent on plain Rastrigin alone, and then compares it
with the three fixed topologies, and with random switching, on three Rastrigins.

    python examples/paper_topology.py [--quick] [--paper-ppo] [--seed 0] [--out FOLDER] [--resume]
"""

import argparse
import dataclasses
from pathlib import Path

import jaxswarm
from jaxswarm import PPO, PSO, TopologySwitch, objectives
from jaxswarm.experiments import SweepResult
from jaxswarm.experiments.text import as_markdown
from jaxswarm.learning.recipes import RECIPES, plain_rastrigin

FUNCTIONS = ["rastrigin", "shifted_rastrigin", "shifted_rotated_rastrigin"]
PARTICLES, INSTANCES, RUNS = 20, 10, 5
RIVALS = {
    "local": PSO(PARTICLES, "ring"),
    "global": PSO(PARTICLES, "global"),
    "dynamic": PSO(PARTICLES, "dynamic"),
    "random": TopologySwitch(PARTICLES),
}
PAPER_PPO = PPO(
    learning_rate=5e-5,
    final_rate=1.0,
    clip=0.3,
    entropy_weight=0.0,
    discount=0.99,
    gae_lambda=1.0,
    compare_rollouts=False,
    haste=0.0,
    epochs=30,
    minibatch=4000,
)
# The means of Table 1 for the agent, local, global and dynamic, and its marks for the last three.
PRINTED = {
    (10, "rastrigin"): ([4.68, 7.14, 8.82, 5.31], "++="),
    (10, "shifted_rastrigin"): ([-322.00, -319.32, -313.48, -322.08], "++="),
    (10, "shifted_rotated_rastrigin"): ([-314.88, -308.07, -290.47, -311.99], "++="),
    (30, "rastrigin"): ([33.94, 54.56, 56.01, 36.28], "++="),
    (30, "shifted_rastrigin"): ([-251.67, -213.52, -200.68, -253.84], "++="),
    (30, "shifted_rotated_rastrigin"): ([-169.35, -128.81, -77.30, -153.95], "+++"),
}
MARKS = {None: "", "worse": "+", "tie": "=", "better": "-"}


def train(dimension, options):
    task = plain_rastrigin(dimension, problems=4)
    settings = {"ppo": RECIPES["topology"]["ppo"], "iterations": 12 * dimension, "rollouts": 64}
    if options.paper_ppo:  # 100 searches make the paper's 20,000 decisions an iteration.
        task = dataclasses.replace(task, tolerance=1e-20)
        settings = {"ppo": PAPER_PPO, "iterations": 500, "rollouts": 25}
    if options.quick:
        settings |= {"iterations": 2, "rollouts": 2}
    checkpoint = options.out / f"training_{dimension}_{options.seed}.checkpoint"
    saving = {"checkpoint": checkpoint, "resume": True, "progress": True, "seed": options.seed}
    return jaxswarm.train(TopologySwitch(PARTICLES), family=lambda _: [task], **settings, **saving)


def table_1(results):
    """Our rows over the printed ones, and the means that are two standard errors worse."""
    rows, behind = {}, []
    for each in results.summary(reference="agent"):
        case, label = (each["dimension"], each["problem"]), each["optimizer"]
        ours = rows.setdefault((case, "ours"), {"problem": f"{case[1]}, {case[0]}-D", "": "ours"})
        ours[label] = f"{each['mean']:.2f} ({each['std']:.2f}) {MARKS[each['verdict']]}"
        if label != "random":
            (means, marks), column = PRINTED[case], results.optimizers.index(label)
            printed = rows.setdefault((case, "printed"), {"": "printed"})
            printed[label] = f"{means[column]:.2f} {f' {marks}'[column]}"
            if each["mean"] - 2 * each["std"] / each["runs"] ** 0.5 > means[column]:
                behind.append(f"{label} on {ours['problem']}")
    return (
        f"{as_markdown(list(rows.values()))}\n\n"
        "Mean (deviation). By Wilcoxon's test at 5%, the agent wins +, ties = or loses -.\n"
        f"Over two standard errors worse than printed: {'; '.join(behind) or 'none'}.\n"
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="one small case, barely trained")
    parser.add_argument("--paper-ppo", action="store_true", help="the printed settings: slower")
    parser.add_argument("--seed", type=int, default=0, help="of the training")
    parser.add_argument("--out", type=Path, default=Path("results/topology"), help="a new folder")
    parser.add_argument("--resume", action="store_true", help="reuse the work saved in --out")
    options = parser.parse_args(arguments)
    out = options.out
    if not options.resume and any(out.glob("*")):
        parser.error(f"{out} is not empty; add --resume, or give another --out")
    functions, dimensions = (FUNCTIONS[:1], [10]) if options.quick else (FUNCTIONS, [10, 30])

    results = SweepResult([])
    for dimension in dimensions:
        agent = train(dimension, options).policy
        jaxswarm.save_policy(agent, out / f"agent_{dimension}.safetensors")
        problems = [
            objectives.problem(name, dimension, instance=instance)
            for name in functions
            for instance in range(INSTANCES)
        ]
        results += jaxswarm.sweep(
            {"agent": agent} | RIVALS,
            problems,
            dtype="float32",
            runs=RUNS,
            max_evals=20_000,
            progress=True,
            checkpoint=out / "runs.sqlite",
            resume=True,
        )

    report = table_1(results)
    print(report)
    (out / "table.md").write_text(report, encoding="utf-8")
    results.to_csv(out / "records.csv", overwrite=options.resume)
    results.plot_boxes().savefig(out / "topology_boxes.png", dpi=70)
    results.plot_convergence("iterations").savefig(out / "topology_convergence.png", dpi=70)
    results.plot_choices("agent").savefig(out / "topology_choices.png", dpi=70)
    return results


if __name__ == "__main__":
    main()
