"""Selection around a term in focus, and under clusters."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from modalnls import PenalizedModalNLS, PenalizedNLS, expmodel
from tests.samples import make_survey
from tests.seeds import assert_rate, generator


@pytest.fixture
def confounded():
    """Orthonormal draws, which fix the control's t-value near 2.2: too low for selection."""
    draws = np.column_stack([np.ones(400), generator(1).normal(size=(400, 5))])
    columns = 20 * np.linalg.qr(draws)[0][:, 1:]
    data = pd.DataFrame(columns[:, :4], columns=["d", "control", "z1", "z2"])
    data["control"] = 0.8 * data.d + 0.6 * data.control
    return data.assign(y=0.5 * data.d + 0.18 * data.control + columns[:, 4])


@pytest.mark.parametrize("options", [{}, {"alpha": 0.5}, {"penalty": "lasso"}])
def test_focus_keeps_the_confounder(confounded, options):
    result = PenalizedNLS.from_formula("y ~ d + control + z1 + z2", confounded, focus=["d"]).fit(
        **options
    )
    expected = PenalizedNLS.from_formula("y ~ d + control", confounded).fit(None)
    assert_allclose(result.conf_int().loc["d"], expected.conf_int().loc["d"], rtol=1e-6)
    assert "double selection: control." in " ".join(result.summary().notes)


def test_without_focus_the_error_is_about_the_larger_models(confounded):
    result = PenalizedNLS.from_formula("y ~ d + control + z1 + z2", confounded).fit()
    larger = PenalizedNLS.from_formula("y ~ d + control", confounded).fit(None)
    move = result.params["d"] - larger.params["d"]
    assert result.bse["d"] == pytest.approx(np.hypot(larger.bse["d"], move), rel=0.1)
    assert "allow for dropping control." in " ".join(result.summary().notes)


def test_a_term_in_focus_is_never_dropped():
    def trial(rng):
        model = PenalizedModalNLS.from_formula(
            "y ~ x1 + z1*z2 + w", make_survey(rng), g=expmodel, focus=["z1:z2"]
        )
        kept = model.fit().selected
        assert kept.drop("w").all()
        return not kept["w"]

    assert_rate(trial)


@pytest.mark.filterwarnings("ignore:.*is rejected")
def test_selection_follows_the_clusters():
    firm, kept = np.repeat(np.arange(40), 25), {"HC3": 0, "cluster": 0}
    for seed in range(20):
        rng = generator(seed)
        X = rng.normal(size=(40, 6))[firm] + 0.3 * rng.normal(size=(1000, 6))
        model = PenalizedModalNLS(2 * X[:, 1] + X[:, 0] + rng.normal(size=1000), X[:, 1:])
        for cov_type, keywords in (("HC3", None), ("cluster", {"groups": firm})):
            kept[cov_type] += model.fit(cov_type=cov_type, cov_kwds=keywords).selected[1:].sum()
    # Each count is of 80 noise columns.
    assert kept["cluster"] <= 7
    assert kept["HC3"] >= 20
