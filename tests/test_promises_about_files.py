"""Files of every format version open whole, and their searches go on as they did then."""

import contextlib
import json
import re
import shutil
import sqlite3
from pathlib import Path

import jax
import numpy as np
import pandas
import pytest
import safetensors
import safetensors.numpy
from fixtures import generate
from fixtures import portfolio_files as portfolio
from fixtures import simulator_files as simulator
from fixtures.generate import BATCH, BOX, SEARCH, TRAINING, objective
from trials import Logged

import jaxswarm
from jaxswarm.experiments.checkpoint import Checkpoint
from jaxswarm.files.leaves import named_leaves
from jaxswarm.files.storage import FORMAT_VERSION, load_tree
from jaxswarm.moves import MOVES, cloud, descent, line_search
from jaxswarm.running import programs

FOLDER = Path(__file__).parent / "fixtures"
FILES = sorted(FOLDER.glob("format*/*"))


@pytest.fixture(autouse=True, scope="module")
def points_as_they_were():
    """These files' clouds drew independently, never grew and restarted anywhere.

    Their descents took differences of one size, always tried several lengths, and settled late.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cloud, "orthogonal", lambda z: z)
        patch.setattr(cloud, "_YOUTH", 1)
        patch.setattr(cloud, "_RETURN_ODDS", 0)
        patch.setattr(descent, "_offset_scale", lambda state: 1)
        patch.setattr(descent, "_BLIND_FIRST_STEP", descent._EXACT_FIRST_STEP)
        patch.setattr(descent, "_FIRST_FROM_BEST", 0)
        patch.setattr(line_search, "_LONE_TRIALS", 0)
        patch.setattr(line_search, "_SETTLED", np.inf)
        programs._jitted.cache_clear()
        yield
    programs._jitted.cache_clear()


def contents(path):
    """Each value in a file by its place, read without jaxswarm."""

    def walk(node, place):
        match node:
            case {"array": name} | {"scalar": name}:
                array = file.get_tensor(name)
                yield place, (array.dtype, array.shape, array.tobytes())
            case {"class": name, "fields": fields}:
                yield place, name
                yield from walk(fields, place)
            case {"dict": items}:
                for key, value in items:
                    yield from walk(value, (*place, key))
            case {"list": items} | {"tuple": items}:
                for index, value in enumerate(items):
                    yield from walk(value, (*place, index))
            case _:
                yield place, json.dumps(node)

    with safetensors.safe_open(path, "numpy") as file:
        return dict(walk(json.loads(json.loads(file.metadata()["jaxswarm"])["tree"]), ()))


def assert_rewritten_whole(original, copy, unused=()):
    """Every value is still there, under its own name or the one that a migration gave it."""
    old, new = contents(original), contents(copy)
    assert f'\\"format\\": \\"{FORMAT_VERSION}\\"'.encode() in copy.read_bytes()
    moved = [value for place, value in new.items() if place not in old]
    lost = [
        place
        for place, value in old.items()
        if (new[place] != value if place in new else value not in moved)
    ]
    assert [place for place in lost if not any(name in str(place) for name in unused)] == []


# A hash that is no longer made, and what the Portfolio can do without or work out.
# No schedule overrules a network now.
OVERRIDE = "integer_schedule"
REPLACED = (
    OVERRIDE,
    "args",
    "constrained",
    "observation",
    "members/position",
    "members/velocity",
    "draws",
)


def fixtures_of(kind, which=lambda name: True):
    paths = [path for path in FILES if path.name.startswith(f"{kind}-") and which(path.stem)]
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}/{p.stem}")


def is_first(name):
    return not name.endswith("-later")


def later(path):
    return path.with_stem(f"{path.stem}-later")


def assert_alike(leaves, expected, tolerance):
    assert leaves.keys() >= expected.keys()
    # Probes take up the best point when their turn comes; release 0.1 gave it to them sooner.
    has_turn = expected["memory/move"] == list(MOVES).index("probes")
    for name, leaf in expected.items():
        if not has_turn and re.search("probes/(context|anchor|merged)", name):
            continue
        np.testing.assert_allclose(leaves[name], leaf, tolerance, tolerance, err_msg=name)


@pytest.fixture
def copy(path, tmp_path):
    return Path(shutil.copy(path, tmp_path))


def test_every_version_has_every_kind_of_file():
    kinds = "policy", "search", "turn", "batch", "state", "training", "logits", "sweep"
    expected = {(f"format{v}", kind) for v in range(1, FORMAT_VERSION + 1) for kind in kinds}
    assert {(path.parent.name, path.name.split("-")[0]) for path in FILES} == expected


@fixtures_of("policy")
def test_a_policy_keeps_every_setting_and_weight(path, copy):
    policy = jaxswarm.load_policy(path)
    jaxswarm.save_policy(policy, copy)
    kept = {place: value for place, value in contents(path).items() if OVERRIDE not in place}
    assert kept.items() <= contents(copy).items()
    weights = [value[2] for place, value in contents(path).items() if place[:1] == ("params",)]
    loaded = jax.tree.leaves(getattr(policy, "params", None))
    assert sorted(weights[: len(loaded)]) == sorted(leaf.tobytes() for leaf in loaded)


@fixtures_of("logits")
@pytest.mark.parametrize("name", ["portfolio", "specialised"])
@pytest.mark.parametrize("kind", ["plain", "mixed"])
def test_the_network_gives_its_recorded_logits(path, name, kind):
    recorded = safetensors.numpy.load_file(path)
    policy = jaxswarm.load_policy(path.with_name(f"policy-{name}.safetensors"))
    seen = recorded[f"{name}/{kind}/observations"]
    for mode, explores in {"logits": False, "training logits": True}.items():
        logits = policy.exploring(explores).distribution(seen).logits
        np.testing.assert_allclose(logits, recorded[f"{name}/{kind}/{mode}"], 1e-4, 1e-4)
    if name == "portfolio":  # Later turns follow differences, which magnify rounding.
        np.testing.assert_allclose(portfolio.turns_seen(policy, kind)[:6], seen[:6], atol=1e-3)


@fixtures_of("search")
def test_a_search_checkpoint(path, copy):
    saved, options = load_tree(path, "search checkpoint"), SEARCH | {"resume": True}

    def stops_at_a_new_point(x):
        if len(fun.values) == 1 + bool(saved.get("witness")):
            raise InterruptedError
        return objective(x)

    fun = Logged(stops_at_a_new_point)
    with pytest.raises(InterruptedError):
        jaxswarm.minimize(fun, BOX, checkpoint=copy, **options)
    assert_rewritten_whole(path, copy, REPLACED)
    fun = Logged(objective)
    result = jaxswarm.minimize(fun, BOX, checkpoint=copy, **options)
    assert result.nfev == SEARCH["max_evals"] > 2 * len(fun.values)
    assert result.fun == objective(result.x) == min(saved["run"]["tally/best/value"], *fun.values)


@pytest.mark.parametrize("path", [FOLDER / "format1" / "search-pso.safetensors"])
def test_format_1_may_hold_values_that_a_python_objective_rounded_to_float32(path, copy):
    options = SEARCH | {"checkpoint": copy, "resume": True}
    with pytest.raises(ValueError, match="different fun"):
        jaxswarm.minimize(lambda x: objective(x - 0.5), BOX, **options)
    assert jaxswarm.minimize(lambda x: objective(np.float32(x)), BOX, **options).success


@fixtures_of("turn", is_first)
def test_a_turn_goes_on_as_it_did(path, copy):
    options, x64, _ = portfolio.SEARCHES[path.stem.removeprefix("turn-")]
    options = {name: value for name, value in options.items() if name != "policy"}
    options |= portfolio.BUDGET | {"callback": portfolio.stop_after(portfolio.STEPS)}
    jaxswarm.minimize(portfolio.valley, portfolio.BOX, checkpoint=copy, resume=True, **options)
    ours, theirs = (load_tree(each, "search checkpoint")["run"] for each in (copy, later(path)))
    assert_alike(ours, theirs, 1e-4 if x64 else 0.02)


@fixtures_of("batch", lambda name: "pso" in name)
def test_a_python_batch_checkpoint(path, copy):
    saved, fun = load_tree(path, "batch checkpoint"), generate.interrupted_after(202)
    result = jaxswarm.minimize_batch(fun, BOX, checkpoint=copy, resume=True, **BATCH)
    np.testing.assert_array_equal(result.fun[0], saved["outcomes"]["0/fun"])
    assert result.success.all()
    np.testing.assert_allclose(result.fun, objective(result.x, np.array([[[0]], [[1]]])))
    np.testing.assert_array_equal(result.history[..., -1], result.fun)


@fixtures_of("batch", lambda name: "portfolio" in name)
def test_a_compiled_batch_checkpoint(path, copy):
    saved, options = load_tree(path, "batch checkpoint"), portfolio.BATCH | {"resume": True}
    result = jaxswarm.minimize_batch(portfolio.valley, portfolio.BOX, checkpoint=copy, **options)
    assert 0 < saved["finished"] < result.fun.size
    assert result.x.dtype == saved["identity"]["precision"]
    np.testing.assert_array_equal(
        result.x.reshape(-1, 4)[: saved["finished"]], saved["outcomes"]["0/x"]
    )
    assert (result.nfev == portfolio.BATCH["max_evals"]).all()


@fixtures_of("state", lambda name: "pso" in name)
def test_an_ask_tell_state(path, copy):
    state = jaxswarm.load_state(path)
    jaxswarm.save_state(state, copy)
    assert_rewritten_whole(path, copy, REPLACED)
    before = jaxswarm.result(state)
    assert before.fun == generate.named_objective(before.x)
    values = generate.named_objective(jaxswarm.ask(state)[0])
    after = jaxswarm.result(jaxswarm.tell(state, values))
    assert (after.nfev, after.fun) == (before.nfev + len(values), min(before.fun, *values))


@fixtures_of("state", lambda name: name == "state-portfolio")
def test_an_ask_tell_state_goes_on_as_it_did(path, copy):
    state = jaxswarm.load_state(path)
    jaxswarm.save_state(state, copy)
    assert_rewritten_whole(path, copy, REPLACED)
    ours, theirs = portfolio.told(state, portfolio.STEPS), jaxswarm.load_state(later(path))
    assert_alike(named_leaves(ours.run), named_leaves(theirs.run), 1e-4)


@fixtures_of("training")
def test_a_training_checkpoint(path, copy):
    call = load_tree(path, "training checkpoint")["identity"]
    fun, options = objective, TRAINING
    if "portfolio" in path.name:
        fun, options = portfolio.valley, portfolio.TRAINING
    options = options | {"ppo": jaxswarm.PPO(**call["ppo"]), "checkpoint": copy, "resume": True}
    jaxswarm.train(call["policy"], fun, BOX, **options)
    assert_rewritten_whole(path, copy, ["build", OVERRIDE])
    done = options["iterations"]
    training = jaxswarm.train(call["policy"], fun, BOX, **options | {"iterations": done + 1})
    assert [row["iteration"] for row in training.log] == [*range(1, done + 2)]


@fixtures_of("sweep")
def test_a_sweeps_cells(path, copy):
    with contextlib.closing(sqlite3.connect(copy)) as database:
        keys = {key: key for (key,) in database.execute("SELECT key FROM cells")}
    jaxswarm.sweep(**portfolio.SWEEP | {"optimizers": ["pso"]}, checkpoint=copy, resume=True)
    cells = Checkpoint(copy, resume=True).read(keys)
    assert [runs.nfev.tolist() for runs in cells.values()] == [[200] * 3] * 2


@pytest.mark.parametrize("path", [simulator.FOLDER / "checkpoint.safetensors"])
def test_a_simulators_checkpoint_keeps_its_record_errors_and_extras(path, copy):
    options, calls = simulator.SEARCH | simulator.CALLS, []
    whole = jaxswarm.minimize(simulator.simulate, simulator.SPACE, **options | {"resume": False})

    def counted(x):
        calls.append(x)
        return simulator.simulate(x)

    resumed = jaxswarm.minimize(counted, simulator.SPACE, checkpoint=copy, **options)
    assert len(calls) <= resumed.nfev - (simulator.INTERRUPTED_AT - 1) + 2
    assert (resumed.extra, resumed.constraints) == (whole.extra, whole.constraints)
    pandas.testing.assert_frame_equal(
        resumed.evaluations.to_pandas(), whole.evaluations.to_pandas()
    )


def test_a_campaigns_state_keeps_the_points_that_are_out():
    points, state = jaxswarm.ask(jaxswarm.load_state(simulator.FOLDER / "state.safetensors"))
    assert (len(points["kind"]), set(points["kind"]) <= {"a", "b"}) == (5, True)
    result = jaxswarm.result(jaxswarm.tell(state, points["rate"]))
    assert (result.nfev, result.nit) == (8, 1)
    np.testing.assert_array_equal(result.evaluations.fun, result.evaluations.x["rate"])
