"""The statistics of the hashed random numbers. All seeds are fixed, so no test can flake."""

import jax
import numpy as np
import pytest
import scipy.special
from scipy import stats

from jaxswarm.core.stream import Stream

RARE = 1e-4
SEARCHES, STEPS, SHAPE = 32, 32, (8, 32)


@pytest.fixture(scope="module")
def draws():
    """Each kind of number as the loop draws it: (searches, steps, coordinates, particles)."""

    def draw(run, step):
        stream = Stream.from_words(0, 0).fold(0, run).fold(step)
        first, second = stream.uniform_pair("pull", SHAPE)
        return {
            "bits": stream.bits("bits", SHAPE),
            "uniform": stream.uniform("a", SHAPE),
            "renamed": stream.uniform("b", SHAPE),
            "first": first,
            "second": second,
            "normal": stream.normal("normal", SHAPE),
            "integers": stream.integers("integers", SHAPE, 7),
            "categorical": stream.categorical("pick", np.log(SHARES)[:, None] + 0 * first[0]),
        }

    grid = jax.jit(jax.vmap(jax.vmap(draw, (None, 0)), (0, None)))
    return jax.device_get(grid(np.arange(SEARCHES), np.arange(STEPS)))


SHARES = np.float32([0.7, 0.25, 0.05])


def independence(first, second):
    """The p-value of a test that pairs of uniform numbers fill a 16 x 16 grid evenly."""
    counts, *_ = np.histogram2d(first.ravel(), second.ravel(), 16, [(0, 1), (0, 1)])
    return stats.chisquare(counts.ravel()).pvalue


@pytest.mark.parametrize("kind", ["uniform", "first", "second"])
def test_uniform_numbers_are_uniform_and_never_0_or_1(draws, kind):
    assert 0 < draws[kind].min() < draws[kind].max() < 1
    assert stats.kstest(draws[kind].ravel(), "uniform").pvalue > RARE


@pytest.mark.parametrize("axis", range(4), ids=["searches", "steps", "coordinates", "particles"])
@pytest.mark.parametrize("kind", ["uniform", "first", "second", "normal"])
def test_neighbours_are_independent(draws, kind, axis):
    numbers = scipy.special.ndtr(draws[kind]) if kind == "normal" else draws[kind]
    numbers = np.moveaxis(numbers, axis, 0)
    assert independence(numbers[::2], numbers[1::2]) > RARE


def test_names_and_the_halves_of_a_pair_are_independent(draws):
    assert independence(draws["uniform"], draws["renamed"]) > RARE
    assert independence(draws["first"], draws["second"]) > RARE
    assert independence(draws["first"], draws["first"] * 3 % 1) < RARE  # The test can fail.


def test_every_bit_is_fair(draws):
    words = draws["bits"].ravel()
    shares = ((words[:, None] >> np.arange(32, dtype=np.uint32)) & 1).mean(0)
    assert abs(shares - 0.5).max() < 4.5 * 0.5 / np.sqrt(words.size)


def test_normal_numbers_are_normal_into_the_tails(draws):
    numbers = draws["normal"].ravel()
    assert stats.kstest(numbers, "norm").pvalue > RARE
    assert stats.binomtest((abs(numbers) > 3).sum(), numbers.size, 0.0027).pvalue > RARE


def test_discrete_draws_have_their_shares(draws):
    counts = np.bincount(draws["integers"].ravel())
    assert len(counts) == 7
    assert stats.chisquare(counts).pvalue > RARE
    counts = np.bincount(draws["categorical"].ravel())
    assert (
        stats.chisquare(
            counts, SHARES.astype(float) / SHARES.sum(dtype=float) * counts.sum()
        ).pvalue
        > RARE
    )


def test_a_million_searches_of_neighbouring_seeds_have_distinct_keys():
    seed, row, run = np.indices((100, 100, 100), np.uint32).reshape(3, -1)
    stream = jax.jit(lambda s, r, k: Stream.from_words(0 * s, s).fold(r, k))(seed, row, run)
    keys = np.asarray(stream.high, np.uint64) << 32 | np.asarray(stream.low, np.uint64)
    assert np.diff(np.sort(keys)).all()


def test_flipping_any_bit_of_a_seed_flips_half_the_output():
    seeds = np.random.default_rng(0).integers(0, 100, (1, 500), np.uint64)
    seeds = seeds ^ np.array([0, *(1 << bit for bit in range(64))], np.uint64)[:, None]

    def first_word(high, low):
        return Stream.from_words(high, low).fold(0, 0).fold(0).bits("x", ())

    words = np.asarray(jax.jit(first_word)(np.uint32(seeds >> 32), seeds.astype(np.uint32)))
    flipped = np.bitwise_count(words[1:] ^ words[0]).mean(1)
    assert abs(flipped - 16).max() < 1.5
