"""The thesis's method and baselines against plain NumPy; the scale-free variant; the examples."""

import csv
import math
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxswarm
from jaxswarm import SmartSwarm, Status, Task
from jaxswarm.core.box import Box
from jaxswarm.core.policy import Search
from jaxswarm.core.score import Score
from jaxswarm.core.stream import Stream
from jaxswarm.learning.experience import gather
from jaxswarm.learning.families import Kind, draw_task
from jaxswarm.policies.smartswarm import CoordinatePSO, RandomSwarm, ThesisSmartSwarm, scale_free
from jaxswarm.running.options import read_seed

EXAMPLES = Path(__file__).parents[1] / "examples"
N, D, ITERATIONS, BETA = 6, 3, 8, 4.0
STEPS = D * ITERATIONS
LOWER, UPPER = np.array([-5.0, 0, 10]), np.array([5.0, 2, 110])
WIDTH, BOUNDS = UPPER - LOWER, np.column_stack([LOWER, UPPER])
TOP_SPEED = math.sqrt(D) * WIDTH / BETA
SIZES = {"n_particles": N, "beta": BETA}


def bumpy(x):
    z = (x - LOWER) / WIDTH - np.array([0.9, 0.2, 0.5])
    return (z * z * (1 + 30 * (z * z - 0.1) ** 2)).sum(-1)


def slope(x):
    return x * np.array([1.0, 2, 3])


@pytest.fixture(scope="module")
def draws():
    """The random numbers of the search with seed 0, a row a particle."""

    def draw(words):
        stream = Stream.from_words(*words).fold(0, 0)
        start, steps = stream.fold(0, 1), jax.vmap(stream.fold)(np.arange(STEPS))
        return {
            "position": start.uniform("position", (D, N)).T,
            "velocity": start.uniform("velocity", (D, N)).T,
            "normal": jax.vmap(lambda s: s.normal("action", (N,)))(steps),
            "uniform": jax.vmap(lambda s: s.uniform("action", (N,)))(steps),
            "pulls": jax.vmap(lambda s: s.uniform_pair("pull", (N,)))(steps),
        }

    return jax.tree.map(lambda a: np.asarray(a, float), jax.jit(draw)(read_seed(0)[0]))


def numpy_swarm(x, v, steer):
    """The positions after each step. `steer` gives the velocities in coordinate `d`."""
    x, v, p, best, visited = x.copy(), v.copy(), x.copy(), bumpy(x), [x.copy()]
    for step in range(STEPS):
        d = step % D
        v[:, d] = steer(step, d, x, v, p, p[best.argmin()])
        x[:, d] = np.clip(x[:, d] + v[:, d], LOWER[d], UPPER[d])
        better = bumpy(x) < best
        p[better], best[better] = x[better], bumpy(x)[better]
        visited.append(x.copy())
    assert ((visited == LOWER) | (visited == UPPER)).any(), "the walls were not tested"
    return np.array(visited)


def visited_by(policy):
    visited, state = [], jaxswarm.init(BOUNDS, policy=policy, max_evals=N * (1 + STEPS))
    while not state.done:
        points, state = jaxswarm.ask(state)
        visited.append(points)
        state = jaxswarm.tell(state, bumpy(points))
    assert jaxswarm.result(state).nit == ITERATIONS
    return np.array(visited)


def test_the_random_baseline_matches_numpy(draws):
    def steer(step, d, *_):
        return TOP_SPEED[d] * np.tanh(2 * draws["uniform"][step] - 1)

    expected = numpy_swarm(LOWER + WIDTH * draws["position"], np.zeros((N, D)), steer)
    np.testing.assert_allclose(visited_by(RandomSwarm(**SIZES)), expected, atol=1e-9)


def test_the_pso_baseline_matches_numpy(draws):
    def steer(step, d, x, v, p, g):
        r1, r2 = (pull[step] for pull in draws["pulls"])
        pull = 2 * r1 * (p[:, d] - x[:, d]) + 2 * r2 * (g[d] - x[:, d])
        return np.clip(0.9 * v[:, d] + pull, -TOP_SPEED[d], TOP_SPEED[d])

    start = LOWER + WIDTH * (0.25 + 0.5 * draws["position"])
    expected = numpy_swarm(start, draws["velocity"], steer)
    policy = CoordinatePSO(start_region=(0.25, 0.75), **SIZES)
    np.testing.assert_allclose(visited_by(policy), expected, atol=1e-9)


