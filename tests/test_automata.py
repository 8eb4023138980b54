import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxswarm.core.stream import Stream
from jaxswarm.moves import automata

STREAM = Stream(np.uint32(3), np.uint32(4))
reinforce = jax.jit(automata.reinforce)


def textbook(p, action, rewarded, a, b):
    r = len(p)
    if rewarded:
        return [p[j] + a * (1 - p[j]) if j == action else p[j] * (1 - a) for j in range(r)]
    return [p[j] * (1 - b) if j == action else b / (r - 1) + (1 - b) * p[j] for j in range(r)]


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(st.integers(0, 2**31), st.floats(0, 1), st.floats(0, 1))
def test_each_automaton_follows_the_textbook(seed, a, b):
    rng = np.random.default_rng(seed)
    p, action = rng.dirichlet(np.ones(4), 6).T, rng.integers(4, size=6)
    rewarded = rng.random(6) < 0.5
    expected = [textbook(p[:, i], action[i], rewarded[i], a, b) for i in range(6)]
    np.testing.assert_allclose(reinforce(p, action, rewarded, a, b).T, expected, atol=1e-6)


@pytest.mark.parametrize("rewarded", [True, False])
def test_a_single_action_stays_certain(rewarded):
    assert reinforce(automata.uniform(1, (2,)), 0, rewarded, 0.1, 0.1).tolist() == [[1, 1]]


def test_actions_are_drawn_with_their_probabilities():
    p = np.float32([0.1, 0, 0.6, 0.3])
    drawn = jax.jit(lambda p: automata.choose(p, STREAM, "action"))(np.tile(p[:, None], 20_000))
    shares = np.bincount(drawn, minlength=4) / 20_000
    assert shares[1] == 0
    np.testing.assert_allclose(shares, p, atol=0.012)


def test_the_three_schemes_reach_their_known_limits():
    penalties = np.float32([0.2, 0.6])
    rates = np.repeat(np.float32([[0.02], [0.002], [0]]), 300, axis=1)

    def trial(step, p):
        stream = STREAM.fold(step)
        action = automata.choose(p, stream, "action")
        rewarded = stream.uniform("reply", rates.shape) > jax.numpy.asarray(penalties)[action]
        return automata.reinforce(p, action, rewarded, 0.02, rates)

    p = np.asarray(jax.lax.fori_loop(0, 1500, trial, automata.uniform(2, rates.shape)))
    penalty, epsilon, inaction = p[0].mean(1)
    assert penalty == pytest.approx(0.6 / (0.2 + 0.6), abs=0.01)
    assert penalty + 0.1 < epsilon < inaction
    assert inaction > 0.995
    np.testing.assert_allclose(p.sum(0), 1, atol=1e-4)
