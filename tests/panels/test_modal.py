"""Absorbed effects under the modal loss."""

import pickle

import numpy as np
import pandas as pd
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose

import modalnls
from benchmarks import panels
from modalnls import PenalizedModalNLS, PenalizedNLS
from tests.reference import load
from tests.seeds import assert_rate

fit = PenalizedModalNLS.from_formula


@pytest.mark.parametrize("design", panels.DESIGNS)
@pytest.mark.parametrize("periods", [2, 6])
@pytest.mark.filterwarnings("ignore:No standard error is given")
def test_the_slopes_are_found(design, periods):
    """A draw in which one huge unit determines a slope has no error, and counts as a miss."""

    def trial(rng):
        result = panels.model(panels.panel(rng, design, periods, 1200 // periods), design).fit(
            **panels.CLUSTERED
        )
        close = np.abs(result.params[:2] - panels.SLOPES) < np.minimum(3 * result.bse[:2], 0.2)
        return result.converged and close.all()

    assert_rate(trial)


def test_a_given_bandwidth_is_the_fit_with_dummies(rng):
    table = panels.panel(rng, "t(3)", 12, 20)
    ours, dense = (
        fit(f"y ~ x1 + x2 {f}", table).fit(None, bandwidth=4.0)
        for f in ("| unit + period", "+ C(unit) + C(period)")
    )
    assert_allclose(ours.fittedvalues, dense.fittedvalues, atol=1e-4)


def test_the_rows_order_and_the_effects_do_not_matter(rng):
    table = panels.panel(rng, "normal", 4, 100)
    moved = table.assign(y=table.y + 100 * np.sin(table.unit) + table.period).sample(
        frac=1, random_state=rng
    )
    first, second = (panels.model(each, "normal").fit(spread="constant") for each in (table, moved))
    assert_allclose([first.params, first.bse], [second.params, second.bse], rtol=1e-3)


def test_a_large_panel(rng):
    """Every miscode is far out: one that stays among the ordinary values cannot be found."""
    table = panels.panel(rng, "normal", 5, 14_000)
    table.loc[(rng.random(len(table)) < 0.05) & (table.x1.abs() > 0.1), "x1"] *= 100
    result = panels.model(table, "normal").fit()
    assert_allclose(result.params, [1, 0.5, 0, 0], atol=0.03)
    assert_allclose(result.scale, 1, atol=0.05)


@pytest.mark.parametrize(("name", "formula", "unit", "period"), panels.PANELS[:3])
def test_real_panels(name, formula, unit, period):
    formula, table = f"{formula} | {unit} + {period}", load(name)
    options = {"cov_type": "cluster", "cov_kwds": {"groups": unit}}
    within = PenalizedNLS.from_formula(formula, table).fit(None, **options)
    result = fit(formula, table, focus=within.params.index[:1]).fit(**options)
    assert abs(result.params.iloc[0] - within.params.iloc[0]) < 1.5 * within.bse.iloc[0]
    assert not result.outliers.groupby(table[unit], observed=True).all().any()


@pytest.mark.parametrize("design", ["mixture", "expmodel, times lognormal"])
def test_everything_after_the_fit(rng, design, tmp_path):
    table = panels.panel(rng, design, 5, 120)
    model = panels.model(table, design)
    result = model.fit(**panels.CLUSTERED)
    result.save(tmp_path / "fit")
    result.refit().save(tmp_path / "refit")
    for other in (
        modalnls.load(tmp_path / "fit"),
        modalnls.load(tmp_path / "refit"),
        pickle.loads(pickle.dumps(result)),
    ):
        assert_allclose(other.conf_int()[:2], result.conf_int()[:2], rtol=0.02)
        assert_allclose(other.predict(table), result.fittedvalues, rtol=1e-3, atol=1e-3)
        pd.testing.assert_series_equal(other.fixef()["unit"], result.fixef()["unit"], atol=1e-3)
    assert "unit" in str(result.summary()).split("absorbed effects")[1]
    assert_allclose(result.bootstrap(40, progress=False).bse[:2], result.bse[:2], rtol=0.5)
    assert model.fit(criterion="cv").selected[:2].all()
    assert model.fit(alpha=result.alpha).selected[:2].all()
    assert (result.dropped_frame()["t"].abs() < 4).all()
    within = panels.model(table, design, PenalizedNLS).fit(None)
    assert_allclose(result.compare_least_squares()["least_squares"], within.params, atol=1e-5)
    smaller = panels.model(table.drop(columns=["x2", "x3", "x4"]), design).fit(None)
    assert result.refit().compare_restricted(smaller).pvalue < 0.001
    assert np.isfinite(result.get_margeff(at="mean").margeff_se[:2]).all()
    for figure in (
        result.plot_fit(),
        result.plot_fit("x1"),
        result.plot_diagnostics(),
        result.plot_path(),
    ):
        pyplot.close(figure)
    bands = result.get_prediction(table).conf_int(obs=True)
    result.remove_data()
    assert_allclose(result.get_prediction(table).conf_int(obs=True), bands)


def test_the_allowance_works_on_what_is_left(rng):
    table = panels.panel(rng, "normal", 4, 100).eval("x3 = x1 + 0.3 * x3")
    built = fit("y ~ x1 + x2 + x3 | unit", table, unpenalized=["x1"])
    assert built.fit(alpha=0.3).bse["x1"] > 0.9 * built.fit(None).bse["x1"]


def test_many_dummies_point_to_the_bar(rng):
    table = panels.panel(rng, "normal", 3, 110)
    notes = PenalizedNLS.from_formula("y ~ x1 + C(unit)", table).fit(None).summary().notes
    assert "y ~ x | C(unit)" in " ".join(notes)
    with pytest.raises(modalnls.FormulaError, match=r"y ~ x \| unit"):
        fit("y ~ x1 + C(unit)", panels.panel(rng, "normal", 2, 6000))


@pytest.mark.parametrize(("column", "value"), [("y", 1e30), ("x1", 1e12)])
def test_the_size_of_a_miscode_does_not_matter(rng, column, value):
    table = panels.panel(rng, "normal", 4, 40)
    spoiled = table.assign(**{column: table[column].where(table.index != 5, value)})
    first, second = (panels.model(each, "normal").fit(None) for each in (spoiled, table.drop(5)))
    assert_allclose(first.params, second.params, atol=0.03)


def test_few_spare_rows_do_not_collapse_the_scale():
    def trial(rng):
        return panels.model(panels.panel(rng, "normal", 4, 3, 3), "normal").fit(None).scale > 0.1

    assert_rate(trial)


def test_dominant_rows_do_not_blow_up_the_errors():
    formula = "flow ~ np.log(distw) + rta | iso_o + iso_d"
    result = PenalizedNLS.from_formula(formula, load("gravity80"), modalnls.expmodel).fit(None)
    assert (result.bse < 4 * result.get_robustcov_results("HC0").bse).all()
