"""The three papers' examples, with several training seeds. It redraws the docs' pictures."""

import contextlib
import io
import runpy
import shutil
import tempfile
from pathlib import Path

import parts

ROOT = Path(__file__).parents[1]


def rerun(name, options, seeds):
    """The example's names, and what it returns under each seed."""
    example, found = runpy.run_path(str(ROOT / "examples" / f"paper_{name}.py")), []
    with tempfile.TemporaryDirectory() as out, contextlib.redirect_stdout(io.StringIO()):
        for seed in reversed(range(seeds)):  # The pictures that are left are those of seed 0.
            chosen = ["--quick"] * options.tiny + ["--seed", str(seed)] * (seed > 0)
            found.insert(0, example["main"](["--out", out, "--resume", *chosen]))
        for picture in [] if options.tiny else Path(out).glob("*.png"):
            shutil.copy(picture, ROOT / "docs" / "images")
    return example, found


def by_case(results, **keywords):
    """A sweep's summary, by problem and dimension, and then by optimiser."""
    cases = {}
    for row in results.summary(**keywords):
        cases.setdefault((row["problem"], row["dimension"]), {})[row["optimizer"]] = row
    return cases


def smartswarm(options):
    """Mean best value of 100 runs, with the thesis's in brackets"""
    example, found = rerun("smartswarm", options, options.seeds)
    each = list(map(by_case, found))
    for case, first in each[0].items():
        means = {label: f"{row['mean']:.3g}" for label, row in first.items()}
        means["SmartSwarm"] = ", ".join(f"{seed[case]['SmartSwarm']['mean']:.3g}" for seed in each)
        for label, printed in zip(example["METHODS"], example["PRINTED"][case][0], strict=True):
            means[label] += f" ({printed:.3g})"
        yield {"case": "{} {}-D".format(*case)} | means


def topology(options):
    """Mean best value of 50 runs, with the paper's in brackets"""
    example, found = rerun("topology", options, options.seeds)
    each = [by_case(results, reference="agent") for results in found]
    for case, first in each[0].items():
        means = {"agent": ", ".join(f"{seed[case]['agent']['mean']:.1f}" for seed in each)}
        for label in example["RIVALS"]:
            marks = "".join(example["MARKS"][seed[case][label]["verdict"]] for seed in each)
            means[label] = f"{first[label]['mean']:.1f} {marks}"
        for label, printed in zip(list(means), example["PRINTED"][case[::-1]][0], strict=False):
            means[label] += f" ({printed:.1f})"
        yield {"case": "{} {}-D".format(*case).replace("_", " ")} | means


def aio(options):
    """Mean and median error of 10 runs; a star is a difference from AIO by Wilcoxon's test"""
    _, (results,) = rerun("aio", options, 1)
    rows = {}
    for title, compared in results.items():
        for (problem, _), own in by_case(compared, reference="AIO").items():
            for label, row in own.items():
                star = " *" * (row["verdict"] in ("better", "worse"))
                cell = f"{row['mean']:.2g}, {row['median']:.2g}{star}"
                column = f"PSO, {title}" if label == "PSO" else label
                rows.setdefault(problem, {"function": problem, "AIO": ""})[column] = cell
    return rows.values()


if __name__ == "__main__":
    parts.main(__file__, __doc__, [smartswarm, topology, aio], seeds=(3, 1))
