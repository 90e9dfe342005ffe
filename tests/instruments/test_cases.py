"""Inputs on which a control function went wrong, the modal moments written out, and refusals."""

import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import modalnls
from benchmarks.instruments import FORMULA, MODELS, Design
from modalnls import PenalizedCQR, PenalizedModalNLS, PenalizedNLS, WeakInstrumentWarning, expmodel
from tests.reference import load
from tests.seeds import assert_rate

pytestmark = pytest.mark.filterwarnings("ignore::modalnls.ModalNLSWarning")
BOTH = pytest.mark.parametrize("model", [PenalizedNLS, PenalizedModalNLS])


def test_the_moments_and_their_sandwich(rng):
    table = Design(kind="lognormal", gross="y").draw(rng).eval("z2 = z**2")
    built = PenalizedModalNLS.from_formula("y ~ x + [d ~ z + z2]", table)
    result = built.fit(None, bandwidth=2.0, cov_type="HC0")
    X, H = (np.c_[np.ones(1000), table[names]] for names in (["x", "d"], ["x", "z", "z2"]))
    r = result.resid.to_numpy()
    w = np.exp(-(r**2) / 8)
    fitted = H @ np.linalg.solve(H.T * w @ H, H.T * w @ X)
    assert_allclose(fitted.T @ (w * r), 0, atol=1e-5)
    inverse = np.linalg.inv(fitted.T * (w * (1 - r**2 / 4)) @ X)
    assert_allclose(result.cov_params(), inverse @ (fitted.T * (w * r) ** 2 @ fitted) @ inverse.T)
    squares = PenalizedNLS.from_formula("y ~ x + [d ~ z + z2]", table).fit(None)
    wide = built.fit(None, bandwidth=1e6)
    assert_allclose([wide.params, wide.bse], [squares.params, squares.bse], rtol=1e-6)


@pytest.mark.parametrize("kind", ["lognormal", "censored", "binary"])
def test_the_first_stage_need_not_be_linear(rng, kind):
    table = Design(kind=kind, n=20_000).draw(rng)
    result = PenalizedModalNLS.from_formula("y ~ x + [d ~ z]", table).fit()
    assert abs(result.params["d"] - 1) < 4 * result.bse["d"] < 0.15
    squares = PenalizedNLS.from_formula("y ~ x + [d ~ z]", table).fit(None)
    assert_allclose(result.compare_least_squares()["least_squares"], squares.params)


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("gross", ["y", "d", "z"])
def test_outliers_do_not_decide(model, gross):
    design = Design(model, gross=gross)

    def trial(rng):
        result = design.fit(design.draw(rng))
        return abs(result.params["d"] - design.effect) < 3 * result.bse["d"] < 0.2 * design.effect

    assert_rate(trial)


@pytest.mark.parametrize(("model", "power"), [("exp + error", 0), ("exp x error", 1)])
def test_errors_that_add_and_errors_that_multiply(rng, model, power):
    design = Design(model, "censored", "uneven", n=8000)
    result = design.fit(design.draw(rng))
    assert f"|fit|^{power:.2f}" in str(result.summary())
    assert abs(result.params["d"] - 0.3) < 4 * result.bse["d"]


@BOTH
def test_endogenous_columns_whose_sum_is_an_instrument(model):
    formula = "lwage ~ black + smsa + south + [educ + exper + expersq ~ nearc4 + age + agesq]"
    result = model.from_formula(formula, load("wooldridge/card").eval("agesq = age**2")).fit()
    assert result.instrument_tests.exogeneity.df == 2
    assert_allclose(result.instrument_tests.exogeneity_pvalue, 0.42, atol=0.05)
    assert_allclose([result.params["educ"], result.bse["educ"]], [0.133, 0.05], atol=0.004)


@BOTH
def test_instruments_that_move_two_columns_alike_are_weak(rng, model):
    z1, z2, z3, v, e, u = rng.normal(size=(6, 2000))
    columns = {"d1": z1 + 0.1 * z2 + v, "d2": z1 - 0.9 * v + 0.436 * e, "z1": z1, "z2": z2}
    table = pd.DataFrame(columns).assign(z3=z3, y=lambda t: t.d1 + t.d2 + u)
    with pytest.warns(WeakInstrumentWarning, match=r"weak for d1 \(F"):
        model.from_formula("y ~ [d1 + d2 ~ z1 + z2 + z3]", table).fit()


def test_counts_predict_the_mean_that_setting_d_gives(rng):
    z, v = rng.normal(size=(2, 20_000))
    table = pd.DataFrame({"z": z, "d": z + v, "y": rng.poisson(np.exp(0.3 * (z + v) + 0.7 * v))})
    result = PenalizedNLS.from_formula("y ~ [d ~ z]", table, expmodel).fit(variance="poisson")
    band = result.get_prediction({"d": [0.0]})
    assert abs(band.predicted_mean[0] - np.exp(0.7**2 / 2)) < 4 * band.se_mean[0] < 0.07
    assert band.conf_int(obs=True)[0, 0] == 0
    slope = (result.predict(table.eval("d = d + 1e-6")) - result.predict(table)).mean() / 1e-6
    assert_allclose(result.get_margeff().margeff, slope, rtol=1e-5)


def test_miscoded_instruments_are_weighed_down(rng):
    table = Design().draw(rng)
    spoilt = table.assign(z=table.z.mask(table.index < 10, 100.0))
    result, clean = (
        PenalizedModalNLS.from_formula(FORMULA, t).fit(None) for t in (spoilt, table[10:])
    )
    assert result.weights[:10].max() < 1e-3
    assert_allclose(result.params, clean.params, atol=0.005)


