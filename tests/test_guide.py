"""Runs each example of docs/guide.md, and checks what it finds."""

import re
from pathlib import Path

import numpy as np
import pytest

from jaxswarm.running import geometry

GUIDE = (Path(__file__).parents[1] / "docs" / "guide.md").read_text()
IMPORTS, *EXAMPLES = re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)


def check_fits(fits, frequencies, **_):
    assert fits.success.all()
    assert np.mean(abs(fits.x["frequency"] - frequencies) < 0.05) >= 0.98


def check_vessel(vessel, **_):
    assert vessel.success
    assert 6059 < vessel.fun < 6059.714 * 1.01


def check_tuned(tuned, **_):
    np.testing.assert_allclose(tuned.x, [1, -0.5], atol=0.05)
    assert Path("tuning.safetensors").is_file()


def check_campaign(campaign, **_):
    assert campaign.x == {"hours": 4, "temperature": pytest.approx(65, abs=2)}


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
    check_fits,
    check_vessel,
    check_tuned,
    check_campaign,
    check_compared,
    check_leapt,
    check_found,
    check_moved,
]


@pytest.mark.parametrize(
    ("example", "check"), list(zip(EXAMPLES, CHECKS, strict=True)), ids=[c.__name__ for c in CHECKS]
)
def test_example(example, check, tmp_path, monkeypatch):
    # Lanes are slow to compile, and the demo's test takes them.
    monkeypatch.setattr(geometry, "_FEWEST_SEARCHES_FOR_LANES", 1000)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    exec(compile(IMPORTS + example, "guide.md", "exec"), names)
    check(**names)
