import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from benchmarks import designs, robustness
from modalnls import (
    IdentificationWarning,
    ModalNLSWarning,
    PenalizedModalNLS,
    PenalizedNLS,
    expmodel,
    linear,
)

HARD = [name for name in robustness.CONTAMINATED if "40%" not in name or "vertical" in name]


@pytest.mark.parametrize("name", [name for name in HARD if "n =" not in name])
def test_contamination_does_not_move_the_fit(name):
    for seed in range(3):
        draw = robustness.CONTAMINATED[name](np.random.default_rng(seed))
        assert_allclose(draw.fit().params, draw.truth, atol=0.25)


@pytest.mark.parametrize("size", [1, 3, 40])
def test_bad_rows_do_not_bring_in_a_variable(size):
    draw = designs.moderate(np.random.default_rng(1))
    draw.X[:size, 5] += 12
    draw.y[:size] += 12
    result = draw.fit()
    assert not result.selected[5]
    assert result.outliers[:size].all()


@pytest.mark.parametrize("g", [linear, expmodel])
@pytest.mark.parametrize("n", [300, 6000])
def test_a_rare_dummy_is_not_lost(g, n):
    rng = np.random.default_rng(2)
    X = np.column_stack([np.ones(n), rng.normal(0, 0.5, (n, 3)), np.arange(n) < 4])
    truth = [1, 0.5, 0, 0, 3]
    result = PenalizedModalNLS(g(X, truth) + rng.normal(0, 0.2, n), X, g).fit()
    assert_allclose(result.params, truth, atol=0.3)
    assert not result.outliers[:4].any()


def test_a_rare_reference_level_is_not_lost(survey):
    data = survey.assign(y=survey.x1 + 0.3 * survey.z1)
    data.loc[:3, "region"], data.loc[:3, "y"] = "abroad", data.y[:4] + 8
    result = PenalizedModalNLS.from_formula("y ~ x1 + region", data).fit()
    assert_allclose(result.params, [8, -8, -8, -8, 1], atol=0.4)


@pytest.mark.parametrize("sign", [1, -1])
def test_the_spread_is_found_for_either_sign(sign):
    rng = np.random.default_rng(3)
    x = rng.uniform(1, 10, 2000)
    y = sign * (1 + 2 * x) * (1 + 0.2 * rng.normal(size=2000))
    model = PenalizedModalNLS(y, designs.with_constant(x))
    result = model.fit()
    spread = result.scale / result.record.fit.problem.precision
    assert_allclose(spread, 0.2 * (1 + 2 * x), rtol=0.15)
    assert "spread varies" in str(result.summary())
    constant = model.fit(spread="constant")
    assert (result.bse < 0.9 * constant.bse).all()
    assert result.outliers.sum() < 5 < constant.outliers.sum()


def test_known_weights_are_a_change_of_units():
    draw = designs.moderate(np.random.default_rng(4), errors="t(3)")
    root = np.random.default_rng(5).uniform(0.5, 2, 400)
    weighted = PenalizedModalNLS(draw.y / root, draw.X / root[:, None], weights=root**2).fit(
        bandwidth=3
    )
    assert_allclose(weighted.tvalues, draw.fit(bandwidth=3).tvalues, rtol=1e-7)


def test_the_mode_of_skewed_errors():
    rng = np.random.default_rng(6)
    x = rng.random(5000)
    errors = np.where(rng.random(5000) < 0.5, rng.normal(-1, 2.5, 5000), rng.normal(1, 0.5, 5000))
    model = PenalizedModalNLS(1 + 3 * x + (1 + 2 * x) * errors, designs.with_constant(x))
    assert_allclose(model.fit(bandwidth="mode").params, [2, 5], atol=0.3)
    notes = " ".join(model.fit().summary().notes)
    assert "skewed to the left" in notes
    assert "not the mean" in notes


