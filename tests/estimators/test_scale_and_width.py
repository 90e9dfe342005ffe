"""Many rows, and more columns than rows."""

import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

from benchmarks import designs, robustness
from modalnls import IdentificationWarning, PenalizedCQR, PenalizedModalNLS, PenalizedNLS


@pytest.mark.parametrize("options", [{}, {"penalty": None}, {"alpha": 0.02}], ids=str)
def test_the_shortcuts_for_many_rows_change_nothing(monkeypatch, options):
    draw = robustness.leverage(np.random.default_rng(0), 0.1, 12_000, 20)
    quick = draw.fit(bandwidth=3, **options)
    monkeypatch.setattr("modalnls.core.objective._MANY_PARAMETERS", 10**9)
    monkeypatch.setattr("modalnls.selection.path._QUADRATIC_ROWS", 10**9)
    monkeypatch.setattr("modalnls.core.rows._COPY_CELLS", 1)
    assert_allclose(quick.tvalues, draw.fit(bandwidth=3, **options).tvalues, rtol=1e-5, atol=1e-6)
    assert_allclose(quick.params, draw.truth, atol=0.03)


def test_many_rows_reach_least_squares():
    draw = designs.moderate(np.random.default_rng(1), 8000, 30)
    expected = sm.OLS(draw.y, draw.X).fit(cov_type="HC3")
    assert_allclose(draw.fit(PenalizedNLS, penalty=None).tvalues, expected.tvalues, rtol=1e-8)


@pytest.mark.parametrize(
    "design", [robustness.vertical, robustness.leverage, robustness.false_signal]
)
def test_bad_rows_may_be_anywhere(design):
    draw = design(np.random.default_rng(2), 0.25, n=20_000, p=15)
    result = draw.fit()
    assert_allclose(result.params, draw.truth, atol=0.03)
    rows = np.random.default_rng(3).permutation(20_000)
    assert_allclose(
        PenalizedModalNLS(draw.y[rows], draw.X[rows], draw.g).fit().params, result.params, 1e-7
    )


@pytest.mark.parametrize("model", [PenalizedModalNLS, PenalizedNLS, PenalizedCQR])
@pytest.mark.parametrize("p", [150, 200, 1000])
def test_wide_data(model, p):
    draw = designs.paper(np.random.default_rng(4), 200, p)
    result = draw.fit(model)
    assert_array_equal(result.selected, draw.truth != 0)
    assert_allclose(result.params[:3], draw.oracle().fit(model, penalty=None).params, rtol=1e-4)
    assert result.path["df"].iloc[-1] <= 1
    assert f"{p - 43} more" in " ".join(result.summary().notes)


@pytest.mark.parametrize("alpha", [0.15, 0.4])
def test_the_wide_lasso_meets_its_optimality_conditions(alpha):
    rng = np.random.default_rng(5)
    X = designs.with_constant(rng.normal(size=(80, 300)) * rng.lognormal(size=300))
    result = PenalizedNLS(X[:, 1] / X[:, 1].std() + rng.normal(size=80), X).fit(
        "lasso", alpha=alpha
    )
    score, kept = (X.T @ result.resid)[1:] / X.std(axis=0)[1:] / 80, result.selected[1:]
    assert_allclose(score[kept], alpha * np.sign(result.params[1:][kept]), rtol=1e-6)
    assert np.abs(score[~kept]).max() <= alpha


def test_many_real_effects_among_many_columns():
    rng = np.random.default_rng(6)
    X, beta = rng.normal(size=(300, 600)), designs.sparse(600, *[1.0] * 15)
    assert_array_equal(
        PenalizedModalNLS(X @ beta + rng.standard_t(4, 300), X).fit().selected, beta != 0
    )


def test_pure_noise_selects_nothing():
    rng = np.random.default_rng(7)
    result = PenalizedModalNLS(rng.normal(size=100), rng.normal(size=(100, 400))).fit()
    assert not result.selected.any()
    assert not result.params_penalized.any()
    assert "0 of 400" in str(result.summary())
    with pytest.raises(ValueError, match="Too few rows"):
        result.model.fit(None)


def test_a_twin_of_a_kept_column_is_named():
    draw = designs.paper(np.random.default_rng(8), 200, 300)
    draw.X[:, 7] = -2 * draw.X[:, 1]
    with pytest.warns(IdentificationWarning, match="x2, x8: not separately"):
        draw.fit()


def test_focus_among_many_columns():
    rng = np.random.default_rng(9)
    X = rng.normal(size=(150, 300))
    X[:, 5] = 0.8 * X[:, 0] + 0.6 * X[:, 5]
    result = PenalizedModalNLS(X[:, 1] + rng.normal(size=150), X, focus=["x1"]).fit()
    assert np.flatnonzero(result.selected).tolist() == [0, 1, 5]


@pytest.mark.parametrize("seed", range(3))
def test_a_tight_cluster_among_many_columns_is_held_out_whole(seed):
    draw = robustness.false_signal(np.random.default_rng(seed), 0.3, n=3000, p=50)
    result = draw.fit()
    assert result.record.fit.suspects.rows[:900].mean() > 0.99
    assert_allclose(result.params, draw.truth, atol=0.1)
