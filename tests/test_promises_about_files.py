"""Files of every format version still open whole: saved again, they have lost nothing.

Running straight after test_promises.py, these reuse its compiled programs.
"""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import safetensors
from fixtures import generate
from fixtures.generate import BATCH, BOX, SEARCH, TRAINING, interrupted_after, objective
from trials import Logged

import jaxswarm
from jaxswarm.files.storage import FORMAT_VERSION, load_tree

FOLDER = Path(__file__).parent / "fixtures"
FILES = sorted(FOLDER.glob("format*/*"))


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


def assert_rewritten_whole(original, copy):
    assert copy.stat().st_mtime > 0
    new = contents(copy)
    assert [place for place, value in contents(original).items() if new.get(place) != value] == []


def fixtures_of(kind):
    paths = [path for path in FILES if path.name.startswith(f"{kind}-")]
    return pytest.mark.parametrize("path", paths, ids=lambda p: f"{p.parent.name}/{p.stem}")


@pytest.fixture
def copy(path, tmp_path):
    copied = Path(shutil.copy(path, tmp_path))
    os.utime(copied, (0, 0))
    return copied


def test_every_version_has_every_kind_of_file():
    kinds = "policy", "search", "batch", "state", "training"
    expected = {(f"format{v}", kind) for v in range(1, FORMAT_VERSION + 1) for kind in kinds}
    assert {(path.parent.name, path.name.split("-")[0]) for path in FILES} == expected


@fixtures_of("policy")
def test_a_policy(path, copy):
    policy = jaxswarm.load_policy(path)
    jaxswarm.save_policy(policy, copy)
    assert_rewritten_whole(path, copy)
    result = jaxswarm.minimize(objective, BOX, policy=policy, **SEARCH)
    assert result.fun < objective(np.array(SEARCH["x0"]))


@fixtures_of("search")
def test_a_search_checkpoint(path, copy):
    options = SEARCH | {"checkpoint": copy, "resume": True}
    with pytest.raises(InterruptedError):
        jaxswarm.minimize(interrupted_after(0), BOX, **options)
    assert_rewritten_whole(path, copy)
    saved, fun = load_tree(path, "search checkpoint"), Logged(objective)
    result = jaxswarm.minimize(fun, BOX, **options)
    assert len(fun.values) == SEARCH["max_evals"] - saved["spent"] < SEARCH["max_evals"] / 2
    assert result.fun == objective(result.x) == min(saved["run"]["tally/best/value"], *fun.values)


@fixtures_of("batch")
def test_a_batch_checkpoint(path, copy):
    options = BATCH | {"checkpoint": copy, "resume": True}
    with pytest.raises(InterruptedError):
        jaxswarm.minimize_batch(interrupted_after(0), BOX, **options)
    assert_rewritten_whole(path, copy)
    result = jaxswarm.minimize_batch(interrupted_after(200), BOX, **options)  # Two are left.
    assert result.success.all()
    np.testing.assert_allclose(result.fun, objective(result.x, np.array([[[0]], [[1]]])))
    np.testing.assert_array_equal(result.history[..., -1], result.fun)


@fixtures_of("state")
def test_an_ask_tell_state(path, copy):
    state = jaxswarm.load_state(path)
    jaxswarm.save_state(state, copy)
    assert_rewritten_whole(path, copy)
    before = jaxswarm.result(state)
    assert before.fun == generate.named_objective(before.x)
    values = generate.named_objective(jaxswarm.ask(state)[0])
    after = jaxswarm.result(jaxswarm.tell(state, values))
    assert (after.nfev, after.fun) == (before.nfev + len(values), min(before.fun, *values))


@fixtures_of("training")
def test_a_training_checkpoint(path, copy):
    call = load_tree(path, "training checkpoint")["identity"]
    options = TRAINING | {"ppo": jaxswarm.PPO(**call["ppo"]), "checkpoint": copy, "resume": True}
    training = jaxswarm.train(call["policy"], objective, BOX, **options)
    assert_rewritten_whole(path, copy)
    assert [row["iteration"] for row in training.log] == [1]
