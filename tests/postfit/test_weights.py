"""Prediction intervals after a fit with precision weights."""

import matplotlib
import numpy as np
import pytest
import statsmodels.formula.api as smf
from matplotlib import pyplot
from numpy.testing import assert_allclose

from modalnls import PenalizedCQR, PenalizedModalNLS, PenalizedNLS, PenalizedSIVC, load
from tests.samples import make_survey, near
from tests.seeds import assert_rate, generator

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


def test_a_new_tables_column_is_used(survey, tmp_path):
    survey["w"] *= 1000
    result = PenalizedNLS.from_formula(FORMULA, survey, weights="w").fit(None, cov_type="nonrobust")
    new = survey[:5].assign(x1=[0, np.nan, 1, 2, 3])
    wls = smf.wls(FORMULA, survey, weights=survey.w).fit()
    expected = bands(wls, new.dropna(), weights=new.dropna().w.to_numpy())
    result.save(tmp_path / "fit")
    fits = [result.refit(), load(tmp_path / "fit"), result]
    result.remove_data()
    for fit in fits:
        assert_allclose(bands(fit, new).dropna(), expected)
    assert_allclose(bands(result, new, weights=3).dropna(), bands(wls, new.dropna(), weights=3))
    with pytest.raises(ValueError, match="weights.*row 2"):
        bands(result, new.assign(w=[1, 1, -1, 1, 1]))


@pytest.mark.filterwarnings("ignore::modalnls.ModalNLSWarning")
def test_every_model_reads_the_column(survey):
    quantiles = PenalizedCQR.from_formula(FORMULA, survey, weights="w").fit(None)
    assert_allclose(quantiles.predict(survey, quantile=0.8), quantiles.predict(quantile=0.8))
    for model in (
        PenalizedSIVC.from_formula("y ~ 1", survey, index="x1 + x2", weights="w"),
        PenalizedModalNLS(survey.y, survey[["x1", "w"]], weights="w"),
    ):
        result = model.fit(penalty=None)
        assert_allclose(bands(result, survey), bands(result, None))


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
    result = PenalizedCQR.from_formula(FORMULA, survey, weights="w").fit(None, quantiles=[0.2, 0.8])
    own = (result.predict(quantile=0.8) - result.predict()) / result.row_scale
    assert_allclose(own, own[0])
    typical, middle = survey[["x1", "x2"]], survey.assign(w=survey.w.median())
    assert_allclose(*(result.predict(rows, quantile=0.8) for rows in (typical, middle)))


def share_below(rng, **options):
    survey = make_survey(rng).eval("w = 1000 * w")
    result = PenalizedCQR.from_formula(FORMULA, survey, weights="w").fit(None, **options)
    return np.array([(survey.y < result.predict(quantile=q)).mean() for q in result.quantiles])


def test_weighted_quantiles_split_the_rows():
    levels = np.arange(1, 10) / 10
    assert_rate(lambda rng: near(share_below(rng, quantile_weights="equal"), levels, 0.02))


def test_a_weighted_quantile_of_little_weight_splits_the_rows():
    weights = [1, 1, 1, 1, 1, 1, 1, 0.01, 1]
    shares = [share_below(generator(seed), quantile_weights=weights)[7] for seed in range(6)]
    assert_allclose(shares, 0.8, atol=0.02)
