"""Fits against SciPy's. Tests share a model and shapes where they can, and so a program."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.stats
from trials import alone

import jaxswarm
from jaxswarm import Status
from jaxswarm.fitting.bands import curve_of
from jaxswarm.fitting.covariance import unscaled_covariance
from jaxswarm.fitting.readings import read_readings
from jaxswarm.problem.losses import LOSSES, Loss

T = np.linspace(0, 6, 40)
TRUTH = np.array([2.0, 0.4, 5.0])
BOX = [(0, 5), (0, 2), (0, 10)]
QUICK = alone("least squares")
fit_rows = functools.partial(jaxswarm.curve_fit, policy=QUICK)


def ringing(t, height, decay, frequency):
    xp = jnp if isinstance(height, jax.Array) else np
    return height * xp.exp(-decay * t) * xp.cos(frequency * t)


def readings(rows, seed=0, sigma=0.1):
    return ringing(T, *TRUTH) + sigma * np.random.default_rng(seed).normal(size=(rows, len(T)))


def assert_as_scipy(x, covariance, y, **options):
    known = ~np.isnan(y)
    expected = scipy.optimize.curve_fit(ringing, T[known], y[known], TRUTH, **options)
    np.testing.assert_allclose(x, expected[0], 1e-4)
    errors = np.sqrt(np.diag(expected[1]))
    np.testing.assert_allclose((covariance - expected[1]) / np.outer(errors, errors), 0, atol=2e-3)


def test_rows_match_scipy_and_one_with_too_few_readings_harms_no_other():
    y = readings(4)
    y[1, ::3], y[2, 2:] = np.nan, np.nan
    fits = fit_rows(ringing, T, y, BOX)
    assert fits.status.tolist() == [Status.AGREEMENT] * 2 + [
        Status.TOO_FEW_READINGS,
        Status.AGREEMENT,
    ]
    assert fits.success.tolist() == [True, True, False, True]
    assert fits.dof.tolist() == [37, 23, 0, 37]
    assert np.isnan([fits.x[2], fits.stderr[2]]).all()
    assert fits.nfev.max() < 2000
    for row in (0, 1, 3):
        assert_as_scipy(fits.x[row], fits.covariance[row], y[row])
    np.testing.assert_allclose(fits.fun[0], ((ringing(T, *fits.x[0]) - y[0]) ** 2).sum())
    assert "fewer readings" in str(fits)


def test_intervals_cover_the_truth():
    fits = fit_rows(ringing, T, readings(800).reshape(2, 400, -1), BOX)
    assert fits.covariance.shape == (2, 400, 3, 3)
    reach = scipy.stats.t.ppf(0.975, fits.dof)[..., None] * fits.stderr
    assert 0.935 < (abs(fits.x - TRUTH) < reach).mean() < 0.965


def test_a_fixed_parameter_has_no_error_and_one_on_a_limit_is_marked():
    y = readings(4)
    fits = fit_rows(ringing, T, y, [(2, 2), (0, 0.3), (0, 10)])
    assert (fits.on_limit == [False, True, False]).all()
    assert (fits.x[:, 1] == 0.3).all()
    assert (fits.stderr[:, 0] == 0).all()
    assert (fits.dof == 38).all()


def test_what_the_data_cannot_determine_has_an_infinite_error():
    fits = fit_rows(ringing, 0 * T, readings(4) + 1, BOX)
    assert (fits.stderr[:, 1:] == np.inf).all()
    np.testing.assert_allclose(fits.stderr[:, 0], scipy.stats.sem(readings(4), 1, ddof=3), 1e-6)


@pytest.mark.parametrize(
    "box", [[(0, 1e7)] * 2 + [(0, 10)], [(1e-9, 1e9), (1e-12, 1e3), (0.01, 10)]]
)
def test_bounds_may_span_decades(box):
    np.testing.assert_allclose(fit_rows(ringing, T, readings(4, sigma=0), box).x, [TRUTH] * 4, 1e-9)


def test_each_row_has_its_own_times_errors_bounds_and_start():
    t, sigma = T * [[1], [10], [1]], np.linspace(0.05, 0.3, len(T)) * np.ones((3, 1))
    y = pd.DataFrame(readings(3, sigma=sigma) * [[1], [1], [np.nan]], index=list("abc"))
    tallest = y.abs().max(axis=1)
    bounds = {"height": (0, 3 * tallest), "frequency": (0, [10, 1, 10]), "decay": (0, 2)}
    x0 = {"height": tallest, "frequency": 0.3, "decay": 1}
    fits = fit_rows(
        ringing, t, y, bounds, sigma=sigma, absolute_sigma=True, bounds_axes=0, x0=x0, x0_axes=0
    )
    table = fits.to_pandas()
    assert list(fits.x) == list(fits.names) == list(bounds)
    assert table["success"].to_dict() == {"a": True, "b": True, "c": False}
    for row, unit in ("a", 1), ("b", np.array([1, 10, 10])):
        x, order = table.loc[row, ["height", "decay", "frequency"]].to_numpy(float), [0, 2, 1]
        covariance = fits.covariance[y.index.get_loc(row)][np.ix_(order, order)] * np.outer(
            unit, unit
        )
        assert_as_scipy(
            x * unit, covariance, y.loc[row].to_numpy(), sigma=sigma[0], absolute_sigma=True
        )


@pytest.mark.parametrize("loss", LOSSES)
def test_a_python_model_matches_scipy_within_its_budget(loss):
    y, calls = readings(1)[0], []
    y[[5, 20]] += 3

    def model(t, *p):
        calls.append(p)
        return ringing(t, *p)

    fit = fit_rows(model, T, y, BOX, loss=loss, f_scale=0.15, jit=False, max_evals=900)
    assert len(calls) == fit.nfev <= 900
    assert_as_scipy(fit.x, fit.covariance, y, method="trf", loss=loss, f_scale=0.15, ftol=1e-13)


def test_a_matrix_sigma_and_columns_of_a_frame():
    covariance = 0.01 * 0.5 ** abs(np.subtract.outer(*[np.arange(len(T))] * 2))
    frame = pd.DataFrame(readings(2).T, index=T, columns=["left", "right"])
    fits = fit_rows(ringing, frame.index, frame, BOX, sigma=covariance, jit=False, vectorized=True)
    assert fits.to_pandas().index.tolist() == ["left", "right"]
    assert_as_scipy(fits.x[1], fits.covariance[1], frame["right"].to_numpy(), sigma=covariance)
    curve, low, high = jaxswarm.confidence_band(fits, ringing, 0.0, row="right")
    assert curve == pytest.approx(fits.x[1, 0])
    assert (high - low) / 2 == pytest.approx(scipy.stats.t.ppf(0.975, 37) * fits.stderr[1, 0])
    with pytest.raises(ValueError, match="label of just one fit"):
        jaxswarm.confidence_band(fits, ringing, 0.0, row="middle")


@pytest.mark.parametrize(
    "labels", [{}, {"columns": list("abc")}, {"index": T[:3], "columns": T[:3]}]
)
def test_a_square_frame_is_refused_unless_one_axis_is_t(labels):
    with pytest.raises(ValueError, match="square DataFrame"):
        fit_rows(ringing, T[:3], pd.DataFrame(np.eye(3), **labels), BOX)


@pytest.mark.parametrize("axis", ["index", "columns"])
def test_the_series_of_a_square_frame_run_along_t(axis):
    y = np.arange(9.0).reshape(3, 3)
    read = read_readings(T[:3], pd.DataFrame(y, **{axis: T[:3]}), None, np.shape)
    np.testing.assert_array_equal(read.y, y.T if axis == "index" else y)


def test_an_interrupted_python_fit_resumes_as_if_it_had_not_been(tmp_path):
    y, calls = readings(1)[0], []

    def model(t, *p):
        calls.append(p)
        if len(calls) in (4, 70):
            raise KeyboardInterrupt
        return ringing(t, *p)

    go = functools.partial(fit_rows, t=T, y=y, bounds=BOX, jit=False, max_evals=900)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            go(model, checkpoint=tmp_path / "fit", resume=True)
    resumed, whole = go(model, checkpoint=tmp_path / "fit", resume=True), go(ringing)
    assert (resumed.nfev, resumed.fun) == (whole.nfev, whole.fun)


def test_complex_residuals_inside_jit_in_float32():
    s = 1j * np.geomspace(1, 1e5, 20).astype(np.float32)

    def impedance(p):
        return p[0] + p[1] / (1 + s * p[1] * p[2])

    def fit(seen):
        bounds = [(0, 1e3), (1, 1e6), jaxswarm.Float(1e-10, 1e-2, log=True)]
        return jaxswarm.least_squares(lambda p: impedance(p) / seen - 1, bounds, policy=QUICK)

    found = jax.jit(fit)(impedance([20, 3e3, 4e-7]))
    np.testing.assert_allclose(found.x, [20, 3e3, 4e-7], 1e-4)
    assert (found.dof, found.status) == (37, Status.AGREEMENT)


def test_a_curved_valley():
    """Meyer's thermistor, whose least sum of squares NIST certifies."""
    t = np.arange(50, 126, 5)
    y = [34780, 28610, 23650, 19630, 16370, 13720, 11540, 9744, 8261, 7030, 6005, 5147, 4427, 3820]
    fit = fit_rows(
        lambda t, a, b, c: a * np.exp(b / (t + c)),
        t,
        [*y, 3307, 2872],
        [(0, 1), (0, 5e4), (100, 5e3)],
        jit=False,
    )
    assert fit.fun == pytest.approx(87.945855171, rel=1e-7)
    np.testing.assert_allclose(fit.stderr, [1.5687892471e-4, 23.309021107, 0.78486103508], 1e-3)
    assert "with 13 degrees of freedom" in str(fit)


