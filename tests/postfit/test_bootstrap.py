import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

from modalnls import SCAD, ConvergenceWarning, LinkModel, PenalizedModalNLS, PenalizedNLS
from tests.reference import load
from tests.samples import projection
from tests.seeds import generator


def test_the_same_draws_for_any_number_of_jobs(survey):
    model = PenalizedModalNLS(
        survey.y, sm.add_constant(survey[["x1", "x2", "z1"]]), lambda X, b: np.exp(X @ b)
    )
    result = model.fit()
    serial, parallel = (
        result.bootstrap(12, seed=3, n_jobs=jobs, progress=False) for jobs in (1, 2)
    )
    assert_array_equal(serial.params, parallel.params)
    assert not serial.params.equals(result.bootstrap(12, seed=4, progress=False).params)
    assert serial.selection_frequency["x1"] == 1 > serial.selection_frequency["z1"]
    assert "12 random weightings of rows" in str(serial.summary())


@pytest.mark.parametrize(
    ("cov_type", "keywords"),
    [
        ("HC1", {}),
        ("cluster", {"groups": "firm"}),
        ("cluster", {"groups": ["firm", "year"]}),
        ("HAC", {"maxlags": 20}),
    ],
)
def test_errors_agree_with_the_sandwich(cov_type, keywords):
    rng, firm = generator(0), np.repeat(np.arange(100), 10)
    x, errors = rng.normal(size=(2, 100))[:, firm] + 0.3 * rng.normal(size=(2, 1000))
    data = pd.DataFrame({"x": x, "y": x + errors, "firm": firm, "year": np.arange(1000) % 10})
    result = PenalizedNLS.from_formula("y ~ x", data).fit(
        None, cov_type=cov_type, cov_kwds=keywords
    )
    draws = result.bootstrap(300, progress=False)
    assert_allclose(draws.bse, result.bse, rtol=0.15)
    assert_allclose(draws.conf_int(), np.quantile(draws.params, [0.025, 0.975], axis=0).T)


def test_a_rare_level_is_in_every_draw(survey):
    data = survey.assign(rare=(survey.index < 2) * 1.0, y=survey.x1 + 0.1 * survey.z1)
    data["y"] += 5 * data.rare
    draws = PenalizedNLS.from_formula("y ~ x1 + rare", data).fit().bootstrap(40, progress=False)
    assert_allclose(draws.params["rare"], 5, atol=0.5)


def test_a_small_sample_is_stable():
    """lmrob's error for capital is 0.07 to 0.12, by its setting."""
    formula = "np.log(output) ~ np.log(labor) + np.log(capital)"
    result = PenalizedModalNLS.from_formula(formula, load("SIC33")).fit(None)
    errors = [result.bse.iloc[2], result.bootstrap(200, progress=False).bse.iloc[2]]
    assert_allclose(errors, 0.095, atol=0.035)


def test_more_columns_than_rows(rng):
    X = rng.normal(size=(100, 200))
    result = PenalizedModalNLS(X[:, :3].sum(axis=1) + rng.normal(size=100), X).fit()
    draws = result.bootstrap(40, progress=False)
    assert draws.selection_frequency[:3].min() > 0.85
    assert draws.selection_frequency[3:][~result.selected[3:]].sum() < 1
    assert_allclose(np.diff(draws.conf_int(0.32)[:3]).ravel() / 2, 0.1, atol=0.06)


def test_failures_are_counted(small):
    # The slope is barely positive, and no b fits a resample in which it is negative.
    data, noise = pd.concat([small] * 3), generator(1).normal(size=18)
    data["y"] = 0.005 * data.x + noise - projection(noise, data[["x"]].to_numpy())
    result = PenalizedNLS.from_formula("y ~ sqrt(b)*x", data, start={"b": 1}).fit()
    with pytest.warns(ConvergenceWarning, match="of 20 bootstrap replicates failed"):
        draws = result.bootstrap(20, progress=False)
    assert 0 < draws.n_failed == 20 - len(draws.params)


@pytest.mark.parametrize("culprit", ["penalty", "g", "jac", "link"])
def test_the_users_error_is_not_a_failed_replicate(survey, culprit):
    broken = []

    def checked(part, value):
        if part in broken:
            raise ValueError(f"my {part}")
        return value

    class Mine(SCAD):
        def derivative(self, size, alpha):
            return checked("penalty", super().derivative(size, alpha))

    options = {
        "g": lambda X, b: checked("g", X @ b),
        "jac": lambda X, b: checked("jac", X),
    }
    if culprit == "link":
        options = {"g": LinkModel(lambda index: checked("link", index))}
    result = PenalizedNLS.from_formula("y ~ x1 + z1", survey, **options).fit(Mine())
    broken.append(culprit)
    with pytest.raises(ValueError, match=f"my {culprit}"):
        result.bootstrap(3, progress=False)
