import io
import pickle

import matplotlib
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from scipy.interpolate import BSpline

from benchmarks.single_index import GRID, angle, draw
from modalnls import ExtrapolationWarning, IdentificationWarning, PenalizedSIVC, load
from tests.functions.test_derivatives import assert_exact_jacobian
from tests.samples import near
from tests.seeds import assert_rate, generator

matplotlib.use("agg")


@pytest.fixture(scope="module")
def data():
    return draw(generator(0), 400, "gross")


@pytest.fixture(scope="module")
def result(data):
    return data.fit()


@pytest.fixture
def table(data):
    columns = [f"x{j}" for j in range(1, 5)] + [f"z{j}" for j in range(1, 4)]
    frame = pd.DataFrame(np.hstack([data.X[:, :4], data.Z[:, 1:4]]), columns=columns)
    return frame.assign(y=data.y, f=np.tile(list("abcd"), 100), g=np.arange(400) // 10)


@pytest.mark.parametrize("case", ["t(3)", "gross", "even, gross", "leverage", "fast"])
def test_the_design_is_recovered(case):
    def trial(rng):
        data = draw(rng, 300, case)
        result, truth = data.fit(), data.functions(GRID)
        assert_allclose(np.linalg.norm(result.params), 1)
        return (
            angle(result.params, data.beta) < 2.5
            and (result.selected == (data.beta != 0)).all()
            and (result.selected_functions == truth.any(axis=0)).all()
            and near(result.coefficient_functions(GRID[5:-5]), truth[5:-5], 0.4)
        )

    assert_rate(trial, 0.8 if case == "leverage" else 0.95)


def test_derivatives(data, result):
    g, theta = result.spline, result.record.fit.beta + 0.05
    assert_exact_jacobian(g, np.hstack([data.X, data.Z])[:20] * 1.5, theta)
    steps = 1e-6 * np.eye(len(theta))[: g.first]
    expected = [
        (g.in_users_units(theta + s)[0] - g.in_users_units(theta - s)[0]) / 2e-6 for s in steps
    ]
    assert_allclose(g.beta_jacobian(theta), np.transpose(expected), atol=1e-8)


def test_units_origins_and_order_do_not_matter(data, result):
    order, units = (
        generator(0).permutation(10),
        np.geomspace(1e-4, 1e4, 10) * np.tile([1, -1], 5),
    )
    X, Z = ((data.X + 5) * units)[::-1, order], (data.Z * units)[::-1, order]
    other = PenalizedSIVC(1e3 * data.y[::-1], X, Z).fit()
    assert_array_equal(other.selected, result.selected[order])
    assert_array_equal(other.selected_functions, result.selected_functions[order])
    assert_allclose(other.fittedvalues[::-1] / 1e3, result.fittedvalues, atol=1e-4)
    assert other.params[other.selected][0] > 0
    functions = other.coefficient_functions(X @ other.params)
    assert_allclose((functions * Z).sum(axis=1), other.fittedvalues)


def test_one_variable_and_least_squares_is_a_spline_regression(data):
    u, Z = np.round(data.X @ data.beta, 1).clip(-1, 1), data.Z[:, :3]
    result = PenalizedSIVC(data.y, u, Z).fit("ls", penalty=None, knots=1)
    basis = BSpline.design_matrix(u, np.r_[[-1] * 4, np.median(u), [1] * 4], 3).toarray()
    expected = sm.OLS(data.y, (Z[:, :, None] * basis[:, None]).reshape(400, -1)).fit(cov_type="HC3")
    bands = result.get_prediction().summary_frame()
    assert_allclose(bands["mean"], expected.fittedvalues, atol=0.01)
    assert_allclose(bands["mean_se"], expected.get_prediction().se_mean, rtol=0.01)
    assert result.params.tolist() == [1]


def test_the_single_index_model(data):
    u = data.X @ data.beta
    result = PenalizedSIVC(np.sin(2 * u) + 0.02 * data.Z[:, 5], data.X).fit()
    assert angle(result.params, data.beta) < 0.5
    assert_allclose(result.predict(data.X[:9]), np.sin(2 * u[:9]), atol=0.05)


def test_bands_cover_the_functions():
    def trial(rng):
        data = draw(rng, 400, "gross")
        result = PenalizedSIVC(data.y, data.X[:, :4], data.Z[:, :4]).fit()
        (lower, upper), truth = result.function_bands(GRID), data.functions(GRID)[:, :4]
        assert not lower[:, ~result.selected_functions].any()
        return ((lower <= truth) & (truth <= upper))[:, :3].mean() > 0.85

    assert_rate(trial, 0.9)


def test_errors_agree_with_the_bootstrap(data):
    result = PenalizedSIVC(data.y, data.X[:, :3], data.Z[:, :3]).fit()
    draws = result.bootstrap(30, progress=False)
    assert_allclose(np.linalg.norm(draws.bse), np.linalg.norm(result.bse), rtol=0.4)
    assert_array_equal(draws.function_selection_frequency, 1)
    assert_allclose(result.cov_params() @ result.params, 0, atol=1e-12)


def test_a_formula_is_the_arrays(table):
    table.loc[7, "x2"] = np.nan
    result = PenalizedSIVC.from_formula("y ~ z1 + z2 + z3", table, index="x4 + x1 + x2 + x3").fit()
    index, varying = table[["x4", "x1", "x2", "x3"]], sm.add_constant(table[["z1", "z2", "z3"]])
    arrays = PenalizedSIVC(table.y, index=index, varying=varying, missing="drop").fit()
    pd.testing.assert_series_equal(result.tvalues, arrays.tvalues)
    assert list(result.selected_functions.index) == ["Intercept", "z1", "z2", "z3"]
    assert result.selected_functions.iloc[:3].all()
    assert_array_equal(result.selected_functions, arrays.selected_functions)
    assert_allclose(result.predict(table), arrays.predict(index=index, varying=varying))
    assert np.isnan(result.predict(table)[7])


def test_factors_go_as_groups(table):
    table["y"] += 3 * (table.f == "b") * np.cos((table.x1 + 2 * table.x2 + 2 * table.x3) / 3)
    result = PenalizedSIVC.from_formula("y ~ z1 + z2 + f", table, "x1 + x2 + x3 + C(g % 3)").fit()
    assert result.selected.tolist() == [False, False, True, True, True]
    assert result.selected_functions.all()


def test_given_tuning(data, result):
    given = data.fit(knots=4, bandwidth=1.5, alpha=0.1, start_params=np.ones(10) * (data.beta != 0))
    assert (given.knots, given.bandwidth, given.alpha) == (4, 1.5, 0.1)
    assert angle(given.params, result.params) < 1
    with pytest.warns(IdentificationWarning):
        assert not data.fit(alpha=100).selected_functions[1:].any()


def test_constant_coefficients_identify_no_index(data):
    with pytest.warns(IdentificationWarning, match="No index is identified"):
        result = PenalizedSIVC(
            data.Z[:, :3].sum(axis=1) + data.Z[:, 9], data.X, data.Z[:, :6]
        ).fit()
    assert np.isnan(result.bse).all()


def test_an_index_inside_the_varying_columns_is_named(table):
    model = PenalizedSIVC.from_formula("y ~ z1 + z2 + x1 + x2 + x3", table, "x1 + x2 + x3")
    with pytest.warns(IdentificationWarning, match="x1, x2, x3, so their functions"):
        model.fit()


def test_a_second_index_is_reported(data):
    y = (
        2 * np.sin(3 * data.X[:, 0])
        + 2 * np.cos(3 * data.X[:, 1]) * data.Z[:, 1]
        + 0.2 * data.Z[:, 9]
    )
    with pytest.warns(IdentificationWarning, match="may be wrong"):
        PenalizedSIVC(y, data.X, data.Z[:, :3]).fit()


def test_extrapolation_warns(data, result):
    with pytest.warns(ExtrapolationWarning, match="1 of 2"):
        result.predict(data.X[:2] + np.array([[0], [3]]), data.Z[:2])
    with pytest.warns(ExtrapolationWarning):
        result.coefficient_functions([9])


def test_saving(table, result, tmp_path):
    model = PenalizedSIVC.from_formula("y ~ z1 + z2 + f", table, ["x1", "x2", "x3", "x4"])
    for fit in (result, model.fit(cov_type="cluster", cov_kwds={"groups": "g"})):
        fit.save(tmp_path / "fit")
        for copy in (load(tmp_path / "fit"), pickle.loads(pickle.dumps(fit))):
            assert str(copy.summary()) == str(fit.summary())
            assert_allclose(copy.function_bands(GRID), fit.function_bands(GRID))
            assert_allclose(copy.predict(), fit.fittedvalues)


def test_the_plot(result):
    figure = result.plot_functions()
    figure.savefig(io.BytesIO(), dpi=30)
    assert len(figure.axes) == result.selected_functions.sum()
    assert [panel.get_title() for panel in figure.axes[:3]] == ["const", "z1", "z2"]
    u, values = figure.axes[1].lines[0].get_data()
    assert_allclose(values, result.coefficient_functions(u)[:, 1])
    pyplot.close(figure)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda y, X, Z: (y, X[1:], Z), "399 rows"),
        (lambda y, X, Z: (y, sm.add_constant(X), Z), "x1 is constant"),
        (lambda y, X, Z: (y, X[:, [0, 1, 0]], Z), "'x1', 'x3' are collinear"),
        (lambda y, X, Z: (y[:20], X[:20], Z[:20]), "Too few rows"),
    ],
)
def test_bad_input_is_named(data, change, message):
    with pytest.raises(ValueError, match=message):
        PenalizedSIVC(*change(data.y, data.X, data.Z)).fit()
