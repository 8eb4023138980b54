"""`train`, on two tiny policies whose best behaviour is known."""

import csv

import distrax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxswarm
from jaxswarm import PPO, Decision, Proposal, Task
from jaxswarm.learning import training
from jaxswarm.learning.experience import Episode, gather
from jaxswarm.learning.learner import _samples, new_learner

BOX, MAX_EVALS = [(-5, 5)] * 3, 256
SETTINGS = PPO(learning_rate=0.05, minibatch=512, critic=(8,), epochs=2)
CENTRES = np.random.default_rng(0).uniform(-3, 3, (20, 3))


def bowl(x, centre):
    return ((x - centre) ** 2).sum()


class Hopper(jaxswarm.LearnedPolicy):
    """Samples about the best point, within a reach that its action sets."""

    n_particles: int = jaxswarm.static(8)

    def init(self, search):
        return search.sample("start", self.size)

    def ask(self, points, search):
        return Proposal(points)

    def tell(self, points, feedback, search):
        observation = jnp.stack([1.0, 4 * search.progress - 2])
        action, reach = self.act(observation @ self.params, search.stream)
        steps = 2 * search.stream.uniform("steps", points.shape) - 1
        points = search.best_x + reach * search.box.width * steps
        return points, Decision(jnp.bool_(True), observation, action)

    def max_decisions(self, dimension, max_evals):
        return -(-max_evals // self.size)


class DiscreteHopper(Hopper):
    """It should stride first and then creep; the other two actions waste the step."""

    def initial_params(self, seed):
        return np.zeros((2, 4), np.float32)

    def act(self, logits, stream):
        action = stream.categorical("action", logits)
        return action, jnp.array([0.1, 0.005, 0, 10])[action]

    def distribution(self, observation):
        return distrax.Categorical(observation @ self.params)


class ContinuousHopper(Hopper):
    """It should shorten its reach as it goes."""

    def initial_params(self, seed):
        return np.zeros(2, np.float32)

    def act(self, mean, stream):
        action = mean + stream.normal("action", ())
        return action, 0.3 * jnp.exp(action)

    def distribution(self, observation):
        return distrax.Normal(observation @ self.params, 1.0)


def train(policy=None, **changes):
    keywords = {
        "fun": bowl, "bounds": BOX, "args": (CENTRES,), "in_axes": 0, "max_evals": MAX_EVALS,
        "iterations": 4, "problems": 4, "ppo": SETTINGS,
    }  # fmt: skip
    return jaxswarm.train(policy or DiscreteHopper(), **keywords | changes)


@pytest.mark.parametrize("policy", [DiscreteHopper(), ContinuousHopper()], ids=["choice", "normal"])
def test_training_improves_a_policy_on_unseen_problems_and_seeds(policy):
    trained = train(policy, iterations=40).policy
    untrained = policy.replace(params=policy.initial_params(0))
    unseen = np.random.default_rng(1).uniform(-3, 3, (200, 3))
    before, after = (
        jaxswarm.minimize_batch(
            bowl, BOX, policy=each, args=(unseen,), in_axes=0, max_evals=MAX_EVALS, seed=99
        ).fun
        for each in (untrained, trained)
    )
    assert np.median(after) < np.median(before) / 4
    assert np.mean(after < before) > 0.75


def test_advantages_are_taken_across_rollouts_of_the_same_problem():
    policy = DiscreteHopper().prepare(3, MAX_EVALS)
    task = Task(bowl, BOX, (CENTRES[:2],), 0, {"max_evals": MAX_EVALS}, optimum=0.0, tolerance=1e-9)
    episodes = gather(policy, [task], rollouts=8, seed=0)
    assert [type(episode) for episode in episodes] == [Episode] * 2
    ppo = PPO(gae_lambda=1.0, haste=0.0, critic=(8,))
    samples, _ = _samples(new_learner(policy, 2, SETTINGS, 0), episodes, ppo)
    for advantage, (_, rollouts) in zip(samples.advantage.reshape(2, 8, -1), episodes, strict=True):
        assert len(np.unique(rollouts.final)) == 8
        to_come = np.log10(rollouts.best / rollouts.final[:, None])
        others = [np.delete(to_come, i, 0).mean(0) for i in range(8)]
        np.testing.assert_allclose(advantage, to_come - others, atol=1e-5)


def test_a_tasks_weight_scales_its_advantages_and_leaves_the_critics_targets():
    policy = DiscreteHopper().prepare(3, MAX_EVALS)
    task = Task(bowl, BOX, (CENTRES[:1],), 0, {"max_evals": MAX_EVALS})
    ((_, rollouts),) = gather(policy, [task], rollouts=8, seed=0)
    plain, heavy = (
        _samples(new_learner(policy, 2, SETTINGS, 0), [Episode(each, rollouts)], SETTINGS)[0]
        for each in (task, Task(**vars(task) | {"weight": 4}))
    )
    assert plain.advantage.any()
    np.testing.assert_array_equal(heavy.advantage, 4 * plain.advantage)
    np.testing.assert_array_equal(heavy.target, plain.target)
    with pytest.raises(ValueError, match="weight must be positive"):
        Task(bowl, BOX, weight=0)


def test_a_tasks_thrift_stands_in_for_the_setting():
    policy = DiscreteHopper().prepare(3, MAX_EVALS)
    task = Task(bowl, BOX, (CENTRES[:1],), 0, {"max_evals": MAX_EVALS, "target": 0.5})
    ((_, rollouts),) = gather(policy, [task], rollouts=8, seed=0)

    def targets(own, setting):
        episode = Episode(Task(**vars(task) | {"thrift": own}), rollouts)
        ppo = PPO(thrift=setting, critic=(8,))
        return _samples(new_learner(policy, 2, SETTINGS, 0), [episode], ppo)[0].target

    np.testing.assert_array_equal(targets(2, 0), targets(None, 2))
    assert targets(2, 0).mean() < targets(0, 2).mean()


def test_the_log_has_a_row_an_iteration_and_training_is_silent(tmp_path, capsys):
    log = train(optimum=0.0, log=tmp_path / "log.csv").log
    with open(tmp_path / "log.csv", newline="") as file:
        assert [{k: float(v) for k, v in row.items()} for row in csv.DictReader(file)] == log
    assert [row["iteration"] for row in log] == [1, 2, 3, 4]
    assert log[0]["decisions"] == 4 * 8 * 32
    assert log[0]["entropy"] == pytest.approx(np.log(4), abs=0.05)
    assert log[0]["log_error"] == pytest.approx(np.log10(log[0]["best"]), abs=0.5)
    assert capsys.readouterr() == ("", "")
    with pytest.raises(ValueError, match="exists"):
        train(log=tmp_path / "log.csv")


def test_progress_bar(capsys):
    train(progress=True)
    assert "4/4" in capsys.readouterr().err


def test_the_seed_decides_the_result_and_new_data_compiles_nothing(compilations):
    first = train()
    assert train(seed=1).log != first.log
    compilations.clear()
    assert train().log == first.log
    assert train(args=(CENTRES + 1,)).log != first.log
    assert compilations == []


def test_training_starts_from_the_policys_weights():
    params = np.float32([[9, 0, 0, 0], [0, 0, 0, 0]])
    assert train(DiscreteHopper(params=params), iterations=1).log[0]["entropy"] < 0.01
    assert params[0, 0] == 9


def test_a_family_draws_new_problems_each_iteration():
    drawn = []

    def family(rng):
        drawn.append(rng.uniform(-3, 3, (4, 3)))
        return [Task(bowl, BOX, (drawn[-1],), 0, {"max_evals": MAX_EVALS})]

    log = jaxswarm.train(DiscreteHopper(), family=family, iterations=3, ppo=SETTINGS).log
    assert [row["decisions"] for row in log] == [4 * 8 * 32] * 3
    assert len(np.unique(drawn)) == 3 * 4 * 3


@pytest.mark.parametrize("finished", [0, 2])
def test_a_resumed_run_ends_as_an_uninterrupted_one(tmp_path, monkeypatch, finished):
    whole, files = train(), {"checkpoint": tmp_path / "run", "log": tmp_path / "log.csv"}
    calls, learn = [], training.learn

    def interrupted(*inputs):
        calls.append(None)
        if len(calls) == finished + 1:
            raise KeyboardInterrupt
        return learn(*inputs)

    monkeypatch.setattr(training, "learn", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(**files)
    resumed = train(**files, resume=True)
    assert len(calls) == 4 + 1
    assert resumed.log == whole.log
    np.testing.assert_array_equal(resumed.policy.params, whole.policy.params)
    assert len(files["log"].read_text().splitlines()) == 1 + 4
    assert train(**files, resume=True, iterations=5).log[:4] == whole.log


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"resume": False}, "resume=True"),
        ({"seed": 1}, "different seed"),
        ({"args": (CENTRES + 1,)}, "different problem"),
        ({"optimum": 0.0}, "different optimum"),
        ({"target": 1.0}, "different target"),
        ({"ppo": PPO()}, "different ppo"),
        ({"policy": ContinuousHopper()}, "different policy"),
    ],
)
def test_another_runs_checkpoint_is_refused_and_kept(tmp_path, changes, complaint):
    path = tmp_path / "run"
    train(iterations=1, checkpoint=path)
    saved = path.read_bytes()
    with pytest.raises(ValueError, match=complaint):
        train(**{"checkpoint": path, "resume": True} | changes)
    assert path.read_bytes() == saved