def test_the_scale_ignores_outliers():
    draw = robustness.vertical(np.random.default_rng(7), 0.4, n=4000)
    assert_allclose(draw.fit().scale, 1, rtol=0.05)


def test_a_rejected_level_is_named(survey):
    data = survey.assign(y=survey.y + 100 * (survey.year == 3))
    model = PenalizedModalNLS.from_formula("y ~ x1 + C(year)", data)
    with pytest.warns(IdentificationWarning, match=r"C\(year\) = 3 is rejected"):
        model.fit(alpha=1e3, bandwidth=3)


def test_a_row_with_leverage_one_is_named(survey):
    data = survey.assign(only=survey.index == 7).set_index(pd.Index(survey.index + 100))
    with pytest.warns(IdentificationWarning, match=r"row 107.*only\[T.True\]"):
        result = PenalizedModalNLS.from_formula("y ~ x1 + only", data).fit(None)
    assert "only[T.True] (one row)" in str(result.summary())
    assert np.isfinite(result.bse).all()


def test_collinear_columns_are_named(survey):
    data = survey.assign(total=survey.x1 + 2 * survey.z1, empty=0)
    with pytest.raises(ValueError, match="'x1', 'z1', 'total' are collinear"):
        PenalizedModalNLS.from_formula("y ~ x1 + x2 + z1 + total", data).fit()
    with pytest.raises(ValueError, match="'empty' is 0 in every row"):
        PenalizedModalNLS.from_formula("y ~ x1 + empty", data).fit()
    columns = data[["x1", "x2", "z1", "total"]]
    with pytest.warns(IdentificationWarning, match="x1, z1, total"):
        PenalizedModalNLS(data.y, columns, lambda X, b: X @ b).fit()


def test_a_scale_beside_a_full_factor_is_not_identified(survey):
    model = PenalizedModalNLS.from_formula("y ~ A*exp({xb: 0 + C(region)})", survey, start={"A": 1})
    with pytest.warns(IdentificationWarning, match="A, xb"):
        model.fit(None)


@pytest.mark.parametrize("seed", range(4))
def test_a_spread_over_many_orders_of_magnitude(seed):
    rng = np.random.default_rng(seed)
    X = np.column_stack([np.ones(3000), rng.normal(0, 2, (3000, 2)), rng.random(3000) < 0.02])
    y = np.exp(X @ [3, 1, -1, 0.8] + 1.3 * rng.normal(size=3000)) * (rng.random(3000) > 0.05)
    result = PenalizedModalNLS(y, X, expmodel).fit(None)
    assert_allclose(result.params[1:3], [1, -1], atol=0.07)
    assert_allclose(result.params[3], 0.8, atol=0.7)


@pytest.mark.parametrize("model", [PenalizedModalNLS, PenalizedNLS])
def test_a_level_of_zeros_is_named(survey, model):
    data = survey.assign(y=survey.y.where(survey.year != 3, 0))
    with pytest.warns(ModalNLSWarning) as caught:
        result = model.from_formula("y ~ x1 + x2 + C(year)", data, g=expmodel).fit()
    assert any("C(year) = 3 is fitted exactly" in str(warning.message) for warning in caught)
    assert_allclose(result.params[["x1", "x2"]], [0.4, -0.3], atol=0.06)


def test_groups_do_not_sink_under_strong_skew():
    rng = np.random.default_rng(8)
    data = pd.DataFrame({"group": np.repeat(np.arange(20), 50), "x": rng.normal(0, 2, 1000)})
    effects = rng.normal(size=20)
    data["y"] = np.exp(
        data.x + effects[data.group] + (0.5 + data.group / 10) * rng.normal(size=1000)
    )
    result = PenalizedModalNLS.from_formula("y ~ 0 + C(group) + x", data, g=expmodel).fit(None)
    assert_allclose(result.params["x"], 1, atol=0.1)
    assert_allclose(result.params.iloc[:20], effects, atol=3)
