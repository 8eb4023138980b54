"""The manual is true: its examples print what it shows, and its tables are the benchmarks'."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import jaxswarm

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SNIPPETS = runpy.run_path(str(ROOT / "docs" / "snippets.py"))
NUMBER = r"[-+]?\d+\.?\d*(?:e[-+]?\d+)?"


def assert_alike(printed, shown):
    """Another machine rounds differently, so a number may differ by 2% or in its last digit."""
    assert re.findall("[A-Za-z]{2,}", printed) == re.findall("[A-Za-z]{2,}", shown)
    for ours, theirs in zip(*(re.findall(NUMBER, text) for text in (printed, shown)), strict=True):
        decimals = max(len(number.partition(".")[2]) for number in (ours, theirs))
        assert float(ours) == pytest.approx(
            float(theirs), 0.02, 2.1 / 10**decimals * (decimals > 0)
        )


def check_fits(fits, frequencies, rates, **_):
    assert (abs(fits.x["frequency"] - frequencies[:, 0]) < 5 * fits.stderr["frequency"]).all()
    assert (abs(rates.x - [0.55, 0.028, 0.024, 0.8]) < 4 * rates.stderr).all()
    assert Path("fit.png").stat().st_size > 10_000


def check_designs(vessel, tubes, **_):
    assert 6059 < vessel.fun < 6059.714 * 1.01
    assert tubes.success.all()
    assert (np.diff(tubes.fun) < 0).all()
    np.testing.assert_allclose(tubes.constraints, 0, atol=1e-6)


def check_simulators(tuned, best, campaign, steady, **_):
    assert tuned.fun < 0.52
    np.testing.assert_allclose(best.x, [1, 0], atol=0.01)
    assert campaign.x == {"hours": 4, "temperature": pytest.approx(65, abs=0.5)}
    np.testing.assert_allclose(steady.x, 1, atol=0.2)
    assert min(Path(f"{name}.png").stat().st_size for name in ("trials", "variables")) > 10_000


def check_architecture(leapt, **_):
    assert leapt.fun < 1e-4


def check_moving(moved, **_):
    np.testing.assert_allclose(moved.x, 1, atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text()], ids=lambda page: page.stem
)
def test_a_page_prints_what_it_shows(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for code, shown in SNIPPETS["SNIPPET"].findall(page.read_text()):
        assert_alike(SNIPPETS["printed_by"](code, names), shown)
    if check := globals().get(f"check_{page.stem}"):
        check(**names)


def test_each_result_has_one_table_and_that_is_current():
    tables, names = runpy.run_path(str(ROOT / "benchmarks" / "tables.py")), ["controller-schedules"]
    for text in map(Path.read_text, PAGES):
        assert tables["filled"](text) == text, "run python benchmarks/tables.py"
        names += [place[2] for place in tables["PLACE"].finditer(text)]
    assert sorted(names) == sorted(path.stem for path in ROOT.glob("benchmarks/results/*"))
    assert len(tables["picture"]().axes) == 9


def test_the_api_page_has_every_public_name():
    listed = re.findall(r"::: jaxswarm\.(\w+)\n", (ROOT / "docs" / "api.md").read_text())
    assert sorted(listed) == sorted([*jaxswarm.__all__, "plot"])
