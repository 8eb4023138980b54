"""The loss, the advantages and the update, against hand calculations."""

import math

import distrax
import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxswarm import PPO, SmartSwarm
from jaxswarm.learning import advantages
from jaxswarm.learning.ppo import Samples, adapted_penalty, optimiser, ppo_loss
from jaxswarm.learning.rollouts import Rollouts

SETTINGS = PPO(clip=0.2, value_weight=0.5, entropy_weight=0.01)
NEAR = {"rel": 1e-5, "abs": 1e-6}


def samples(action, advantage, target, weight):
    return Samples(None, None, np.array(action), *np.float32([advantage, target, weight]))


def test_discrete_loss():
    old = np.float32([[0.5, 0.5]] * 5)
    new = np.float32([[0.8, 0.2]] * 2 + [[0.3, 0.7]] * 2 + [[0.01, 0.99]])
    batch = samples([0] * 5, [2, -2, 1, -1, 50], [1, 0, 2, 3, 50], [1, 1, 1, 1, 0])

    def loss(new):
        new, before = distrax.Categorical(probs=new), distrax.Categorical(probs=old)
        return ppo_loss(SETTINGS, new, before, np.ones(5, np.float32), batch, 0.3)

    total, terms = jax.jit(loss)(new)
    # The ratios are 1.6, 1.6, 0.6 and 0.6; clipping only ever lowers what is earned.
    policy = -(1.2 * 2 - 1.6 * 2 + 0.6 * 1 - 0.8 * 1) / 4
    kl = (math.log(0.5 / math.sqrt(0.16)) + math.log(0.5 / math.sqrt(0.21))) / 2
    entropy = -sum(p * math.log(p) for p in (0.8, 0.2, 0.3, 0.7)) / 2
    expected = {"policy_loss": policy, "kl": kl, "value_loss": 6 / 4, "entropy": entropy}
    assert jax.tree.map(float, terms) == pytest.approx(expected, **NEAR)
    assert total == pytest.approx(policy + 0.3 * kl + 0.5 * 1.5 - 0.01 * entropy, **NEAR)


def test_continuous_loss_and_its_gradient():
    batch = samples([1.0, 1.0, 0.0], [1, -1, 3], [0, 0, 0], [1, 1, 1])

    def loss(mean):
        new, old = distrax.Normal(mean, 0.5), distrax.Normal(np.zeros(3, np.float32), 1.0)
        _, terms = ppo_loss(SETTINGS, new, old, np.zeros(3, np.float32), batch, 0.0)
        return terms["policy_loss"], terms

    gradient, terms = jax.jit(jax.grad(loss, has_aux=True))(np.float32([0.5, 0.5, 0.5]))
    # r = 2 exp(a^2 / 2 - 2 (a - 1/2)^2): 2 at a = 1, and 2 / sqrt(e) = 1.213 at a = 0.
    assert terms["policy_loss"] == pytest.approx(-(1.2 - 2 + 1.2 * 3) / 3, **NEAR)
    assert terms["kl"] == pytest.approx(math.log(0.5) + (1 + 0.25) / 0.5 - 0.5, **NEAR)
    assert terms["entropy"] == pytest.approx(0.5 * math.log(2 * math.pi * math.e / 4), **NEAR)
    # Clipped samples pull no further. For the other, dr/dmean = r (a - mean) / deviation^2 = 4.
    np.testing.assert_allclose(gradient, [0, 4 / 3, 0], atol=1e-5)


@pytest.mark.parametrize(
    ("penalty", "kl", "expected"),
    [(0.2, 0.016, 0.4), (0.2, 0.014, 0.2), (0.2, 0.007, 0.2), (0.2, 0.006, 0.1), (0, 1, 0)],
)
def test_the_kl_penalty_adapts(penalty, kl, expected):
    assert adapted_penalty(penalty, kl, target=0.01) == expected


def test_the_critics_gradient_does_not_clip_the_actors():
    adam = optimiser(PPO(max_gradient=0.5))
    gradient = {"actor": np.float32([0.3]), "critic": np.float32([60, 80])}
    _, state = jax.jit(lambda g: adam.update(g, adam.init(g)))(gradient)
    for part, clipped in {"actor": [0.3], "critic": [0.3, 0.4]}.items():
        first_moment = state.inner_states[part].inner_state[1].mu[part]
        np.testing.assert_allclose(first_moment, 0.1 * np.array(clipped), rtol=1e-5)


def test_advantages_by_hand():
    reward, value = np.array([[1.0, 0, 2, 9]]), np.array([[0.5, 1, 1.5, 9]])
    valid = np.array([[True, True, True, False]])
    # The surprises are 1 + 0.9 - 0.5, 1.35 - 1 and 2 - 1.5; each passes 0.45 of itself back.
    expected = [[1.4 + 0.45 * (0.35 + 0.45 * 0.5), 0.35 + 0.45 * 0.5, 0.5, 0]]
    np.testing.assert_allclose(
        advantages.generalised_advantage(reward, value, valid, 0.9, 0.5), expected
    )


