"""jaxswarm as a method of SciPy's `minimize`."""

import numpy as np
import pytest
import scipy.optimize
from trials import BOX, START, D, bowl, search_python, sized

import jaxswarm
from jaxswarm import Status

PSO = sized("pso")


def through_scipy(fun=bowl, options=(), **keywords):
    options = {"policy": PSO, "max_evals": 2_000} | dict(options)
    keywords = {"bounds": BOX, "method": jaxswarm.scipy_method} | keywords
    return scipy.optimize.minimize(fun, START, options=options, **keywords)


def test_scipy_gets_its_own_kind_of_result():
    found = through_scipy(lambda x, a: bowl(x) + a, args=(2,), bounds=scipy.optimize.Bounds(-5, 5))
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


def test_both_of_scipys_callback_conventions_work():
    points = []
    through_scipy(callback=points.append, options={"max_evals": PSO.size})
    assert [point.shape for point in points] == [(D,)]

    def stop(intermediate_result):
        if intermediate_result.fun < 1:
            raise StopIteration

    found = through_scipy(callback=stop)
    assert found.status == Status.CALLBACK
    assert found.nfev < 2_000


def test_what_scipy_offers_and_cannot_be_honoured_is_named():
    with pytest.raises(ValueError, match="pass finite bounds"):
        through_scipy(bounds=None)
    with pytest.raises(ValueError, match=r"tol cannot be honoured.*target"):
        through_scipy(tol=1e-3)
    with pytest.warns(RuntimeWarning, match="jac"):
        through_scipy(jac=np.ones_like, options={"max_evals": 5})