class Mute(DiscreteHopper):
    def tell(self, points, feedback, search):
        return points, None


@pytest.mark.parametrize(
    ("changes", "error", "complaint"),
    [
        ({"policy": "pso"}, TypeError, "PSO has no weights"),
        ({"policy": Mute()}, TypeError, "must return a Decision"),
        ({"jit": False}, TypeError, "cannot honour jit"),
        ({"ppo": {"epochs": 2}}, TypeError, "ppo must be"),
        ({"iterations": 0}, ValueError, "iterations"),
        ({"rollouts": 1.5}, ValueError, "rollouts"),
        ({"tolerance": 0.0}, ValueError, "tolerance"),
        ({"optimum": np.nan}, ValueError, "optimum"),
        ({"bounds": None}, ValueError, "fun with bounds"),
        ({"family": list}, ValueError, "or else family"),
        ({"fun": None}, ValueError, "need fun"),
        ({"resume": True}, ValueError, "needs a checkpoint"),
        ({"log": "same", "checkpoint": "same"}, ValueError, "same file"),
        ({"max_evals": 10**9}, ValueError, "lower max_evals"),
        ({"fun": lambda x, centre: x}, ValueError, "scalar"),
    ],
)
def test_bad_input_is_named(changes, error, complaint):
    with pytest.raises(error, match=complaint):
        train(**changes)


@pytest.mark.parametrize(
    ("tasks", "error", "complaint"), [([], ValueError, "no problems"), ([bowl], TypeError, "Tasks")]
)
def test_a_bad_family_is_named(tasks, error, complaint):
    with pytest.raises(error, match=complaint):
        jaxswarm.train(DiscreteHopper(), family=lambda rng: tasks)


def test_divergence_is_reported_instead_of_returned():
    with pytest.raises(FloatingPointError, match="diverged"):
        train(ContinuousHopper(params=np.float32([3e38, 3e38])))