@given(st.integers(0, 2**32), st.integers(1, 8), st.floats(0, 1), st.floats(0, 1))
def test_advantages_are_a_weighted_mean_of_n_step_returns(seed, length, discount, mix):
    reward, value = np.random.default_rng(seed).normal(size=(2, 8))
    valid = np.arange(8) < length
    got = advantages.generalised_advantage(reward[None], value[None], valid[None], discount, mix)
    for t in range(length):
        left, worth = length - t, [*value[:length], 0]
        returns = [
            sum(discount**k * reward[t + k] for k in range(n)) + discount**n * worth[t + n]
            for n in range(1, left + 1)
        ]
        weights = [(1 - mix) * mix**n for n in range(left - 1)] + [mix ** (left - 1)]
        assert got[0, t] == pytest.approx(np.dot(weights, returns) - value[t], abs=1e-9)


def test_a_rollouts_baseline_is_the_mean_of_the_others_that_got_as_far():
    values = np.array([[1.0, 10, 5], [2, 20, 99], [6, 99, 99]])
    valid = np.array([[1, 1, 1], [1, 1, 0], [1, 0, 0]], bool)
    baseline = advantages.mean_of_others(values, valid)
    assert baseline[valid].tolist() == [4, 20, 0, 3.5, 10, 1.5]


def rollouts_of(best, final, reward=None):
    best = np.array(best, float)
    progress = np.broadcast_to(np.arange(best.shape[1]) / best.shape[1], best.shape)
    valid = ~np.isnan(best)
    final, spent = np.array(final, float), valid.mean(1)
    return Rollouts(None, None, reward, best, progress, valid, final, None, spent, None)


def test_the_reward_is_the_decades_that_the_error_fell():
    rollouts = rollouts_of([[105, 6], [15, np.nan]], [5.01, 5 + 1e-9])
    plain = advantages.rewards_of(rollouts, optimum=5, tolerance=1e-3, haste=0)
    np.testing.assert_allclose(plain.reward[..., 0], [[2, 2], [4, 0]], atol=1e-9)
    np.testing.assert_allclose(plain.final_error, [-2, -3])
    hasty = advantages.rewards_of(rollouts, optimum=5, tolerance=1e-3, haste=1)
    np.testing.assert_allclose(hasty.reward[..., 0], [[4, 3], [8, 0]], atol=1e-9)
    # The same totals, less twice the 5 and the 4 decades that there were to fall.
    late = advantages.rewards_of(rollouts, optimum=5, tolerance=1e-3, haste=1, late=True)
    np.testing.assert_allclose(late.reward[..., 0], [[-1.5, -1.5], [0, 0]], atol=1e-9)


@given(st.integers(0, 2**32), st.floats(1e-3, 1e6), st.floats(-100, 100))
def test_without_an_optimum_rewards_ignore_scale_and_offset(seed, scale, offset):
    best = -np.sort(-np.random.default_rng(seed).random((3, 5)))
    plain, moved = (
        advantages.rewards_of(rollouts_of(b[:, :-1], b[:, -1]), None, None, 0.5)
        for b in (best, scale * best + offset)
    )
    assert (plain.reward >= 0).all()
    np.testing.assert_allclose(moved.reward, plain.reward, atol=1e-6)
    np.testing.assert_allclose(moved.hints, plain.hints, atol=1e-5)


@pytest.mark.parametrize("optimum", [None, 0.0])
def test_rewards_stay_finite_when_searches_fail(optimum):
    some = advantages.rewards_of(
        rollouts_of([[np.inf, 4], [np.inf, np.inf]], [1, np.inf]), optimum, None, 0
    )
    assert np.isfinite(some.hints).all()
    assert (some.reward[0] > 0).all()
    assert (some.reward[1] == 0).all()
    none = advantages.rewards_of(rollouts_of([[np.inf, np.inf]], [np.inf]), optimum, None, 0)
    assert (none.reward == 0).all()


def test_thrift_charges_for_each_tenfold_of_the_evaluations():
    rollouts = rollouts_of([[1, 1, 1], [1, np.nan, np.nan]], [1, 1])
    rollouts = rollouts._replace(progress=np.array([[1e-3, 0.01, 0.1]] * 2), spent=np.r_[1, 0.1])
    reward = advantages.rewards_of(rollouts, 0, 1e-3, haste=0, thrift=0.5).reward
    np.testing.assert_allclose(reward[..., 0], [[-0.5, -0.5, -0.5], [-1, 0, 0]])


def test_a_policys_own_rewards_are_kept():
    rollouts = rollouts_of([[3, np.nan]], [1], reward=np.array([[[0.5, -1], [7, 7]]]))
    assert advantages.rewards_of(rollouts, 0, None, 1).reward.tolist() == [[[0.5, -1], [0, 0]]]


def test_settings_for_a_policy_can_be_changed_one_by_one():
    ppo = PPO.for_policy(SmartSwarm(), epochs=4)
    assert (ppo.epochs, ppo.discount, ppo.clip) == (4, 0, PPO().clip)


@pytest.mark.parametrize(
    "setting",
    [
        {"epochs": 0},
        {"minibatch": 2.5},
        {"discount": 1.1},
        {"learning_rate": -1},
        {"clip": math.nan},
        {"haste": "high"},
        {"critic": 64},
        {"critic": (64, 0)},
    ],
    ids=str,
)
def test_bad_settings_are_named(setting):
    with pytest.raises(ValueError, match=next(iter(setting))):
        PPO(**setting)
