import functools
import inspect
import sqlite3
import subprocess
import sys

import jax
import numpy as np
import pandas
import pytest
import scipy.optimize

import jaxswarm
from jaxswarm import PSO, objectives
from jaxswarm.experiments import grid
from jaxswarm.files.digest import digest, library_code
from jaxswarm.objectives import Problem

LINE = Problem("line", np.sum, [(0, 10)], optimum=0.0, jit=False)


def visiting(*points):
    def peer(fun, problem, max_evals, seed):
        for point in points:
            fun(np.atleast_1d(point))

    return peer


def random_search(fun, problem, max_evals, seed, within=1.0):
    rng = np.random.default_rng(seed)
    while True:
        fun(within * rng.uniform(*problem.bounds.T))


def seconds(results):
    """A reused cell has exactly the time that it had; one that ran again does not."""
    return results.values("seconds").tolist()


@pytest.fixture(scope="module")
def peers():
    optimizers = {
        "wide": random_search,
        "twin": random_search,
        "narrow": functools.partial(random_search, within=0.01),
    }
    return jaxswarm.sweep(
        optimizers, ["sphere", "rastrigin"], dimensions=[2, 3], runs=12, evals_per_dimension=10
    )


def test_a_grid_of_32_by_32_compiles_once_a_device_and_equals_plain_batches(caplog):
    values = np.linspace(0.1, 1.6, 32)
    policies = grid(PSO(n_particles=8), inertia=values / 2, cognitive=values)
    problems = [objectives.problem("shifted_sphere", 3, instance=i) for i in range(2)]
    with jax.log_compiles():
        results = jaxswarm.sweep(
            policies, problems, runs=2, max_evals=80, history=5, devices=jax.devices()
        )
    assert sum("Finished XLA compilation" in message for message in caplog.messages) == len(
        jax.devices()
    )
    frame = results.to_pandas()
    assert len(frame) == 32 * 32 * 2 * 2
    assert frame.groupby(["inertia", "cognitive"]).ngroups == 32 * 32
    assert "social" not in frame
    assert (frame.nfev == 80).all()

    cell, problem = results.cells[-100], problems[1]
    policy = policies[cell.optimizer]
    options = {"policy": policy, "runs": 2, "seed": cell.seed, "max_evals": 80, "history": 5}
    alone = jaxswarm.minimize_batch(problem.fun, problem.bounds, args=problem.args, **options)
    np.testing.assert_allclose(cell.runs.history, alone.history, rtol=1e-4)
    np.testing.assert_allclose(cell.runs.x, alone.x, rtol=1e-4)


def test_a_peer_is_counted_cut_off_and_credited_only_inside_the_box():
    peer = visiting(9, 7, -1, np.nan, 8, 2, 1)
    (cell,) = jaxswarm.sweep([peer], [LINE], runs=1, max_evals=6, history=3).cells
    assert (cell.runs.nfev.item(), cell.runs.fun.item(), cell.runs.x.item()) == (6, 2, 2)
    assert cell.runs.history.tolist() == [[7, 7, 2]]
    assert cell.runs.history_nfev.tolist() == [[2, 4, 6]]
    early = jaxswarm.sweep([peer], [LINE], runs=1, max_evals=6, tolerance=7.5)
    assert early.values("nfev").tolist() == [2]


def test_a_peer_is_held_to_constraints_and_integrality():
    rules = {"constraints": lambda x: 3 - x, "integrality": True, "jit": False}
    problem = Problem("line", np.sum, [(0, 10)], **rules)
    optimizers = {"good": visiting(1, 6, 3.5, 4, 2), "bad": visiting(0, 2, 1)}
    results = jaxswarm.sweep(optimizers, [problem], runs=1, max_evals=9)
    assert [(r["fun"], r["violation"]) for r in results.records()] == [(4, 0), (2, 1)]
    assert results.values().tolist() == [4, np.inf]


def test_a_peer_gets_float64_from_a_jax_objective_and_never_the_optimum():
    def lbfgs(fun, problem, max_evals, seed):
        assert (problem.optimum, problem.solution) == (None, None)
        scipy.optimize.minimize(fun, np.zeros(3), bounds=problem.bounds)

    problem = objectives.problem("shifted_rotated_sphere", 3, offset=100)
    assert 0 <= jaxswarm.sweep([lbfgs], [problem], runs=1, max_evals=500).values("error") < 1e-8
    assert not jax.config.jax_enable_x64


def test_a_peers_own_error_propagates():
    with pytest.raises(ValueError, match="a peer passed shape"):
        jaxswarm.sweep([visiting([1, 2])], [LINE], max_evals=5)


