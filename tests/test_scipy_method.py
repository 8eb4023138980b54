"""jaxswarm as a method of SciPy's `minimize`, and so of basinhopping and lmfit."""

import lmfit
import numpy as np
import pytest
import scipy.optimize
from trials import BOX, CENTRE, START, D, Logged, bowl, search_python, sized

import jaxswarm
from jaxswarm import Status

PSO = sized("pso")
BRIEF = {"max_evals": 5 * PSO.size}
either_way = pytest.mark.parametrize("bounds", [BOX, None], ids=["bounded", "unbounded"])


def through_scipy(fun=bowl, options=(), x0=START, **keywords):
    options = {"policy": PSO, "max_evals": 2_000} | dict(options)
    keywords = {"bounds": BOX, "method": jaxswarm.scipy_method} | keywords
    return scipy.optimize.minimize(fun, x0, options=options, **keywords)


def far_bowl(x):
    return bowl(x - [0, 1_000, -300, 0])


def test_scipy_gets_its_own_kind_of_result():
    bounds = scipy.optimize.Bounds(-5, 5)
    found = through_scipy(lambda x, a: bowl(x) + a, {"seed": 0}, args=(2,), bounds=bounds)
    ours = search_python(PSO, lambda x: bowl(x) + 2, max_evals=2_000)
    assert isinstance(found, scipy.optimize.OptimizeResult)
    assert (found.fun, found.nfev, found.success) == (ours.fun, 2_000, True)
    np.testing.assert_array_equal(found.x, ours.x)


def test_scipys_dict_constraints_keep_their_sign_and_agree_with_slsqp():
    constraints = [
        {"type": "ineq", "fun": lambda x, least: x[0] - least, "args": (2,)},
        {"type": "eq", "fun": lambda x: x[1] + 1},
    ]
    found = through_scipy(constraints=constraints, options={"max_evals": 8_000})
    reference = scipy.optimize.minimize(bowl, START, bounds=BOX, constraints=constraints)
    assert found.success
    np.testing.assert_allclose(found.x, reference.x, atol=0.02)


def test_every_form_of_bounds_and_constraints_means_the_same():
    constraint = {"type": "ineq", "fun": lambda x: x[0] - 3}
    expected = through_scipy(options=BRIEF, constraints=[constraint])
    assert expected.x[0] >= 3
    for form in (
        {"bounds": zip(*BOX.T, strict=True)},
        {"bounds": [(-5, 5)]},
        {"bounds": jaxswarm.Bounds(-5, BOX[:, 1])},
        {"constraints": (each for each in [constraint])},
        {"constraints": constraint | {"type": "INEQ"}},
        {"constraints": scipy.optimize.LinearConstraint([1, 0, 0, 0], lb=3)},
    ):
        found = through_scipy(options=BRIEF, **{"constraints": [constraint]} | form)
        np.testing.assert_array_equal(found.x, expected.x)


def test_a_start_outside_the_bounds_is_clipped():
    fun = Logged(bowl)
    through_scipy(fun, BRIEF, x0=[9, -9, 1, 5])
    assert fun.points[0].tolist() == [5, -5, 1, 5]


def test_both_of_scipys_callback_conventions_work_and_what_they_return_is_ignored():
    points, results = [], []
    found = through_scipy(options=BRIEF, callback=lambda x: points.append(x) or True)
    through_scipy(
        options=BRIEF, callback=lambda intermediate_result: results.append(intermediate_result)
    )
    assert (found.status, found.success, len(points)) == (Status.MAX_EVALS, True, 5)
    np.testing.assert_array_equal(points, [result.x for result in results])
    assert results[-1].fun == found.fun


@either_way
@pytest.mark.parametrize("last_step", [2, 5])
def test_stop_iteration_ends_a_search_as_it_ends_scipys(bounds, last_step):
    def stop(intermediate_result):
        if intermediate_result.get("nit", last_step) == last_step:
            raise StopIteration

    found = through_scipy(options=BRIEF, bounds=bounds, callback=stop)
    reference = scipy.optimize.minimize(bowl, START, bounds=bounds, callback=stop)
    assert (found.status, found.success, found.nfev) == (99, False, last_step * PSO.size)
    assert (found.status, found.message) == (reference.status, reference.message)


@either_way
@pytest.mark.parametrize(
    ("options", "spent"),
    [
        ({"maxfev": 50}, 50),
        ({"maxfun": 50.0, "maxfev": 70}, 50),
        ({"maxfun": 70, "max_evals": 50}, 50),
        ({"maxfev": np.inf, "maxiter": 10**6, "max_evals": None}, 1_000 * D),
    ],
)
def test_the_least_limit_on_evaluations_is_the_budget(bounds, options, spent):
    fun = Logged(bowl)
    assert through_scipy(fun, options, bounds=bounds).nfev == len(fun.points) == spent


@either_way
def test_maxiter_cuts_a_search_short(bounds):
    found = through_scipy(far_bowl, {"maxiter": 30}, bounds=bounds)
    assert (found.nit, found.nfev, found.success) == (30, 30 * PSO.size, False)
    assert "maxiter" in found.message


@pytest.mark.filterwarnings("error")
def test_tolerances_and_unset_options_change_nothing():
    options = BRIEF | {"ftol": 1.0, "xatol": 1.0, "future_parameter": None, "seed": None}
    assert through_scipy(options=options, tol=1.0).fun == through_scipy(options=BRIEF).fun


