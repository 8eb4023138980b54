import csv
import runpy
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jaxswarm
from jaxswarm import cli
from jaxswarm.experiments import selfcheck
from jaxswarm.learning import recipes, training

XML = """<data><algorithm><dimension>2</dimension><population>8</population>
<max_iteration>100</max_iteration></algorithm></data>"""
MODULE = """
import jaxswarm

def bowl(x):
    return ((x - 1) ** 2).sum()

def untraceable(x):
    return float(x[0])

def broken(x):
    return 1 / 0

def midpoint(fun, problem, max_evals, seed):
    fun(problem.bounds.mean(1))

posed = jaxswarm.objectives.Problem("posed", bowl, [(0, 4), (0, 8)], optimum=0.0)
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs a command line in a folder of its own; gives the exit status and what was printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("mine.py").write_text(MODULE)
    Path("pso.xml").write_text(XML)

    def command(line):
        monkeypatch.setattr(sys, "argv", ["jaxswarm", *line.split()])
        with pytest.raises(SystemExit) as stopped:
            runpy.run_module("jaxswarm", run_name="__main__")
        return stopped.value.code, "".join(capsys.readouterr())

    yield command
    sys.modules.pop("mine", None)


def rows_of(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def interrupt_at(call, function):
    calls = iter(range(1, 100))

    def interrupted(*args, **options):
        if next(calls) == call:
            raise KeyboardInterrupt
        return function(*args, **options)

    return interrupted


@pytest.mark.parametrize("name", ["run", "bench", "train", "check"])
def test_help(command, name):
    status, text = command(f"{name} --help")
    assert status == 0
    assert f"Usage: jaxswarm {name}" in text


def test_run_follows_the_file_in_float64(command):
    status, text = command("run pso.xml --function sphere --runs 3 --out here")
    assert status == 0
    assert "PSO: 800 evaluations" in text
    assert Path("here/table.md").read_text() in text
    assert sorted(path.name for path in Path("here").iterdir()) == sorted(cli._RESULT_FILES)
    rows = rows_of("here/records.csv")
    sizes = [(row["dimension"], row["nfev"], row["nit"]) for row in rows]
    assert sizes == [("2", "800", "100")] * 3
    values = np.array([float(row["fun"]) for row in rows])
    assert values.max() < 1e-3
    assert (values.astype(np.float32) != values).any()


def test_bench_takes_what_users_wrote_and_resumes(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    module = sys.modules[jaxswarm.sweep.__module__]
    monkeypatch.setattr(module, "run_peer", interrupt_at(2, module.run_peer))
    jaxswarm.save_policy(jaxswarm.PSO(8, "global"), "saved.safetensors")
    line = (
        "bench -p saved.safetensors -p mine:midpoint -f mine:bowl -f mine:posed -d 2 "
        "--bounds -5 5 --runs 2 --max-evals 800 --out here"
    )
    status, text = command(line)
    assert (status, "--resume" in text) == (130, True)
    status, text = command(line)
    assert (status, "unfinished" in text) == (1, True)

    monkeypatch.setattr(module, "run_peer", interrupt_at(2, module.run_peer))  # One is left to run.
    status, text = command(f"{line} --resume")
    assert (status, "Plots need matplotlib" in text) == (0, True)
    best = {(row["optimizer"], row["problem"]): row["fun"] for row in rows_of("here/records.csv")}
    assert (best["mine:midpoint", "mine:bowl"], best["mine:midpoint", "posed"]) == ("2.0", "10.0")
    assert float(best["saved.safetensors", "posed"]) < 1e-4

    again = "bench -p mine:midpoint -f mine:posed --runs 1 --out here"
    monkeypatch.setattr(module, "run_peer", sys.modules["jaxswarm.experiments.peers"].run_peer)
    assert "add --overwrite" in command(again)[1]
    assert len(rows_of("here/records.csv")) == 8
    assert command(f"{again} --overwrite")[0] == 0
    assert len(rows_of("here/records.csv")) == 1


@pytest.mark.parametrize("name", recipes.RECIPES)
def test_train_follows_the_recipe(command, monkeypatch, name):
    recipe, calls = recipes.RECIPES[name], []

    def train(checkpoint, **keywords):
        calls.append(keywords)
        checkpoint.touch()
        return training.Training(keywords["policy"], [])

    monkeypatch.setattr(training, "train", train)
    assert command(f"train {name} --out a")[0] == 0
    assert command(f"train {name} --out b --seed 3 --iterations 2 --log log.csv")[0] == 0
    plain = recipe | {"resume": False, "progress": True, "log": None}
    assert calls == [plain, plain | {"seed": 3, "iterations": 2, "log": Path("log.csv")}]


def test_interrupted_training_on_a_users_function_ends_the_same(command, monkeypatch):
    line = "train topology -f mine:bowl --bounds -5 5 -d 2 --max-evals 200 --iterations 2"
    assert command(f"{line} --out whole")[0] == 0
    monkeypatch.setattr(training, "learn", interrupt_at(2, training.learn))
    assert command(f"{line} --out parts --log log.csv")[0] == 130
    assert (len(rows_of("log.csv")), Path("parts").exists()) == (1, False)
    assert command(f"{line} --out parts --log log.csv --resume")[0] == 0
    assert (len(rows_of("log.csv")), Path("parts.checkpoint").exists()) == (2, False)
    whole, parts = (jaxswarm.load_policy(name).params for name in ("whole", "parts"))
    jax.tree.map(np.testing.assert_array_equal, whole, parts)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run absent.xml", "absent.xml"),
        ("run mine.py", "cannot be read as XML"),
        ("run pso.xml -f rastrigen", "unknown problem 'rastrigen'"),
        ("run pso.xml --resume", "need --out"),
        ("bench --out here -p pos", "'pos' is neither a file"),
        ("bench --out here -f mine:bowl", "needs --bounds"),
        ("bench --out here -f mine:bowl --bounds 1 0", "bounds"),
        ("bench --out here -f mine:absent", "cannot import mine:absent"),
        ("bench --out here -f mine:untraceable --bounds 0 1", "--no-jit"),
        ("bench --out here -f mine:broken --bounds 0 1", "division by zero"),
        ("train pso --out here", "no recipe 'pso'"),
        ("train topology --out mine.py", "add --overwrite"),
        ("train topology --out . --overwrite", "is a folder"),
        ("train topology --out here --log here", "same file"),
        ("train topology --out here -d 3", "need --function"),
        ("train topology --out here --start aio", "not the kind of policy"),
        ("train topology --out here -f mine:untraceable --bounds 0 1", "trace"),
    ],
)
def test_an_error_is_a_message_and_leaves_nothing(command, line, message):
    status, text = command(line)
    assert status == 1
    assert message in text.partition("Error: ")[2]
    assert not list(Path().glob("here*"))
    assert Path("mine.py").read_text() == MODULE


def test_tracebacks_on_request(command, monkeypatch):
    monkeypatch.setenv("JAXSWARM_TRACEBACK", "1")
    with pytest.raises(FileNotFoundError):
        command("run absent.xml")


def test_check_passes_a_sound_backend_and_fails_a_faulty_one(command, monkeypatch):
    status, text = command("check -p pso --runs 40")
    assert (status, "streams agree" in text, "True" in text) == (0, True, True)
    sample, policies = selfcheck.sample, iter([jaxswarm.PSO(social=0.0), "pso"])
    monkeypatch.setattr(selfcheck, "sample", lambda _, *rest: sample(next(policies), *rest))
    status, text = command("check -p pso --runs 40")
    assert (status, "disagrees with the CPU" in text) == (1, True)


def test_check_forgives_chaos_but_not_bias():
    early, final, other = np.random.default_rng(0).normal(20, 4, (3, 500))

    def agrees(*values):
        ours, reference = selfcheck.Sample(*values, 1.0), selfcheck.Sample(early, final, 1.0)
        return selfcheck.compare(ours, reference)["agrees"]

    assert agrees(early * (1 + 1e-5), other)
    assert not agrees(early * 1.01, final)
    assert not agrees(early, other + 2)
    assert not agrees(early, final * np.nan)
