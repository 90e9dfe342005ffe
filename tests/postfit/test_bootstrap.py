import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

from modalnls import SCAD, ConvergenceWarning, LinkModel, PenalizedModalNLS, PenalizedNLS, expmodel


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
    assert "12 resamples of rows" in str(serial.summary())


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
    rng, firm = np.random.default_rng(0), np.repeat(np.arange(100), 10)
    x, errors = rng.normal(size=(2, 100))[:, firm] + 0.3 * rng.normal(size=(2, 1000))
    data = pd.DataFrame({"x": x, "y": x + errors, "firm": firm, "year": np.arange(1000) % 10})
    result = PenalizedNLS.from_formula("y ~ x", data).fit(
        None, cov_type=cov_type, cov_kwds=keywords
    )
    draws = result.bootstrap(300, progress=False)
    assert_allclose(draws.bse, result.bse, rtol=0.15)
    assert_allclose(draws.conf_int(), np.quantile(draws.params, [0.025, 0.975], axis=0).T)


def test_a_level_that_a_draw_lacks_is_not_counted_as_zero(survey):
    data = survey.assign(rare=(survey.index < 2) * 1.0, y=survey.x1 + 0.1 * survey.z1)
    data["y"] += 5 * data.rare
    draws = PenalizedNLS.from_formula("y ~ x1 + rare", data).fit().bootstrap(40, progress=False)
    assert draws.params["rare"].isna().any()
    assert draws.params["rare"].min() > 4


def test_failures_are_counted(small):
    data = pd.concat([small] * 3).assign(y=np.random.default_rng(1).normal(0.1, 1, 18))
    result = PenalizedNLS.from_formula("y ~ sqrt(b)*x", data, start={"b": 1}).fit()
    with pytest.warns(ConvergenceWarning, match="of 20 bootstrap replicates failed"):
        draws = result.bootstrap(20, progress=False)
    assert 0 < draws.n_failed == 20 - len(draws.params)


@pytest.fixture
def confounded():
    """A draw in which selection drops the control."""
    rng = np.random.default_rng(1)
    data = pd.DataFrame(rng.normal(size=(400, 4)), columns=["d", "control", "z1", "z2"])
    data["control"] = 0.8 * data.d + 0.6 * data.control
    return data.assign(y=0.5 * data.d + 0.2 * data.control + rng.normal(size=400))


@pytest.mark.parametrize("options", [{}, {"alpha": 0.5}, {"penalty": "lasso"}])
def test_focus_keeps_the_confounder(confounded, options):
    result = PenalizedNLS.from_formula("y ~ d + control + z1 + z2", confounded, focus=["d"]).fit(
        **options
    )
    expected = PenalizedNLS.from_formula("y ~ d + control", confounded).fit(None)
    assert_allclose(result.conf_int().loc["d"], expected.conf_int().loc["d"], rtol=1e-6)
    assert "double selection: control." in " ".join(result.summary().notes)


def test_without_focus_the_summary_gives_the_larger_models_interval(confounded):
    result = PenalizedNLS.from_formula("y ~ d + control + z1 + z2", confounded).fit()
    low, high = (
        PenalizedNLS.from_formula("y ~ d + control", confounded).fit(None).conf_int().loc["d"]
    )
    (note,) = (note for note in result.summary().notes if "put back" in note)
    assert note.startswith("With control put back, d moves")
    assert f"[{low:.4f}, {high:.4f}]" in note


def test_a_term_in_focus_is_never_dropped(survey):
    model = PenalizedModalNLS.from_formula(
        "y ~ x1 + z1*z2 + w", survey, g=expmodel, focus=["z1:z2"]
    )
    assert model.fit().selected.tolist() == [True, True, True, True, True, False]


def test_selection_follows_the_clusters():
    firm, kept = np.repeat(np.arange(40), 25), {"HC3": 0, "cluster": 0}
    for seed in range(5):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(40, 6))[firm] + 0.3 * rng.normal(size=(1000, 6))
        model = PenalizedModalNLS(2 * X[:, 1] + X[:, 0] + rng.normal(size=1000), X[:, 1:])
        for cov_type, keywords in (("HC3", None), ("cluster", {"groups": firm})):
            kept[cov_type] += model.fit(cov_type=cov_type, cov_kwds=keywords).selected[1:].sum()
    assert kept["cluster"] <= 1
    assert kept["HC3"] >= 5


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
