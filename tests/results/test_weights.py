"""Prediction intervals after a fit with precision weights."""

import matplotlib
import numpy as np
import pytest
import statsmodels.formula.api as smf
from matplotlib import pyplot
from numpy.testing import assert_allclose

from modalnls import PenalizedCQR, PenalizedModalNLS, PenalizedNLS, PenalizedSIVC, load

matplotlib.use("agg")
FORMULA = "y ~ x1 + x2"


def bands(result, new, **options):
    return result.get_prediction(new, **options).summary_frame()


@pytest.mark.parametrize("named", [True, False])
def test_a_new_row_has_the_median_weight(survey, tmp_path, named):
    survey["w"] *= 1000
    model = PenalizedNLS.from_formula(FORMULA, survey, weights="w" if named else survey.w.values)
    result, new = model.fit(None, cov_type="nonrobust"), survey[["x1", "x2"]][:5]
    wls = smf.wls(FORMULA, survey, weights=survey.w).fit()
    expected = bands(wls, new, weights=survey.w.median())
    result.save(tmp_path / "fit")
    for fit in (result, result.refit(), load(tmp_path / "fit")):
        assert_allclose(bands(fit, new), expected)
    assert_allclose(bands(result, new, weights=3), bands(wls, new, weights=3))
    result.remove_data()
    assert_allclose(bands(result, new), expected)


@pytest.mark.parametrize("x", [None, "x1"])
def test_a_plots_band_is_for_the_median_weight(survey, x):
    bands = []
    for unit in (1, 1024):
        model = PenalizedNLS.from_formula(FORMULA, survey, weights=survey.w * unit)
        figure = model.fit(None).plot_fit(x)
        bands.append(figure.axes[0].collections[0].get_paths()[0].vertices)
        pyplot.close(figure)
    assert_allclose(*bands)


@pytest.mark.filterwarnings("ignore::modalnls.ModalNLSWarning")
@pytest.mark.parametrize(
    ("model", "formula", "options"),
    [
        (PenalizedModalNLS, FORMULA, {}),
        (PenalizedCQR, FORMULA, {}),
        (PenalizedSIVC, "y ~ 1", {"index": "x1 + x2"}),
    ],
)
def test_the_weights_units_do_not_matter(survey, model, formula, options):
    first, second = (
        model.from_formula(formula, survey.assign(w=survey.w * unit), weights="w", **options).fit(
            penalty=None
        )
        for unit in (1, 1024)
    )
    new = survey[["x1", "x2"]][:5]
    assert_allclose(bands(first, new), bands(second, new), rtol=1e-5)
    second.remove_data()
    assert_allclose(bands(first, new), bands(second, new), rtol=1e-5)


def test_a_quantile_follows_the_weight(survey):
    survey["w"] *= 1000
    result = PenalizedCQR.from_formula(FORMULA, survey, weights="w").fit(None)
    assert_allclose((survey.y < result.predict(quantile=0.8)).mean(), 0.8, atol=0.02)
    own = result.predict(quantile=0.8) - result.predict()
    typical = result.predict(survey[["x1", "x2"]], quantile=0.8) - result.predict()
    assert_allclose(typical, own * np.sqrt(survey.w / survey.w.median()))