def test_table_and_intervals(peers):
    rows = peers.summary()
    assert [row["verdict"] for row in rows] == [None, "tie", "better"] * 4
    assert rows[2]["p"] == pytest.approx(8 * 2 / 2**12)  # twelve wins, in one of eight tests
    assert peers.summary("score", reference="narrow")[0]["verdict"] == "worse"
    frame = peers.to_pandas()
    expected = frame.groupby(["problem", "dimension", "optimizer"], sort=False).fun.describe()
    np.testing.assert_allclose(
        [[row["mean"], row["std"], row["median"], row["iqr"]] for row in rows],
        expected.assign(iqr=expected["75%"] - expected["25%"])[["mean", "std", "50%", "iqr"]],
    )
    assert (frame.nfev == 10 * frame.dimension).all()
    scores = frame.groupby("optimizer").score.mean()
    assert peers.mean("wide", "score").mean == pytest.approx(scores["wide"])
    lead = peers.difference("narrow", "wide", "score")
    assert 0 < lead.low < scores["narrow"] - scores["wide"] < lead.high
    assert peers.difference("twin", "wide") == (0, 0, 0)
    assert len(peers.table().splitlines()) == 2 + 12


def test_select_and_join(peers):
    joined = peers.select("narrow", dimension=2) + peers.select(["wide"], "sphere")
    assert repr(joined) == "SweepResult(optimizers=2, problems=3, runs=48)"
    assert joined.difference("narrow", "wide") == peers.select(None, "sphere", 2).difference(
        "narrow", "wide"
    )
    with pytest.raises(ValueError, match="problem='ackley'"):
        peers.select(problem=["sphere", "ackley"])
    with pytest.raises(ValueError, match="twice"):
        peers + peers


def test_figures_show_the_data(peers):
    part = peers.select(problem="sphere", dimension=2)
    narrow = part.select("narrow")
    median = part.plot_convergence().axes[0].lines[2].get_ydata()
    assert median[-1] == pytest.approx(np.median(narrow.values()))
    x, score = part.plot_targets().axes[0].lines[2].get_data()
    assert (x[-1], score[-1]) == (10, pytest.approx(narrow.values("score").mean()))


def test_save_writes_everything_and_overwrites_only_when_asked(peers, tmp_path):
    part = peers.select(problem="sphere", dimension=2)
    (tmp_path / "table.md").write_text("mine")
    with pytest.raises(FileExistsError, match="overwrite=True"):
        part.save(tmp_path)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("table.md", "mine")]
    part.save(tmp_path, overwrite=True)
    assert len(list(tmp_path.glob("*.png"))) == 3
    pandas.testing.assert_frame_equal(pandas.read_csv(tmp_path / "records.csv"), part.to_pandas())


def test_an_interrupted_sweep_resumes_and_reuses_only_what_is_unchanged(tmp_path, monkeypatch):
    def second(fun, problem, max_evals, seed):
        if hasattr(sys, "interrupt"):
            raise KeyboardInterrupt
        fun(np.ones(2))

    problem = Problem("bowl", objectives.sphere, [(-1, 2)] * 2, jit=False)
    pso = PSO(n_particles=8)
    options = {"runs": 2, "max_evals": 40, "checkpoint": tmp_path / "cells"}
    run = functools.partial(jaxswarm.sweep, problems=[problem], resume=True, **options)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "interrupt", True, raising=False)
        with pytest.raises(KeyboardInterrupt):
            run([random_search, second])
    with sqlite3.connect(tmp_path / "cells") as database:
        assert database.execute("SELECT count(*) FROM cells").fetchone() == (1,)
    database.close()
    with pytest.raises(FileExistsError, match="resume=True"):
        run([random_search], resume=False)

    first = run([random_search, second, pso])
    assert seconds(run([random_search, second, pso])) == seconds(first)
    changed = run([random_search, second, pso.replace(inertia=0.3)])
    assert np.equal(seconds(changed), seconds(first)).tolist() == [True] * 4 + [False] * 2
    for change in ({"seed": 1}, {"max_evals": 48}, {"patience": 30}):
        assert seconds(run([pso], **change)) != seconds(first.select("PSO"))


def test_digest_sees_data_closures_and_code():
    def closing_over(data):
        return jax.jit(lambda x: x + data)

    def variants():
        return [
            *(closing_over(np.arange(5000) == i) for i in (2500, 2501)),
            *(objectives.problem("shifted_sphere", 2, offset=offset) for offset in (0, 1)),
            *(functools.partial(random_search, within=w) for w in (1, 2)),
            *(scipy.optimize.LinearConstraint([[1, 1]], ub=ub) for ub in (1, 2)),
            *(jax.random.key(0), jax.random.key(1), lambda x: x + 1, lambda x: x - 1),
            *(PSO(topology="ring"), PSO(topology="global"), ["ab", "c"], ["a", "bc"]),
        ]

    with_code = functools.partial(digest, with_code=True)
    digests = list(map(with_code, variants()))
    assert len(set(digests)) == len(digests)
    assert digests == list(map(with_code, variants()))