def test_the_thesis_method_matches_numpy(draws):
    rng = np.random.default_rng(0)
    policy = ThesisSmartSwarm(n_features=1, initial_deviation=0.4, **SIZES)
    params = policy.initial_params(0)
    params["network"] = jax.tree.map(
        lambda leaf: rng.normal(0, 0.15, leaf.shape).astype(np.float32), params["network"]
    )
    seen = rng.normal(0.2, [1, 1, 1, 1, 1, 1, 1, 99], (50, 8))
    policy = policy.replace(params=params).observe(seen)
    layers = [params["network"][f"Dense_{i}"] for i in range(3)]
    assert [layer["kernel"].shape for layer in layers] == [(8, 64), (64, 64), (64, 1)]
    start = LOWER + WIDTH * draws["position"]
    f0, observations, actions = bumpy(start).mean(), [], []

    def steer(step, d, x, v, p, g):
        distances = np.array([g[d] - x[:, d], p[:, d] - x[:, d], v[:, d]]) / WIDTH[d]
        rest = d, bumpy(x) / f0, bumpy(g) / f0, step // D / ITERATIONS, slope(x)[:, d]
        observations.append(np.stack(np.broadcast_arrays(*distances, *rest), -1))
        hidden = (observations[-1] - seen.mean(0)) / seen.std(0)
        for layer in layers:
            output = hidden @ layer["kernel"] + layer["bias"]
            hidden = np.maximum(output, 0)
        actions.append(output[:, 0] + 0.4 * draws["normal"][step])
        return TOP_SPEED[d] * np.tanh(actions[-1])

    visited = numpy_swarm(start, WIDTH * (2 * draws["velocity"] - 1), steer)
    task = Task(bumpy, BOUNDS, options={"max_evals": N * (1 + STEPS), "features": slope})
    ((_, rollouts),) = gather(policy, [task], rollouts=1, seed=0)
    np.testing.assert_allclose(rollouts.observation[0], observations, rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(rollouts.action[0], actions, atol=1e-4)
    np.testing.assert_allclose(rollouts.reward[0], -np.log(bumpy(visited[1:]) / f0), atol=1e-3)
    assert rollouts.final[0] == pytest.approx(bumpy(visited).min(), rel=1e-3)


def test_the_thesis_method_refuses_negative_values():
    policy = ThesisSmartSwarm(n_particles=N)
    result = jaxswarm.minimize(lambda x: x.sum(), [(-1, 1)], policy=policy, max_evals=600)
    assert (result.status, result.success) == (Status.REFUSED, False)
    assert result.nfev < 600
    assert "negative" in result.message


@given(st.integers(0, 2**32), st.lists(st.integers(1, 30), min_size=1, max_size=4))
def test_running_statistics_are_those_of_all_observations(seed, sizes):
    rng = np.random.default_rng(seed)
    batches = [rng.normal(rng.normal(0, 5), 2, (size, 7)) for size in sizes]
    policy = ThesisSmartSwarm().prepare(2, 1000)
    for batch in batches:
        policy = policy.observe(batch)
    np.testing.assert_allclose(policy.params["mean"], np.vstack(batches).mean(0), atol=1e-4)
    np.testing.assert_allclose(policy.params["variance"], np.vstack(batches).var(0), atol=1e-3)


def test_statistics_are_saved_with_the_weights(tmp_path):
    policy = ThesisSmartSwarm(beta=10.0).prepare(2, 1000).observe(np.arange(21).reshape(3, 7))
    jaxswarm.save_policy(policy, tmp_path / "actor")
    loaded = jaxswarm.load_policy(tmp_path / "actor")
    assert loaded.params["mean"].tolist() == list(range(7, 14))
    jax.tree.map(np.testing.assert_array_equal, loaded, policy)


@pytest.mark.parametrize(
    ("policy", "options", "complaint"),
    [
        (RandomSwarm(beta=0), {}, "beta"),
        (CoordinatePSO(start_region=(0.5, 0.2)), {}, "start_region"),
        (ThesisSmartSwarm(initial_deviation=0.0), {}, "initial_deviation"),
        (SmartSwarm(hidden=32), {}, "hidden"),
        (SmartSwarm(n_features=-1), {}, "n_features"),
        (ThesisSmartSwarm(n_features=1), {}, "features="),
        ("smartswarm", {"features": slope}, "features="),
        (ThesisSmartSwarm(n_features=1), {"features": lambda x: x[:2]}, "broadcasts"),
        (jaxswarm.load_policy("smartswarm").replace(n_features=1), {"features": slope}, "train it"),
    ],
)
def test_bad_settings_are_named(policy, options, complaint):
    with pytest.raises(ValueError, match=complaint):
        jaxswarm.minimize(bumpy, BOUNDS, policy=policy, **options)


@jax.jit
def reward_of(old_x, new_x, old_f, new_f, action, width):
    box = Box(-width[None, None] / 2, width[None, None] / 2)
    search = Search(box, None, new_x[new_f.argmin()][None, None], None, None, None)
    before, after = (
        scale_free.SmartMemory(x[None], Score(f), *[None] * 6, action)
        for x, f in ((old_x, old_f), (new_x, new_f))
    )
    return scale_free._reward(before, after, search)


@pytest.mark.parametrize(("unit", "scale", "offset"), [(1, 1, 0), (1e-12, 1e20, 0), (1e9, 1, -500)])
def test_the_scale_free_reward_by_hand(unit, scale, offset):
    old_x, new_x = unit * np.float32([[-1, 0, 1, 0], [-2, 0, 0, 0]])
    old_f, new_f = scale * np.float32([[5, 1, 9, np.inf], [3, 1, 2, 7]]) + offset
    action = np.float32([-0.5, 1, 4, 1])
    reward = reward_of(old_x, new_x, old_f, new_f, action, np.float32(unit * 9))
    # The finite gaps to the best are 4, 0 and 8, so f* is 1.2 below it; the mean of d^2 is 1/2.
    outward = 0.5 * math.log(5.2 / 3.2) + 0.5 * math.log(4.5 / 1.5)
    inward = 1.5 * math.log(9.2 / 2.2) + 0.5 * math.log(0.5 / 1.5)
    np.testing.assert_allclose(reward, [outward, 0, inward, 0.5], atol=1e-5)


def test_the_shipped_actor_beats_its_untrained_self_on_unseen_problems():
    # Neither the dimension nor the seed occurs in its training.
    task = draw_task(np.random.default_rng(2024), Kind("landscape", 5, 1, float64=False), 80, 4000)
    shipped = jaxswarm.load_policy("smartswarm")
    trained, untrained = (
        jaxswarm.minimize_batch(
            task.fun, task.bounds, policy=each, args=task.args, in_axes=task.in_axes, **task.options
        ).fun.clip(task.tolerance)
        for each in (shipped, shipped.replace(params=shipped.initial_params(0)))
    )
    decades = np.log10(np.asarray(untrained) / np.asarray(trained))
    assert decades.mean() > 3 * decades.std() / math.sqrt(len(decades))


@pytest.mark.slow
def test_a_domain_feature_helps(capsys):
    results = runpy.run_path(str(EXAMPLES / "domain_features.py"))["main"](["--quick"])
    verdicts = {row["optimizer"]: row["verdict"] for row in results.summary()}
    assert verdicts["downhill"] == "better"
    assert "downhill" in capsys.readouterr().out


@pytest.mark.slow
def test_the_reproduction(tmp_path, monkeypatch):
    example = runpy.run_path(str(EXAMPLES / "paper_smartswarm.py"))
    arguments = ["--quick", "--out", str(tmp_path)]
    example["main"](arguments)
    with open(tmp_path / "records.csv", newline="") as file:
        records = list(csv.DictReader(file))
    assert {row["nfev"] for row in records} == {str(50 * 201)}
    best = {
        label: np.median([float(row["fun"]) for row in records if row["optimizer"] == label])
        for label in {row["optimizer"] for row in records}
    }
    assert best["SmartSwarm"] < 2.571e-4 < best["random"]
    assert best["ours"] < min(best["ours untrained"], best["thesis PSO"])
    tables = (tmp_path / "tables.md").read_text()
    assert "(0.000257)" in tables
    assert "(99.933)" in tables
    assert len(list(tmp_path.glob("*.png"))) == 2

    with pytest.raises(SystemExit):
        example["main"](arguments)
    monkeypatch.delattr("jaxswarm.learning.training.gather")
    monkeypatch.delattr("jaxswarm.experiments.policies.minimize_batch")
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)
    example["main"]([*arguments, "--resume"])
    assert (tmp_path / "tables.md").read_text() == tables
