import itertools

import jax
import numpy as np
import pytest

import jaxswarm
from jaxswarm import AIO, PSO
from jaxswarm.core.box import Box
from jaxswarm.core.policy import Search
from jaxswarm.core.score import Score
from jaxswarm.core.stream import Stream
from jaxswarm.files.leaves import named_leaves
from jaxswarm.moves.swarm import Swarm
from jaxswarm.policies.aio import GeneticAlgorithm, Method, ParticleSwarm

N, D, K, BUDGET = 6, 5, 4, 2_405


class Still(Method):
    """Stays put, and shows the clock in its velocity, far too small to move anything."""

    def adapt(self, swarm, leader, clock, search):
        return swarm.replace(position=swarm.destination, velocity=0 * swarm.velocity + clock / 1e30)


def values_at(points):
    return ((points - 1.5) ** 2 - 4 * np.cos(3 * points)).sum(1) + points[:, 0] * points[:, 1]


def record(**settings):
    """Each step of a search as (state before, points, state after)."""
    policy = AIO(N, n_swarms=K, populations=(ParticleSwarm(), Still()), **settings)
    state, steps = jaxswarm.init([(-5, 5)] * D, policy=policy, max_evals=BUDGET), []
    while not state.done:
        points, before = jaxswarm.ask(state)
        state = jaxswarm.tell(before, values_at(points))
        steps.append((before, points, state))
    return steps


@pytest.fixture(scope="module")
def steps():
    return record(reward_rate=0.2, penalty_rate=0.05)


def controller(state):
    return state.run.memory.controller


def turn_of(state):
    plan = controller(state)
    return plan.swarm_of_variable == plan.turn, plan.population_of_swarm[plan.turn]


def iterations(steps):
    """The whole iterations, as lists of steps."""
    groups = itertools.groupby(steps, lambda step: int(controller(step[0]).finished))
    return [list(group) for _, group in groups][:-1]


def improved(step):
    return values_at(step[1]).min() < step[0].run.tally.best.value


def test_particles_and_their_bests_are_evaluated_inside_the_global_best(steps):
    for before, points, _ in steps[1:-1]:
        variables, population = turn_of(before)
        stored = before.run.memory.populations
        own = np.hstack(
            [(stored.position + stored.velocity)[population], stored.best_x[population]]
        )
        expected = np.where(variables, own.T.clip(-5, 5), before.run.tally.best_x.T)
        np.testing.assert_array_equal(points, expected)


def test_a_turn_updates_personal_bests_and_touches_nothing_else(steps):
    for before, points, after in steps[1:-1]:
        variables, population = turn_of(before)
        old, new = before.run.memory.populations, after.run.memory.populations
        values = values_at(points)
        best = np.where((values[:N] < values[N:])[:, None], points[:N], points[N:]).T
        np.testing.assert_array_equal(new.best_x[population, variables], best[variables])
        for was, now in zip(jax.tree.leaves(old), jax.tree.leaves(new), strict=True):
            np.testing.assert_array_equal(was[1 - population], now[1 - population])
            np.testing.assert_array_equal(was[population, ~variables], now[population, ~variables])


def test_the_worst_third_redraw_one_coordinate_and_the_elite_none(steps):
    redrawn = []
    for before, points, after in steps[1:-1]:
        variables, population = turn_of(before)
        if population == 1:
            position = after.run.memory.populations.position[1]
            moved = ~np.isclose(position.T, points[:N], rtol=0, atol=1e-12) & variables
            order = np.argsort(values_at(points[:N]), kind="stable")
            assert moved.sum(1)[order].tolist() == [0, 0, 0, 0, 1, 1]
            redrawn += zip(moved.nonzero()[1], position.T[moved], strict=True)
    variables, values = np.transpose(redrawn)
    assert set(variables) == set(range(D))
    assert values.min() < -4.5
    assert values.max() > 4.5


def test_an_iteration_visits_each_swarm_that_has_variables(steps):
    whole = iterations(steps)
    for number, turns in enumerate(whole, start=1):
        occupied = np.unique(controller(turns[0][0]).swarm_of_variable).tolist()
        assert [controller(before).turn for before, _, _ in turns] == occupied
        assert {jaxswarm.result(after).nit.item() for _, _, after in turns} == {number}
    assert min(map(len, whole)) < K == max(map(len, whole))
    assert sum(len(points) for _, points, _ in steps) == BUDGET == steps[-1][2].run.tally.nfev


def test_the_automata_behind_a_turn_learn_from_it(steps):
    def learn(p, action, rewarded):
        chosen = np.arange(len(p)) == action
        if rewarded:
            return np.where(chosen, p + 0.2 * (1 - p), 0.8 * p)
        return np.where(chosen, 0.95 * p, 0.05 / (len(p) - 1) + 0.95 * p)

    of_swarm, of_population = np.full((K, D), 1 / K), np.full((2, K), 1 / 2)
    for turns in iterations(steps):
        for step in turns:
            (variables, population), swarm = turn_of(step[0]), controller(step[0]).turn
            of_population[:, swarm] = learn(of_population[:, swarm], population, improved(step))
            for variable in np.flatnonzero(variables):
                of_swarm[:, variable] = learn(of_swarm[:, variable], swarm, improved(step))
        learnt = controller(turns[-1][2])
        np.testing.assert_allclose(learnt.swarm_probabilities, of_swarm, rtol=1e-12)
        np.testing.assert_allclose(learnt.population_probabilities, of_population, rtol=1e-12)


