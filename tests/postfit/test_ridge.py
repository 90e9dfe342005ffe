"""A mean function's ridge stays with it when it is cut down or gains a constant."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from modalnls import PenalizedCQR, PenalizedModalNLS, PenalizedNLS
from modalnls.functions.base import Shifted
from modalnls.functions.index import Linear


class Ridged(Linear):
    def __init__(self, *diagonal):
        self.ridge = np.diag(diagonal)


@pytest.fixture
def columns(survey):
    return survey[["z1", "x1", "x2"]]


@pytest.mark.parametrize("penalty", [None, "scad"])
def test_refit_is_ridge_regression(survey, columns, penalty):
    g, y = Ridged(3.0, 5.0, 7.0), survey.y - survey.y.mean()
    result = PenalizedNLS(y, columns, g).fit(penalty)
    X, R = columns.loc[:, result.selected], g.ridge[:, result.selected]
    assert X.shape[1] == (2 if penalty else 3)
    assert_allclose(result.refit().params, np.linalg.solve(X.T @ X + R.T @ R, X.T @ y), rtol=1e-6)


def test_a_modal_refit_is_the_fit(survey, columns):
    result = PenalizedModalNLS(survey.y - survey.y.mean(), columns, Ridged(3.0, 5.0, 7.0)).fit(None)
    assert_allclose(result.refit().tvalues, result.tvalues, rtol=1e-6)


def test_an_added_constant_is_not_shrunk(survey, columns):
    g = Ridged(3.0, 5.0, 7.0)
    result = PenalizedNLS(survey.y, columns, Shifted(g, 3)).fit(None)
    X = columns - columns.mean()
    assert_allclose(result.params[:3], np.linalg.solve(X.T @ X + g.ridge**2, X.T @ survey.y), 1e-6)


@pytest.mark.parametrize("options", [{"penalty": None}, {}, {"quantiles": 0.5}], ids=str)
def test_quantiles_keep_the_ridge(survey, columns, options):
    y = survey.y - survey.y.median()
    result = PenalizedCQR(y, columns, Ridged(0.0, 1e3, 0.0), focus=["x1"]).fit(**options)
    assert abs(PenalizedCQR(y, columns).fit(**options).params["x1"]) > 1
    assert result.converged
    assert_allclose([result.params["x1"], result.refit().params["x1"]], 0, atol=1e-3)
