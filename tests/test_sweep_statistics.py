import csv
import io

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


def test_bootstrap_has_the_textbook_width_even_for_three_values_a_stratum():
    strata = np.random.default_rng(1).normal(np.arange(40)[:, None] * 100, 1, (40, 3))
    standard_error = np.sqrt(strata.var(axis=1, ddof=1).sum() / 3) / 40
    mean, low, high = statistics.bootstrap(list(strata))
    assert mean == pytest.approx(strata.mean())
    assert (mean - low, high - mean) == pytest.approx((1.96 * standard_error,) * 2, rel=0.07)


def test_bootstrap_claims_no_interval_without_evidence():
    assert f"{statistics.bootstrap([np.array([2.0])]):.1f}" == "2.0 [nan, nan]"
    assert f"{statistics.bootstrap([np.array([2.0, np.inf])])}" == "inf [nan, nan]"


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
