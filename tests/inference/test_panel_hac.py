"""HAC on a panel, beside statsmodels. No lag crosses units, whatever the order of the rows."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose
from scipy import signal

import modalnls
from modalnls import PenalizedModalNLS, PenalizedNLS

ORDERS = {
    "by unit": lambda table, rng: table,
    "by date": lambda table, rng: table.sort_values(["date", "unit"]),
    "shuffled": lambda table, rng: table.iloc[rng.permutation(len(table))],
}


@pytest.fixture(params=["balanced", "unbalanced"])
def panel(rng, request):
    """50 units at 40 dates, with x and the errors AR(0.8)."""
    x, errors = signal.lfilter([1], [1, -0.8], rng.normal(size=(2, 50, 40))).reshape(2, -1)
    unit, period = np.divmod(np.arange(2000), 40)
    dates = pd.date_range("2001", periods=40, freq="MS")[period]
    table = pd.DataFrame({"unit": unit, "year": period, "date": dates, "x": x, "y": x + errors})
    return table if request.param == "balanced" else table[period >= unit % 7]


def theirs(table, cov_type, formula="y ~ x", **keywords):
    return smf.ols(formula, table).fit(cov_type=cov_type, cov_kwds={"maxlags": 8, **keywords}).bse


def ours(table, cov_type, formula="y ~ x", **keywords):
    model = PenalizedNLS.from_formula(formula, table)
    return model.fit(None, cov_type=cov_type, cov_kwds={"maxlags": 8, **keywords}).bse


@pytest.mark.parametrize("order", ORDERS)
def test_an_index_gives_the_units_and_times(panel, rng, order):
    table, groups = ORDERS[order](panel, rng), panel.unit.to_numpy()
    expected = theirs(panel, "hac-panel", groups=groups, use_correction=False)
    for levels in (["unit", "date"], ["date", "unit"], ["year", "unit"]):
        assert_allclose(ours(table.set_index(levels), "HAC", use_correction=False), expected)
    assert_allclose(ours(table.set_index(["unit", "date"]), "HAC"), expected, rtol=0.01)


@pytest.mark.parametrize("correction", [{}, *({"use_correction": c} for c in (False, "cluster"))])
def test_statsmodels_names(panel, rng, correction):
    shuffled, time = ORDERS["shuffled"](panel, rng), panel.year.to_numpy()
    expected = theirs(panel, "hac-panel", groups=panel.unit.to_numpy(), **correction)
    for table, keywords in [
        (panel, {"time": time}),
        (ORDERS["by date"](panel, rng), {"groups": "unit"}),
        (shuffled, {"groups": shuffled.unit, "time": "date"}),
    ]:
        assert_allclose(ours(table, "hac-panel", **keywords, **correction), expected)
    expected = theirs(panel, "hac-groupsum", time=time, **correction)
    assert_allclose(ours(shuffled, "hac-groupsum", time="date", **correction), expected)


@pytest.mark.parametrize(("effects", "order"), [("unit", "by date"), ("year + unit", "shuffled")])
def test_absorbed_units_are_units(panel, rng, effects, order):
    dummies = "y ~ x + C(unit)" + " + C(year)" * ("year" in effects)
    expected = theirs(panel, "hac-panel", dummies, groups=panel.unit.to_numpy())
    found = ours(ORDERS[order](panel, rng), "HAC", f"y ~ x | {effects}", use_correction=True)
    assert_allclose(found["x"], expected["x"])


def test_seasons_and_calendars_are_one_series(panel):
    series = panel.reset_index(drop=True).assign(month=lambda table: table.index % 12)
    expected = theirs(series, "HAC", "y ~ x + C(month)")["x"]
    assert_allclose(ours(series, "HAC", "y ~ x | month", use_correction=False), expected)
    calendar = series.assign(year=series.index // 12).set_index(["year", "month"])[::-1]
    for table in (calendar, calendar.swaplevel()):
        assert_allclose(ours(table, "HAC", use_correction=False), theirs(series, "HAC"))
    with pytest.raises(ValueError, match="whether 'm' numbers a panel's units or the seasons"):
        ours(calendar.rename_axis(["year", "m"]), "HAC")
    with pytest.raises(ValueError, match="whether 'm' numbers"):
        ours(series.assign(m=series.month), "HAC", "y ~ x | m")


def test_names_and_types_tell_units_from_times(panel):
    table = ORDERS["by date"](panel, None)
    expected = theirs(panel, "hac-panel", groups=panel.unit.to_numpy(), use_correction=False)
    for indexed in (
        table.set_index("unit"),
        table.set_index(["year", "unit"]).rename_axis(["fiscalYear", "candidate_id"]),
        table.assign(date=table.date.dt.strftime("%Y-%m"))[::-1].set_index(["unit", "date"]),
        table.assign(candidate=table.unit.astype(str)).set_index(["candidate", "year"]),
    ):
        assert_allclose(ours(indexed, "HAC", use_correction=False), expected)
    nested = table.assign(region=table.unit // 5)
    assert_allclose(*(ours(nested, "HAC", f"y ~ x | {f}") for f in ("region + unit", "unit")), 0.01)
    given = ours(
        table[::-1].sample(frac=1, random_state=0),
        "hac-panel",
        "y ~ x | unit + year",
        groups="unit",
    )
    assert_allclose(given, ours(panel, "HAC", "y ~ x | unit + year", use_correction=True))


def test_what_gives_no_order_is_refused(panel, rng):
    by_date, shuffled = (ORDERS[order](panel, rng) for order in ("by date", "shuffled"))
    for table, cov_type, keywords, message in [
        (by_date.set_index("date"), "HAC", {}, "repeats 2001-01-01.*hac-panel"),
        (panel.set_index(["unit", "year"]).rename_axis(["i", "j"]), "HAC", {}, r"index \(i, j\)"),
        (shuffled, "hac-panel", {"time": "year"}, "repeats"),
        (panel, "hac-panel", {}, "needs the groups"),
        (panel, "hac-groupsum", {}, "needs the time"),
        (panel, "hac-groupsum", {"time": panel.date.dt.strftime("%b %Y")}, "'date' is text"),
        (panel, "hac-groupsum", {"time": panel.year.astype(str).astype("category")}, "is text"),
        (panel, "hac-panel", {"groups": "unit", "maxlags": 40}, "more than 40 periods"),
    ]:
        with pytest.raises(ValueError, match=message):
            ours(table, cov_type, **keywords)


@pytest.mark.parametrize("cov_type", ["HAC", "hac-groupsum"])
def test_a_modal_fit_in_any_order(panel, rng, cov_type, tmp_path):
    first, second = (
        PenalizedModalNLS.from_formula("y ~ x", table.set_index(["unit", "date"])).fit(
            cov_type=cov_type
        )
        for table in (panel, ORDERS["shuffled"](panel, rng))
    )
    second.save(tmp_path / "fit")
    second = modalnls.load(tmp_path / "fit")
    assert_allclose(first.conf_int(), second.conf_int(), rtol=1e-5)
    assert_allclose(*(r.bootstrap(2, progress=False).params for r in (first, second)), rtol=1e-4)