def test_the_band_of_a_line_is_the_textbooks():
    y = 2 * T + np.random.default_rng(0).normal(size=len(T))
    line, variance = np.polyfit(T, y, 1, cov=True)
    fit = jaxswarm.Fit(line, 1.0, 1, 0, 1, 1, 0, 0, covariance=variance, dof=38, names=("a", "b"))
    curve = curve_of(fit, lambda t, a, b: a * t + b, T, y, None, None, (), 0.95)
    scatter = np.sqrt((curve.residuals**2).sum() / 38)
    leverage = 1 / len(T) + (curve.grid - T.mean()) ** 2 / ((T - T.mean()) ** 2).sum()
    np.testing.assert_allclose(
        curve.band[1] - curve.values, 2.02439 * scatter * leverage**0.5, 1e-5
    )


@pytest.mark.parametrize("seed", range(5))
def test_covariance_with_a_redundant_pair_and_an_equality(seed):
    rng = np.random.default_rng(seed)
    jacobian = rng.normal(size=(12, 5)) * 10 ** rng.uniform(-6, 6, 5)
    jacobian[:, 4] = 3 * jacobian[:, 3]
    normal = np.r_[np.linalg.norm(jacobian[:, :2], axis=0), 0, 0, 0]
    with jax.enable_x64():
        found, fitted = jax.jit(unscaled_covariance, static_argnums=3)(
            jacobian.T, normal[:, None], np.ones(5, bool), 1e-11
        )
    basis = np.array([[normal[1], -normal[0], 0, 0], [0, 0, 1, 0], [0, 0, 0, 1]]).T
    basis /= np.linalg.norm(jacobian[:, :4] @ basis, axis=0)
    reduced = jacobian[:, :4] @ basis
    expected = basis @ np.linalg.inv(reduced.T @ reduced) @ basis.T
    np.testing.assert_allclose(np.asarray(found)[:3, :3], expected[:3, :3], 1e-6)
    assert np.isinf(np.diag(found)[3:]).all()
    assert fitted == 4