@pytest.mark.parametrize(("kind", "part"), [(PSO, "neighbours"), (jaxswarm.Portfolio, "kriging")])
def test_an_edit_to_a_module_that_a_policy_imports_changes_its_digest(kind, part, monkeypatch):
    read, before = inspect.getsource, library_code(kind)

    def edited(module):
        return read(module) + ("\nedit = 1" if module.__name__.endswith(part) else "\n# note")

    monkeypatch.setattr(inspect, "getsource", edited)
    assert library_code.__wrapped__(kind) != before
    monkeypatch.setattr(inspect, "getsource", lambda module: read(module) + "\n# note")
    assert library_code.__wrapped__(kind) == before


def test_digest_is_the_same_in_another_process():
    value = "(TopologySwitch(), objectives.problem('shifted_ackley', 2), {'a', 'b', 'c'})"
    imports = "from jaxswarm import TopologySwitch, objectives\n"
    imports += "from jaxswarm.files.digest import digest\n"
    command = [sys.executable, "-c", f"{imports}print(digest({value}, with_code=True))"]
    here = (jaxswarm.TopologySwitch(), objectives.problem("shifted_ackley", 2), {"a", "b", "c"})
    assert subprocess.check_output(command, text=True).strip() == digest(here, with_code=True)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        ("UPDATE cells SET runs = substr(runs, 1, length(runs) - 1)", "damaged"),
        ("PRAGMA user_version=2", "newer"),
        ("PRAGMA application_id=0", "not a sweep's checkpoint"),
        (None, "not a checkpoint"),
    ],
)
def test_a_bad_checkpoint_is_refused_and_left_alone(tmp_path, damage, message):
    path = tmp_path / "cells"
    run = functools.partial(jaxswarm.sweep, [random_search], [LINE], max_evals=5, checkpoint=path)
    run()
    if damage:
        database = sqlite3.connect(path, isolation_level=None)
        database.execute(damage)
        database.close()
    else:
        path.write_text("optimizer,problem\n" * 20)
    before = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        run(resume=True)
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"max_evals": None}, "either"),
        ({"evals_per_dimension": 3}, "either"),
        ({"max_evals": 0}, "budget"),
        ({"runs": 2.5}, "runs"),
        ({"runs": 10**12}, "at most"),
        ({"seed": -1}, "seed"),
        ({"optimizers": "pso"}, "list"),
        ({"optimizers": [PSO]}, "instance"),
        ({"optimizers": [PSO(), PSO()]}, "dict"),
        ({"optimizers": [random_search, PSO(n_particles=1)]}, "n_particles"),
        ({"optimizers": []}, "empty"),
        ({"problems": ["sphere"]}, "dimensions"),
        ({"problems": [np.sum]}, "Problem"),
        ({"problems": [LINE, LINE]}, "instance"),
        ({"problems": [Problem("p", np.sum, [(0, 1)])], "tolerance": 1}, "optimum"),
        ({"problems": [Problem("p", np.sum, [(1, 0)])]}, "reversed"),
        ({"devices": jax.devices()}, "jit=True"),
        ({"target": 0}, "takes no 'target'"),
    ],
)
def test_bad_input_is_named_before_anything_is_written(changes, message, tmp_path):
    call = {"optimizers": [random_search], "problems": [LINE], "max_evals": 5} | changes
    with pytest.raises((ValueError, TypeError), match=message):
        jaxswarm.sweep(**call, checkpoint=tmp_path / "cells")
    assert not list(tmp_path.iterdir())


def test_labels_are_kept_by_their_places_and_peers_must_give_whole_ones(tmp_path):
    bounds = [jaxswarm.Choice(["a", "b", "c"]), (0, 1)]
    problem = Problem("labels", lambda x: x[1] + (x[0] != "c"), bounds, jit=False)
    optimizers = {"pso": PSO(n_particles=8), "peer": visiting([1.9, 0], [1, 0.5])}
    saving = {"checkpoint": tmp_path / "sweep", "max_evals": 40, "runs": 2}
    ours, theirs = jaxswarm.sweep(optimizers, [problem], **saving).cells
    assert ours.runs.x[:, 0].tolist() == [2, 2]
    assert theirs.runs.x.tolist() == [[1, 0.5]] * 2