@pytest.mark.parametrize("model", MODELS)
def test_a_cluster_far_out_in_a_control_is_set_aside(model):
    design = Design(model, n=500)

    def trial(rng):
        table = design.draw(rng)
        table.loc[:99, ["x", "d", "y"]] = rng.normal([-5, 0, 12], 0.05, (100, 3))
        result = design.fit(table)
        gaps = (result.params - design.effect).abs() / result.bse
        return result.outliers[:100].all() and gaps[["x", "d"]].max() < 4

    assert_rate(trial, 0.9)


def test_an_invalid_instrument_is_named(rng):
    table = Design(gross="y").draw(rng).eval("d = d + noise").eval("y = y + 1.4 * noise")
    result = PenalizedModalNLS.from_formula("y ~ x + [d ~ z + noise]", table).fit()
    assert result.instrument_tests.overidentification.pvalue < 1e-4
    assert result.instrument_tests.exogeneity_pvalue < 1e-4
    assert "Hansen's test rejects" in str(result.summary())


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("effects", ["", " | unit"])
def test_refitted_saved_and_resampled(rng, model, effects, tmp_path):
    table = Design(model, gross="y").draw(rng).assign(unit=np.arange(1000) // 50)
    g = None if model == "linear" else expmodel
    result = PenalizedModalNLS.from_formula(FORMULA + effects, table, g).fit()
    dense = PenalizedModalNLS.from_formula(FORMULA + " + C(unit)" * bool(effects), table, g).fit(
        None
    )
    assert abs(result.params["d"] - dense.params["d"]) < 0.5 * result.bse["d"]
    assert_allclose(result.bse["d"], dense.bse["d"], rtol=0.15)
    for each in (result, result.refit()):
        each.save(tmp_path / "fit")
        loaded = modalnls.load(tmp_path / "fit")
        assert str(loaded.summary()) == str(each.summary())
        assert_allclose(loaded.get_robustcov_results("HC3").bse["d"], result.bse["d"], rtol=1e-3)
        assert_allclose(loaded.predict(table.drop(columns="z")), result.fittedvalues, rtol=1e-5)
    if not effects:
        assert_allclose(result.bootstrap(25, progress=False).bse["d"], result.bse["d"], rtol=0.6)
    bands = result.get_prediction(table[:3]).summary_frame()
    result.remove_data()
    content = pickle.dumps(result)
    assert table.z[:1].to_numpy().tobytes() not in content
    assert_allclose(pickle.loads(content).get_prediction(table[:3]).summary_frame(), bands)


def test_arrays_with_gaps_and_effects(rng, tmp_path):
    table = Design().draw(rng).assign(unit=np.arange(1000) // 5)
    table.loc[3, "z"] = table.loc[7, "x"] = np.nan
    expected = PenalizedModalNLS.from_formula("y ~ x + [d ~ z] | unit", table).fit()
    arguments = table.y, table[["x", "d"]]
    options = {"endogenous": "d", "instruments": table.z, "absorb": table.unit}
    with pytest.raises(ValueError, match="'z'"):
        PenalizedModalNLS(*arguments, **options)
    result = PenalizedModalNLS(*arguments, **options, missing="drop").fit()
    result.save(tmp_path / "fit")
    for each in (result, modalnls.load(tmp_path / "fit")):
        assert_allclose([each.params, each.bse], [expected.params, expected.bse], rtol=1e-6)
        assert_allclose(
            each.instrument_tests.first_stage_f["d"],
            expected.instrument_tests.first_stage_f["d"],
            1e-5,
        )


@BOTH
def test_the_rows_order_and_the_instruments_coding_do_not_matter(rng, model):
    table = Design("exp x error", "count", gross="z").draw(rng)
    moved = table.sample(frac=1, random_state=rng).eval("z = 7 - 300 * z").eval("d = d + 5")
    fits = [model.from_formula("y ~ x + [d ~ z]", t, expmodel).fit() for t in (table, moved)]
    assert_allclose(*([fit.params["d"], fit.bse["d"]] for fit in fits), rtol=1e-3)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ [d + x ~ z]", "Too few instruments"),
        ("y ~ x + [d ~ x]", "collinear"),
        ("y ~ d:x + [d ~ z]", "depends on an endogenous"),
        ("y ~ [d ~ z] + [x ~ noise]", "once"),
        ("y ~ [d*x ~ z*x]", r"y ~ x \+ \[d \+ d:x ~ z \+ z:x\]$"),
        ("y ~ x | group | d ~ z", r"y ~ x \+ \[d ~ z\] \| group$"),
        ("y ~ x | d ~ z + noise", r"y ~ x \+ \[d ~ z \+ noise\]$"),
        ("y ~ exp({xb: x}) + [d ~ z]", "does not use it"),
        ("y ~ exp_decay(d) + [d ~ z]", "2 for 3 parameters"),
    ],
)
def test_refused_formulas(rng, formula, message):
    with pytest.raises(ValueError, match=message):
        PenalizedNLS.from_formula(formula, Design().draw(rng)).fit()


def test_refused_arguments(rng):
    table = Design().draw(rng)
    X = table[["x", "d"]]
    for model, options, message in (
        (PenalizedCQR, {"endogenous": "d", "instruments": table.z}, "Instruments work in"),
        (PenalizedNLS, {"endogenous": "d"}, "go together"),
        (PenalizedNLS, {"endogenous": "e", "instruments": table.z}, "endogenous: 'e'"),
        (PenalizedNLS, {"endogenous": 2, "instruments": table.z}, "endogenous: 2"),
        (PenalizedNLS, {"endogenous": 1, "instruments": table.z[1:]}, "instruments has 999"),
    ):
        with pytest.raises(ValueError, match=message):
            model(table.y, X, **options)
