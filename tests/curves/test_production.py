"""Production functions keep their inputs, and do not depend on their units."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

from modalnls import ConvergenceWarning, PenalizedCQR, PenalizedModalNLS, PenalizedNLS, load
from tests import reference

WRITTEN = "y ~ a - v / rho * log(d * K**-rho + (1 - d) * L**-rho)"


@pytest.fixture
def firms(rng):
    K, L = rng.lognormal(2, 1, 80), rng.lognormal(1, 0.5, 80)
    y = 1 - 0.9 * np.log(0.4 / K + 0.6 / L) + 0.1 * rng.normal(size=80)
    return pd.DataFrame({"K": K, "L": L, "y": y})


def test_cobb_douglas_keeps_collinear_inputs(rng):
    L, K = np.exp(np.outer([0.02, 0.03], np.arange(30)) + 0.03 * rng.normal(size=(2, 30)))
    data = {"L": L, "K": K, "Y": L**0.7 * K**0.3 * np.exp(0.04 * rng.normal(size=30))}
    result = PenalizedModalNLS.from_formula("Y ~ cobb_douglas(L, K)", data).fit()
    start = {"A": 1, "l": 0.5, "k": 0.5}
    written = PenalizedModalNLS.from_formula("Y ~ A * L**l * K**k", data, start=start).fit()
    assert_allclose(result.params, written.params, atol=1e-4)
    assert_allclose(result.conf_int(), written.conf_int(), atol=1e-3)
    asked = PenalizedModalNLS.from_formula("Y ~ cobb_douglas(L, K)", data, penalized=["K"])
    assert asked.fit().was_penalized


@pytest.mark.parametrize("model", [PenalizedNLS, PenalizedModalNLS, PenalizedCQR])
def test_ces_is_the_written_one(firms, model, tmp_path):
    start = {"a": 1, "v": 1, "rho": 1, "d": 0.4}
    # The built-in knows that its values are logarithms, and so has another model of the spread.
    options = {"spread": "constant"} if model is PenalizedModalNLS else {}
    written = model.from_formula(WRITTEN, firms, start=start).fit(**options)
    model.from_formula("y ~ log_ces(K, L)", firms).fit(**options).save(tmp_path / "fit")
    loaded = load(tmp_path / "fit")
    for result in (loaded, loaded.refit(), loaded.model.fit(start_params=loaded.params, **options)):
        for name in ("params", "bse", "xi", "omega", "path_params"):
            assert_allclose(getattr(result, name), getattr(written, name), 2e-3, err_msg=name)
        assert_allclose(result.conf_int(), written.conf_int(), rtol=2e-3)
    assert_allclose(loaded.model.predict(loaded.params), loaded.fittedvalues)
    if model is PenalizedModalNLS:
        assert_allclose(*(r.compare_least_squares() for r in (loaded, written)), rtol=0.01)
        assert_allclose(*(r.bootstrap(2, progress=False).params for r in (loaded, written)), 1e-4)


@pytest.mark.parametrize("formula", ["y ~ log_ces(K, L)", "exp(y) ~ ces(K, L)"])
@pytest.mark.parametrize(
    "options", [{}, {"bounds": {"d": (0, 1)}}, {"penalized": ["rho"]}], ids=str
)
def test_ces_in_any_units(firms, formula, options):
    plain, *others = (
        PenalizedModalNLS.from_formula(formula, firms.assign(K=firms.K * unit), **options).fit()
        for unit in (1, 1e20, 1e-9)
    )
    for other in others:
        assert_allclose(other.fittedvalues, plain.fittedvalues, rtol=1e-6)
        assert_allclose(*(r.summary_frame()[1:3].iloc[:, :6] for r in (other, plain)), 1e-4, 1e-9)
        assert 0 <= other.conf_int().loc["d", 0] <= other.conf_int().loc["d", 1] <= 1


def test_ces_in_any_units_of_output(firms):
    for formula in ("I(y + log({})) ~ log_ces(K, L)", "I(exp(y) * {}) ~ ces(K, L)"):
        fits = (PenalizedModalNLS.from_formula(formula.format(u), firms).fit() for u in (1, 0.01))
        assert_allclose(*(result.params[1:] for result in fits), rtol=1e-5)


def test_a_barely_identified_ces_has_its_true_limits():
    states = reference.load("Equipment")
    y, K, L = np.log(states.valueadded.to_numpy()), *states[["capital", "labor"]].to_numpy().T
    model = PenalizedNLS.from_formula("log(valueadded) ~ log_ces(capital, labor)", states)
    result = model.fit(cov_type="nonrobust")

    def residuals(others, a):
        v, rho, logit = others
        return y - a + v / rho * np.log((np.exp(logit) * K**-rho + L**-rho) / (1 + np.exp(logit)))

    for limit in result.conf_int().loc["a"]:
        starts = [1, 2, -4], [1, -2, 2]
        least = min(optimize.least_squares(residuals, s, args=(limit,)).cost for s in starts)
        tau = np.sqrt(2 * (least - result.objective)) / result.scale
        assert_allclose(tau, stats.t.ppf(0.975, 21), rtol=1e-3)


def test_a_dropped_or_fixed_rho_is_cobb_douglas(firms):
    # The errors have no part along rho's slope at zero, so chance cannot select it.
    slope, errors = np.log(firms.K / firms.L) ** 2, 0.1 * np.sin(7 * np.arange(80))
    linear = np.c_[np.ones(80), np.log(firms[["K", "L"]])]
    slope -= linear @ np.linalg.lstsq(linear, slope, rcond=None)[0]
    errors = errors - slope * (slope @ errors) / (slope @ slope)
    firms["y"] = np.log(firms.K**0.3 * firms.L**0.6) + errors
    a, k, labour = PenalizedNLS.from_formula("y ~ log(K) + log(L)", firms).fit(None).params
    for options in ({"penalized": ["rho"]}, {"fixed": {"rho": 0}}):
        result = PenalizedNLS.from_formula("y ~ log_ces(K, L)", firms, **options).fit()
        assert_allclose(result.params, [a, k + labour, 0, k / (k + labour)], rtol=1e-6)
        assert_allclose(result.refit().conf_int().dropna(), result.conf_int().dropna(), rtol=1e-4)


@pytest.mark.parametrize("model", [PenalizedNLS, PenalizedModalNLS])
def test_fixed_proportions_send_rho_off_in_any_units(model):
    i = np.arange(40)
    L, gap = np.exp(3 + 0.5 * np.sin(3 * i)), 0.3 * np.cos(5 * i)
    # The errors sharpen the corner, so no smooth curve beats it.
    y = np.log(L) + np.minimum(gap, 0) + 0.03 * np.sin(7 * i) + 0.1 * np.exp(-20 * abs(gap))
    fits = []
    for unit in (1, 7, 1e6):
        with pytest.warns(ConvergenceWarning, match="of rho.* runs off"):
            data = {"y": y, "K": unit * L * np.exp(gap), "L": L}
            fits.append(model.from_formula("y ~ log_ces(K, L)", data).fit())
        assert_allclose(fits[-1].fittedvalues, fits[0].fittedvalues, rtol=1e-5)
