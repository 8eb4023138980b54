import csv
import io
import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from jaxswarm.experiments import statistics
from jaxswarm.experiments.text import as_csv, as_markdown


def test_target_share_counts_the_targets_at_or_above_the_error():
    errors = np.array([np.inf, 101, 100, 1, 0.99, 1.1e-8, 1e-8, 0, -1e-12])
    expected = np.array([0, 0, 1, 11, 11, 50, 51, 51, 51]) / 51
    np.testing.assert_allclose(statistics.target_share(errors), expected)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.floats(0, 0.4), min_size=1, max_size=12))
def test_holm_rejects_what_the_step_down_procedure_rejects(p_values):
    rejected = []
    for done, p in enumerate(sorted(p_values)):
        if p * (len(p_values) - done) > 0.3:
            break
        rejected.append(p)
    assert sorted(np.array(p_values)[statistics.holm(p_values) <= 0.3]) == rejected


def test_signed_rank_test_agrees_with_scipy_and_takes_ties_and_infinities():
    differences = np.random.default_rng(0).normal(-0.5, 1, 30)
    p, sign = statistics.signed_rank_test(differences)
    assert (p, sign) == (pytest.approx(stats.wilcoxon(differences).pvalue), -1)
    assert statistics.signed_rank_test(np.zeros(5)) == (1, 0)
    first, second = np.array([np.inf, np.inf, 2, 3, 4, 5]), np.array([np.inf, 0, 1, 1, 1, 1])
    five_wins = statistics.paired_differences(first, second)
    assert statistics.signed_rank_test(five_wins) == (pytest.approx(2 / 2**5), 1)


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.lists(st.integers(-4, 4).filter(bool), min_size=1, max_size=12))
def test_signed_rank_p_value_is_the_share_of_all_signs_that_are_as_extreme(differences):
    sizes = np.abs(differences)
    ranks = np.array([(sizes < size).sum() + ((sizes == size).sum() + 1) / 2 for size in sizes])
    observed = np.sign(differences) @ ranks
    possible = np.array(list(itertools.product((-1, 1), repeat=len(ranks)))) @ ranks
    expected = np.mean(abs(possible) >= abs(observed)), np.sign(observed)
    assert statistics.signed_rank_test(np.array([0, *differences])) == expected


def test_eleven_equal_wins_and_three_losses_are_not_significant():
    p, sign = statistics.signed_rank_test(np.repeat([0.5, -0.5], [11, 3]))
    assert (p, sign) == (2 * (1 + 14 + 91 + 364) / 2**14, 1)
    assert round(p, 3) == 0.057


@pytest.mark.parametrize("sizes", [1, 3, 10**9])
def test_the_normal_approximation_is_close_where_it_takes_over(sizes, monkeypatch):
    pairs = statistics.MOST_EXACT_PAIRS + 1
    signs = np.where(np.arange(pairs) < 0.55 * pairs, 1, -1)
    differences = signs * np.random.default_rng(0).integers(1, sizes + 1, pairs)
    approximate, _ = statistics.signed_rank_test(differences)
    monkeypatch.setattr(statistics, "MOST_EXACT_PAIRS", pairs)
    exact, _ = statistics.signed_rank_test(differences)
    assert approximate != exact
    assert approximate == pytest.approx(exact, rel=0.01)


@pytest.mark.parametrize(
    ("sizes", "deviations", "confidence"),
    [
        ([2], [1], 0.95),
        ([3], [1], 0.95),
        ([5], [1], 0.95),
        ([5], [1], 0.8),
        ([5, 5, 20], [10, 1, 3], 0.95),
        ([3] * 12, [1] * 12, 0.95),
    ],
)
def test_t_interval_covers_the_true_mean_as_often_as_it_claims(sizes, deviations, confidence):
    rng, trials = np.random.default_rng(0), 3_000
    means = 100.0 * np.arange(len(sizes))
    covered = 0
    for _ in range(trials):
        strata = list(map(rng.normal, means, deviations, sizes))
        _, low, high = statistics.t_interval(strata, confidence)
        covered += low < means.mean() < high
    sampling_error = np.sqrt(confidence * (1 - confidence) / trials)
    assert covered / trials == pytest.approx(confidence, abs=3 * sampling_error)


@pytest.mark.parametrize("unit", [1, 1e-200, 1e200])
def test_t_interval_of_two_strata_is_half_of_welchs_in_any_unit(unit):
    first, second = np.array([1.0, 4, 9]), np.array([2.0, 3, 3, 5, 6])
    welch = stats.ttest_ind(first, -second, equal_var=False).confidence_interval(0.9)
    interval = statistics.t_interval([unit * first, unit * second], 0.9)
    np.testing.assert_allclose(interval, unit * np.array([np.mean(welch), *welch]) / 2)


def test_t_interval_claims_no_more_than_the_evidence():
    assert f"{statistics.t_interval([np.array([2.0])]):.1f}" == "2.0 [nan, nan]"
    assert f"{statistics.t_interval([np.array([2.0, np.inf])])}" == "inf [nan, nan]"
    assert statistics.t_interval([np.ones(3), np.zeros(2)]) == (0.5, 0.5, 0.5)


def test_quantiles_stay_finite_until_they_touch_an_infinite_value():
    values = np.array([1, 2, 3, np.inf, np.inf])
    assert statistics.quantiles(values, (0.125, 0.5, 0.6, 1)).tolist() == [1.5, 3, np.inf, np.inf]


def test_users_text_stays_text():
    names = ["=1+1", "+a", "-b", "@c", " =d", 'say "x",\ny', "größe"]
    rows = list(csv.reader(io.StringIO(as_csv([{"=n": name, "v": -1.5} for name in names]))))
    assert rows[0] == ["'=n", "v"]
    assert rows[1:] == [[f"'{n}", "-1.5"] for n in names[:5]] + [[n, "-1.5"] for n in names[5:]]
    last_line = as_markdown([{"a": "x|<b>\n[l](u) _i_ snake_case"}]).splitlines()[-1]
    assert last_line == r"| x\|\<b\> [l\](u) \_i\_ snake_case |"