@pytest.mark.parametrize(
    ("name", "expected"),
    [("soft_l1", 8 * (10**0.5 - 1)), ("huber", 20), ("cauchy", 4 * np.log(10)), ("linear", 36)],
)
def test_each_loss_by_hand(name, expected):
    residuals = Loss(name, 2).residuals({"a": -6.0, "b": [0j]}, float, np)
    np.testing.assert_allclose(residuals, [-(expected**0.5), 0, 0])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"y": np.r_[1.0, 2, [np.nan] * 38]}, "2 readings, too few for 3"),
        ({"y": np.ones((40, 3))}, "must end in that"),
        ({"y": np.ones(39)}, "returns shape"),
        ({"y": np.r_[np.inf, T[1:]]}, "infinity"),
        ({"sigma": 0 * T}, "sigma must be positive"),
        ({"sigma": np.ones(3)}, "sigma has shape"),
        ({"t": np.arange(40).astype("datetime64[D]")}, "subtract an origin"),
        ({"t": pd.Series(T), "y": pd.Series(T)[::-1]}, "different orders"),
        ({"loss": "l1"}, "loss must be one of"),
        ({"f_scale": 0}, "f_scale"),
        ({"y": np.ones((2, 40)), "x0": np.ones((2, 3))}, "x0_axes"),
        ({"y": np.ones((2, 40)), "bounds": [BOX] * 3, "bounds_axes": 0}, "numbers of rows differ"),
        ({"jit": False, "max_evals": 7}, "above the 7 evaluations"),
        ({"method": "lm"}, "unexpected keyword"),
    ],
)
def test_bad_input_is_named(change, words):
    with pytest.raises((TypeError, ValueError), match=words):
        jaxswarm.curve_fit(**{"model": ringing, "t": T, "y": T, "bounds": BOX} | change)


def test_a_curve_is_drawn_over_its_own_row_after_a_list_of_policies():
    y = readings(2)
    fits = jaxswarm.curve_fit(ringing, T, y, BOX, policy=[QUICK] * 2)
    np.testing.assert_array_equal(curve_of(fits, ringing, T, y, None, (0, 1), (), 0.95).y, y[1])