def test_what_is_ignored_is_named_at_the_callers_line():
    with pytest.warns(scipy.optimize.OptimizeWarning, match="options: max_eval, maxcor$") as typos:
        found = through_scipy(options=BRIEF | {"max_eval": 3, "maxcor": 5})
    with pytest.warns(RuntimeWarning, match="jac") as derivatives:
        through_scipy(lambda x: (bowl(x), 2 * (x - CENTRE)), BRIEF, jac=True)
    assert found.nfev == BRIEF["max_evals"]
    assert typos[0].filename == derivatives[0].filename == __file__


@pytest.mark.parametrize(
    ("keywords", "complaint"),
    [
        ({"bounds": BOX[:3]}, "3 limits a side, but x0 has 4"),
        ({"bounds": BOX[:, ::-1]}, "reversed"),
        ({"bounds": None, "x0": [0, 0, 0, np.nan]}, "x0 must be finite"),
        ({"bounds": None, "options": {"max_evals": 0}}, "max_evals must be"),
        ({"constraints": {"type": "less", "fun": bowl}}, "'eq' or 'ineq'"),
    ],
)
def test_bad_input_is_named(keywords, complaint):
    with pytest.raises(ValueError, match=complaint):
        through_scipy(**keywords)


def test_the_seed_follows_the_start_unless_given():
    def second_point(x0, **options):
        fun = Logged(bowl)
        through_scipy(fun, BRIEF | options, x0=x0)
        return fun.points[1].tolist()

    assert second_point(START) == second_point(START) != second_point(-START)
    assert second_point(START + 20) != second_point(START + 30)  # Both are clipped to one corner.
    assert second_point(START, seed=1) == second_point(-START, seed=1)


@pytest.mark.parametrize(
    "bounds",
    [
        None,
        scipy.optimize.Bounds(),
        [(2, None), (0, np.inf), (None, 0), (-1, 0.25)],
    ],
)
def test_a_minimum_far_beyond_an_open_side_is_found(bounds):
    fun, counts = Logged(far_bowl), []
    found = through_scipy(
        fun,
        {"max_evals": 12_000},
        bounds=bounds,
        callback=lambda intermediate_result: counts.append(intermediate_result.nfev),
    )
    reference = scipy.optimize.minimize(far_bowl, START, bounds=bounds, method="L-BFGS-B")
    np.testing.assert_allclose(found.x, reference.x, atol=1e-4)
    assert (found.success, found.fun) == (True, min(fun.values))
    assert found.nfev == len(fun.points) == 12_000
    # Repeats cost nothing, so a step may count for less than its swarm.
    assert (counts[-1], np.diff([0, *counts]).max()) == (12_000, PSO.size)
    assert np.diff(counts).min() > 0


def test_a_feasible_region_outside_the_first_box_is_found():
    constraint = {"type": "ineq", "fun": lambda x: x[0] - 100}
    found = through_scipy(options={"max_evals": 6_000}, bounds=None, constraints=constraint)
    assert found.success
    assert found.fun == pytest.approx((100 - CENTRE[0]) ** 2, rel=1e-4)


@pytest.mark.parametrize("options", [{}, {"patience": 1, "max_evals": 10**6}])
def test_a_slope_without_end_is_no_success(options):
    found = through_scipy(np.sum, options, bounds=None)
    assert not found.success
    assert found.status == Status.UNBOUNDED


def test_a_target_on_a_slope_is_a_success():
    found = through_scipy(np.sum, {"target": -1e4}, bounds=None)
    assert (found.status, found.success) == (Status.TARGET, True)
    assert found.fun <= -1e4


@either_way
def test_basinhopping_hops_differently_and_repeats(bounds):
    def hop():
        fun = Logged(bowl)
        options = {"policy": PSO, "max_evals": 1_600}
        local = {"method": jaxswarm.scipy_method, "bounds": bounds, "options": options}
        found = scipy.optimize.basinhopping(
            fun, START, 2, T=1, stepsize=3, minimizer_kwargs=local, seed=0
        )
        return found, np.reshape(fun.points, (3, 1_600, D))

    (found, points), (_, repeated) = hop(), hop()
    np.testing.assert_allclose(found.x, CENTRE, atol=0.01)
    assert (found.minimization_failures, found.nfev) == (0, 3 * 1_600)
    assert len(np.unique(points[:, 1], axis=0)) == 3
    np.testing.assert_array_equal(points, repeated)


@pytest.mark.parametrize("keywords", [{}, {"options": {"policy": PSO, "max_evals": 8_000}}])
def test_lmfit_fits_free_and_bounded_parameters_from_a_poor_start(keywords):
    time = np.linspace(0, 3, 60)
    truth = {"height": 12.0, "rate": 0.7, "frequency": 9.0, "offset": -20.0}

    def wave(height, rate, frequency, offset):
        return height * np.exp(-rate * time) * np.cos(frequency * time) + offset

    parameters = lmfit.create_params(
        height={"value": 1, "min": 0},
        rate={"value": 0.1, "min": 0, "max": 2},
        frequency={"value": 1, "min": 0.5, "max": 12},
        offset=0,
    )
    fitter = lmfit.Minimizer(lambda p: wave(**p.valuesdict()) - wave(**truth), parameters)
    fit = fitter.scalar_minimize(method=jaxswarm.scipy_method, **keywords)
    assert (fit.success, fit.aborted) == (True, False)
    assert fit.params.valuesdict() == pytest.approx(truth, rel=0.01)
