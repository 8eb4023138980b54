"""Runs each example of the task pages and of the guide, and checks what it finds."""

import re
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow


def examples(page):
    text = (Path(__file__).parents[1] / "docs" / f"{page}.md").read_text()
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


IMPORTS, *EXAMPLES = examples("guide")


def check_fits(fits, frequencies, rates, **_):
    assert (abs(fits.x["frequency"] - frequencies[:, 0]) < 5 * fits.stderr["frequency"]).all()
    assert (abs(rates.x - [0.55, 0.028, 0.024, 0.8]) < 4 * rates.stderr).all()
    assert Path("fit.png").stat().st_size > 10_000


def check_designs(vessel, tubes, **_):
    assert vessel.success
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


@pytest.mark.parametrize("check", [check_fits, check_designs, check_simulators])
def test_page(check, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, page = {"__name__": "__main__"}, check.__name__.removeprefix("check_")
    exec(compile("".join(examples(page)), f"{page}.md", "exec"), names)
    check(**names)


def check_compared(compared, **_):
    timid, bold = np.median(compared.fun, axis=1)
    assert bold < 1e-4 < timid


def check_leapt(leapt, **_):
    assert leapt.fun < 1e-4


def check_found(found, **_):
    np.testing.assert_allclose(found.x, 1, atol=0.05)


def check_moved(moved, **_):
    np.testing.assert_allclose(moved.x, 1, atol=1e-3)
    assert len(moved.history) == 100


CHECKS = [
    check_compared,
    check_leapt,
    check_found,
    check_moved,
]


@pytest.mark.parametrize(
    ("example", "check"), list(zip(EXAMPLES, CHECKS, strict=True)), ids=[c.__name__ for c in CHECKS]
)
def test_example(example, check, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(compile(IMPORTS + example, "guide.md", "exec"), names)
    check(**names)