def test_zero_rates_freeze_the_automata():
    last = controller(record(reward_rate=0, penalty_rate=0)[-1][2])
    assert (last.swarm_probabilities == 1 / K).all()
    assert (last.population_probabilities == 1 / 2).all()


def test_a_slow_cycle_follows_an_iteration_without_improvement(steps):
    paces = set()
    for earlier, turns in itertools.pairwise(iterations(steps)):
        pace = 1 if any(map(improved, earlier)) else 0.75
        for before, _, after in turns:
            variables, population = turn_of(before)
            if population == 1:
                clock = after.run.memory.populations.velocity[1, variables] * 1e30
                np.testing.assert_allclose(clock, pace * after.run.tally.nfev / BUDGET)
                paces.add(pace)
    assert paces == {1, 0.75}


def test_the_names_that_checkpoints_hold(steps):
    assert set(named_leaves(steps[0][0].run.memory)) == {
        "context", "context_score/value",
        "populations/position", "populations/velocity", "populations/best_x",
        "controller/swarm_probabilities", "controller/population_probabilities",
        "controller/swarm_of_variable", "controller/population_of_swarm",
        "controller/turn", "controller/rewarded", "controller/slow", "controller/finished",
    }  # fmt: skip


@jax.jit
def adapted(method, clock=0.0):
    """Half of 4,000 particles have a best at 0, and the other half a worse one at 1."""
    best_x = jax.numpy.float32([[0, 1] * 2000])
    swarm = Swarm(0 * best_x, 0 * best_x + 1, best_x, Score(best_x[0]))
    box, stream = Box(np.float32([[-100]]), np.float32([[100]])), Stream.from_words(0, 1)
    search = Search(box, stream, best_x[:, :1], swarm.best[0], np.int32(0), np.int32(1))
    return method.adapt(swarm, search.best_x, clock, search).destination[0]


def test_inertia_falls_with_the_clock():
    inertias = [adapted(ParticleSwarm(), clock)[0] for clock in (0.0, 0.5, 1.0)]
    np.testing.assert_allclose(inertias, [0.9, 0.65, 0.4], rtol=1e-6)


def test_selection_crossover_and_mutation():
    selected, crossed, mutated = (
        np.asarray(adapted(GeneticAlgorithm(*rates)))
        for rates in ((0.0, 0.0), (1.0, 0.0), (0.0, 0.3))
    )
    assert set(selected) == {0, 1}
    assert selected.mean() == pytest.approx(1 / 4, abs=0.025)  # Both entrants must be the worse.
    assert np.mean(crossed % 1 != 0) == pytest.approx(2 * 1 / 4 * 3 / 4, abs=0.025)
    assert (crossed.min(), crossed.max()) == pytest.approx((-0.5, 1.5), abs=0.02)
    assert np.mean(mutated % 1 != 0) == pytest.approx(0.3, abs=0.025)


def test_either_method_beats_pso_on_a_separable_function():
    problem = jaxswarm.objectives.problem("shifted_rastrigin", 10, offset=0.0)
    policies = {
        "pso": PSO(),
        "particles": AIO(),
        "genes": AIO(n_particles=8, n_swarms=10, populations=(GeneticAlgorithm(),)),
    }
    rows = jaxswarm.sweep(policies, [problem], runs=12, max_evals=20_000).summary()
    assert [row["verdict"] for row in rows] == [None, "better", "better"]
    assert rows[1]["median"] < 0.01
    assert rows[2]["median"] < 0.99  # In the global basin: the next minimum is at 0.995.


def test_no_coordinate_lands_on_the_centre_of_the_box(steps):
    coordinates = np.concatenate([points for _, points, _ in steps])
    assert (abs(coordinates) == 5).any()
    assert (abs(coordinates) > 1e-9).all()


def test_a_file_keeps_the_methods(tmp_path):
    policy = AIO(populations=(GeneticAlgorithm(mutation_rate=0.2), ParticleSwarm(social=1.0)))
    jaxswarm.save_policy(policy, tmp_path / "aio.safetensors")
    assert jaxswarm.load_policy(tmp_path / "aio.safetensors") == policy


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_swarms", 0),
        ("n_swarms", 2.5),
        ("populations", ()),
        ("populations", ParticleSwarm()),
        ("populations", (PSO(),)),
        ("elite_share", 1.5),
        ("reward_rate", -0.1),
        ("penalty_rate", "0.1"),
        ("penalty_rate", np.nan),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ValueError, match=name):
        jaxswarm.minimize(sum, [(0, 1)], policy=AIO(**{name: value}))
