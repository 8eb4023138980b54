"""PSO's steps against a plain NumPy swarm that is fed the same random numbers."""

import jax
import numpy as np
import pytest

import jaxswarm
from jaxswarm import PSO

N, STEPS = 7, 40
LOWER, UPPER = np.array([-5.0, 0.0, 10.0]), np.array([5.0, 1.0, 30.0])
WIDTH = UPPER - LOWER


def objective(x):
    z = (x - [4.7, 0.1, 17]) / WIDTH * 10
    return (z**2 - 6 * np.cos(4 * z)).sum(-1)


@jax.jit
def random_numbers(stream, step):
    first, now = stream.fold(0, 1), stream.fold(step)
    landing, heading = (first.uniform(name, (3, N)).T for name in ("landing", "heading"))
    own, other = now.uniform_pair("pull", (3, N))
    return landing, heading, own.T, other.T, now.uniform("roulette", (N,))


def rewire(links, best, improved, spins):
    worst_first = np.argsort(-best)
    for particle in np.flatnonzero(~improved):
        tickets = np.repeat(worst_first, np.arange(1, N + 1))
        tickets = tickets[tickets != particle]
        partner = tickets[int(spins[particle] * len(tickets))]
        links[particle, partner] = links[partner, particle] = improved[partner]


def numpy_swarm(stream, topology, new_velocity, max_speed):
    """Yields the points of each step."""

    def numbers(step):
        return [np.asarray(array, np.float64) for array in random_numbers(stream, step)]

    x, heading = (LOWER + WIDTH * share for share in numbers(0)[:2])
    v, best_x, best = (heading - x) / 2, x.copy(), np.full(N, np.inf)
    links = np.eye(N, dtype=bool)
    links |= True if topology == "global" else np.roll(links, 1, 0) | np.roll(links, -1, 0)
    for step in range(STEPS):
        yield x
        values, (r1, r2, spins) = objective(x), numbers(step)[2:]
        improved = values < best
        best_x[improved], best[improved] = x[improved], values[improved]
        if topology == "dynamic":
            rewire(links, best, improved, spins)
        leaders = best_x[np.where(links, best, np.inf).argmin(1)]
        v = new_velocity(v, r1 * (best_x - x), r2 * (leaders - x), (step + 1) / STEPS)
        v = np.clip(v, -max_speed * WIDTH, max_speed * WIDTH)
        x = x + v
        v = np.where((x < LOWER) | (x > UPPER), -v, v)
        x = np.clip(x, LOWER, UPPER)


def constricted(v, own, other, progress):
    return 2 / abs(2 - 4.3 - np.sqrt(4.3**2 - 4 * 4.3)) * (v + 2.8 * own + 1.5 * other)


def constant(v, own, other, progress):
    return 0.6 * v + 1.2 * own + 2 * other


def varying(v, own, other, t):
    return (0.9 - 0.5 * t) * v + (2.5 - 2 * t) * own + (0.5 + 2 * t) * other


CONSTANT = PSO(N, inertia=0.6, cognitive=1.2, social=2, max_speed=0.2)
VARYING = PSO(N, "global", 0.9, 2.5, 0.5, final_inertia=0.4, final_cognitive=0.5, final_social=2.5)


@pytest.mark.parametrize(
    ("policy", "new_velocity"),
    [
        *((CONSTANT.replace(topology=name), constant) for name in ("global", "ring", "dynamic")),
        (PSO.constricted(2.8, 1.5, n_particles=N, topology="ring"), constricted),
        (PSO.constricted(2.8, 1.5, n_particles=N, topology="dynamic"), constricted),
        (VARYING, varying),
    ],
    ids=lambda value: getattr(value, "topology", None),
)
def test_every_step_matches_numpy(policy, new_velocity):
    state = jaxswarm.init(jaxswarm.Bounds(LOWER, UPPER), policy=policy, max_evals=N * STEPS, seed=4)
    on_a_wall = 0
    for expected in numpy_swarm(state.run.stream, policy.topology, new_velocity, policy.max_speed):
        points, state = jaxswarm.ask(state)
        np.testing.assert_allclose(points, expected, atol=1e-9)
        state = jaxswarm.tell(state, objective(points))
        on_a_wall += ((points == LOWER) | (points == UPPER)).sum()
    assert state.done
    assert on_a_wall > 0


def test_constriction_needs_enough_acceleration():
    with pytest.raises(ValueError, match="above 4"):
        PSO.constricted(2, 2)
