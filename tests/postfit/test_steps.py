"""Margins of terms that jump, bend, or end somewhere."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from modalnls import PenalizedNLS, expmodel
from tests.seeds import generator


@pytest.fixture
def data():
    rng = generator(0)
    n = 400
    table = pd.DataFrame({"x": rng.uniform(0, 3, n), "z": rng.normal(1, 1, n)})
    table["educ"], table["k"] = rng.integers(8, 19, n), rng.integers(0, 9, n)
    table["age"], table["kids"] = rng.integers(18, 71, n), rng.poisson(1, n)
    table["rare"] = (np.arange(n) % 50 == 7) * 1.0
    table["y"] = 5 + 2 * (table.educ >= 16) + table.x + (table.x > 1) + rng.normal(0, 0.5, n)
    return table


def margins(result, **options):
    return result.get_margeff(**options).summary_frame().iloc[:, :2]


def fits(terms, data):
    ours = PenalizedNLS.from_formula(f"y ~ {terms}", data).fit(None)
    return ours, smf.ols(f"y ~ {terms}", data).fit(cov_type="HC3")


def assert_contrasts(table, ols, contrasts):
    expected = ols.t_test(np.atleast_2d(contrasts))
    assert_allclose(table, np.column_stack([expected.effect, expected.sd.ravel()]), rtol=1e-6)


@pytest.mark.parametrize("at", ["overall", "mean", "median"])
@pytest.mark.parametrize(
    ("term", "names"),
    [
        ("I(educ >= 16)", ["educ[T.16 to 18]"]),
        ("I(educ > 15.5)", ["educ[T.16 to 18]"]),
        ("I(educ == 12)", ["educ[T.12]"]),
        ("pd.cut(age, [17, 30, 50, 70])", ["age[T.31 to 50]", "age[T.51 to 70]"]),
        ("C(k > 1)", ["k[T.2 to 8]"]),
        ("C(k // 3)", ["k[T.3 to 5]", "k[T.6 to 8]"]),
        ("C(k % 2)", ["k[T.1, ...]"]),
        ("np.where(kids > 0, 1, 0)", ["kids[T.1 to 5]"]),
        ("np.where(x > 1, 1, 0)", None),
    ],
)
def test_a_step_is_a_discrete_change(data, term, names, at):
    ours, ols = fits(term, data.assign(kids=data.kids.clip(0, 5).mask(data.index == 0, 5)))
    table = margins(ours, at=at)
    assert names is None or list(table.index) == names
    assert_contrasts(table, ols, np.eye(len(ols.params))[1:])


@pytest.mark.parametrize("term", ["codes[k]", "k.map(dict(enumerate(codes)))"])
def test_a_look_up_has_values_only_where_the_rows_are(data, term):
    codes = np.array([0, 0, 1, 1, 1, 5, 5, 5, 5.0])
    result = PenalizedNLS.from_formula(f"y ~ {term}", data).fit(None)
    ols = fits("code", data.assign(code=codes[data.k]))[1]
    assert_contrasts(margins(result, at="mean"), ols, [[0, 1], [0, 5]])


@pytest.mark.parametrize(
    ("term", "names"),
    [
        ("I(date > '2020-03-01')", ["date[T.2020-03-02 to 2021-02-03]"]),
        ("C(date.dt.year)", ["date[T.2021-01-01 to 2021-02-03]"]),
        ("I(date.dt.day_of_week > 4)", ["date[T.2020-01-04 to 2020-01-05, ...]"]),
    ],
)
def test_dates_have_discrete_changes(data, term, names):
    ours, ols = fits(f"{term} + x", data.assign(date=pd.date_range("2020-01-01", periods=400)))
    for options in ({}, {"at": "mean"}, {"atexog": {"date": "2020-05-01"}}):
        table = margins(ours, **options)
        assert_contrasts(table.loc[[*names, "x"]], ols, np.eye(3)[1:])


def test_a_daily_trend_is_left_out_by_name(data):
    data["date"] = pd.date_range("2020-01-01", periods=400)
    ours, ols = fits("date.dt.day_of_year + x", data)
    assert_contrasts(margins(ours), ols, [0, 0, 1])
    assert "date is left out" in str(ours.get_margeff().summary())


def test_a_staircase_changes_from_its_lowest_step(data):
    ours, ols = fits("np.floor(x)", data)
    assert_contrasts(margins(ours), ols, [[0, 1], [0, 2]])
    assert "x enters through steps" in str(ours.get_margeff().summary())


@pytest.mark.parametrize("other", ["z", "rare"])
def test_a_step_times_another_variable(data, other):
    ours, ols = fits(f"I((x > 1) * {other})", data)
    assert_contrasts(margins(ours), ols, [[0, data[other].mean()], [0, (data.x > 1).mean()]])
    ours, ols = fits(f"x + I((x > 1) * {other})", data)
    assert_contrasts(margins(ours).loc[["x[step at 1]"]], ols, [0, 0, data[other].mean()])


@pytest.mark.parametrize("options", [{}, {"at": "mean"}, {"atexog": {"educ": 16}}], ids=str)
@pytest.mark.parametrize(
    ("step", "jumps"),
    [
        ("I(educ >= 16)", {"at 16": 1}),
        ("I(educ > 15)", {"above 15": 1}),
        ("I(educ > 8)", {"above 8": 1}),
        ("I(educ == 12)", {"at 12": 1, "above 12": -1}),
    ],
)
def test_a_slope_and_a_step_are_given_apart(data, step, jumps, options):
    ours, ols = fits(f"{step} + educ", data)
    table = margins(ours, **options)
    assert list(table.index) == ["educ", *(f"educ[step {place}]" for place in jumps)]
    assert_contrasts(table, ols, [[0, 0, 1], *([0, sign, 0] for sign in jumps.values())])


def test_a_step_under_a_nonlinear_mean(data):
    result = PenalizedNLS.from_formula("y ~ I(x > 1) + x + z", data, g=expmodel).fit(None)
    a, step, b, c = result.params
    jump = np.exp(a + b + c * data.z).mean() * np.expm1(step)
    mean = result.fittedvalues.mean()
    assert_allclose(result.get_margeff().margeff, [b * mean, jump, c * mean], rtol=1e-6)


def test_a_step_inside_the_mean_function(data):
    def g(X, b):
        return b[0] + b[1] * X[:, 0] + b[2] * (X[:, 0] > 1)

    start = {"a": 1, "b": 1, "c": 1}
    ols = fits("x + I(1.0 * (x > 1))", data)[1]
    for model in (
        PenalizedNLS.from_formula("y ~ a + b*x + c*(x > 1)", data, start=start),
        PenalizedNLS(data.y, data.x, g, start=start),
    ):
        assert_contrasts(margins(model.fit(None)), ols, np.eye(3)[1:])
    model = PenalizedNLS.from_formula("y ~ a + c*(educ >= 16)", data, start={"a": 1, "c": 1})
    assert_contrasts(margins(model.fit(None)), fits("I(educ >= 16)", data)[1], [0, 1])


@pytest.mark.parametrize(
    "terms", ["I(x > z)", "x + I(x > z)", "np.floor(100 * x)", "x + np.round(x, 2)"]
)
def test_steps_that_cannot_be_listed_are_refused(data, terms):
    with pytest.raises(ValueError, match="effect of 'x'.*steps"):
        fits(terms, data)[0].get_margeff()


def test_holding_a_refused_variable_gives_the_others(data):
    ours, ols = fits("np.floor(100 * x) + z", data)
    assert_contrasts(margins(ours, atexog={"x": 1}), ols, [0, 0, 1])


@pytest.mark.parametrize(
    ("term", "slope"),
    [
        ("np.maximum(x - 1, 0)", lambda d: d.x > 1),
        ("np.abs(x - 1)", lambda d: np.sign(d.x - 1)),
        ("np.abs(educ - 12)", lambda d: np.sign(d.educ - 12)),
        ("np.where(x > 1, x - 1, 0)", lambda d: d.x > 1),
        ("np.cbrt(x - 1)", lambda d: np.abs(d.x - 1) ** (-2 / 3) / 3),
        ("np.log(1e4 * kids + 1)", lambda d: 1e4 / (1e4 * d.kids + 1)),
    ],
)
def test_a_kink_or_a_bend_is_a_slope(data, term, slope):
    ours, ols = fits(term, data)
    assert_allclose(margins(ours).iloc[:, 0], ols.params.iloc[1] * slope(data).mean(), rtol=1e-4)
    assert len(margins(ours)) == 1


@pytest.mark.parametrize("term", ["bs(x, df=5)", "bs(x, df=4, degree=2)", "cr(x, df=4) - 1"])
def test_a_spline_is_not_taken_past_its_ends(data, term):
    ours, ols = fits(term, data)
    up, down = (data.assign(x=(data.x + h).clip(data.x.min(), data.x.max())) for h in (1e-6, -1e-6))
    expected = ((ols.predict(up) - ols.predict(down)) / (up.x - down.x)).mean()
    assert_allclose(ours.get_margeff().margeff, [expected], rtol=1e-6)


@pytest.mark.parametrize("term", ["np.sqrt(kids)", "I(kids ** 0.8)", "np.cbrt(kids)"])
def test_an_infinite_slope_is_named(data, term):
    with pytest.raises(ValueError, match="infinite at kids = 0"):
        fits(term, data)[0].get_margeff()


def test_a_root_has_a_slope_elsewhere_and_an_elasticity(data):
    ours, ols = fits("np.sqrt(kids)", data)
    assert_contrasts(margins(ours, atexog={"kids": 4}), ols, [0, 0.25])
    assert_contrasts(margins(ours, method="dyex"), ols, [0, np.sqrt(data.kids).mean() / 2])


def test_the_mean_of_a_centred_variable(data):
    ours, ols = fits("z", data.assign(z=data.z - data.z.mean() + 1e-15))
    assert_contrasts(margins(ours, at="mean"), ols, [0, 1])
