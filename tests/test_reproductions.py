"""The demo, and the quick modes of the AIO and topology reproductions."""

import csv
import runpy
from pathlib import Path

import numpy as np
import pytest
import scipy.optimize

import jaxswarm

EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name):
    return runpy.run_path(str(EXAMPLES / f"{name}.py"))


def values_of(folder, optimizer, column="fun"):
    with open(folder / "records.csv", newline="") as file:
        return [float(row[column]) for row in csv.DictReader(file) if row["optimizer"] == optimizer]


@pytest.mark.slow
def test_the_fertility_demo_agrees_with_least_squares(tmp_path, capsys):
    demo = example("fertility")
    demo["main"](["--out", str(tmp_path / "fits.png")])
    lines = capsys.readouterr().out.splitlines()
    assert (tmp_path / "fits.png").stat().st_size > 10_000
    assert any(line.startswith("Too little data") and "Monaco" in line for line in lines)

    years, rates = demo["load"]()
    kenya = rates.loc["Kenya"].to_numpy()
    assert np.isnan(kenya).any()
    expected, covariance = scipy.optimize.curve_fit(
        lambda t, high, low, middle, rate: low + (high - low) / (1 + np.exp(rate * (t - middle))),
        years,
        kenya,
        p0=[8, 4, 1990, 0.1],
        nan_policy="omit",
    )
    (printed,) = (line.replace("+-", "").split()[1:] for line in lines if line.startswith("Kenya"))
    np.testing.assert_allclose(np.array(printed[::2], float), expected, atol=0.006)
    np.testing.assert_allclose(
        np.array(printed[1::2], float), np.diag(covariance) ** 0.5, atol=0.006
    )


@pytest.mark.slow
def test_aio(tmp_path):
    main = example("paper_aio")["main"]
    main(["--quick", "--out", str(tmp_path)])
    assert {n for name in ("AIO", "PSO") for n in values_of(tmp_path, name, "nfev")} == {50_000}
    assert np.median(values_of(tmp_path, "AIO")) < np.median(values_of(tmp_path, "PSO"))
    assert (tmp_path / "tables.md").read_text().count("## ") == 3
    assert len(list(tmp_path.glob("*.png"))) == 2
    with pytest.raises(SystemExit):
        main(["--quick", "--out", str(tmp_path)])


@pytest.mark.slow
def test_topology(tmp_path):
    main = example("paper_topology")["main"]
    main(["--quick", "--out", str(tmp_path)])
    _, _, ours, printed, *_ = (tmp_path / "table.md").read_text().splitlines()
    assert [cell.strip() for cell in printed.split("|")[3:7]] == [
        "4.68", "7.14 +", "8.82 +", "5.31 ="
    ]  # fmt: skip
    for name, cell in zip(("agent", "local", "global"), ours.split("|")[3:], strict=False):
        assert cell.split()[0] == f"{np.mean(values_of(tmp_path, name)):.2f}"
    assert np.mean(values_of(tmp_path, "local")) == pytest.approx(7.14, abs=1.5)
    assert len(list(tmp_path.glob("*.png"))) == 3
    with pytest.raises(SystemExit):
        main(["--quick", "--out", str(tmp_path)])


@pytest.mark.slow
def test_the_shipped_topology_policy_beats_random_switching():
    policies = {"trained": jaxswarm.load_policy("topology"), "random": jaxswarm.TopologySwitch()}
    policies = {label: policy.replace(n_particles=20) for label, policy in policies.items()}
    results = jaxswarm.sweep(policies, ["rastrigin"], dimensions=[30], runs=300, max_evals=20_000)
    assert results.difference("trained", "random").high < 0
