"""Sampling weights, and weights that are not the precisions they were passed as."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

import modalnls
from benchmarks import applied
from modalnls import PenalizedCQR, PenalizedModalNLS, PenalizedNLS, PenalizedSIVC, expmodel


@pytest.fixture
def counted(survey, rng):
    table = survey.assign(count=rng.integers(1, 3, 240) + 3 * (survey.x1 > 0))
    return table, table.loc[table.index.repeat(table["count"])]


@pytest.mark.parametrize(
    ("model", "options", "tolerance"),
    [
        (PenalizedNLS, {}, 1e-7),
        (PenalizedModalNLS, {"bandwidth": 3.0}, 1e-7),
        (PenalizedCQR, {"quantiles": 0.5}, 1e-6),
        (PenalizedModalNLS, {"spread": "constant"}, 0.02),
    ],
)
def test_whole_numbers_are_repeated_rows(counted, model, options, tolerance):
    weighted = model.from_formula("y ~ x1 + x2", counted[0], expmodel, sampling_weights="count")
    fits = [
        each.fit(None, **options)
        for each in (weighted, model.from_formula("y ~ x1 + x2", counted[1], expmodel))
    ]
    assert_allclose(*(fit.params for fit in fits), atol=tolerance)
    for at in ("overall", "mean"):
        assert_allclose(*(fit.get_margeff(at).margeff for fit in fits), atol=5 * tolerance)
    assert fits[0].weights.max() <= 1


def test_errors_are_design_based(counted, tmp_path):
    table, options = (
        counted[0],
        {"cov_type": "cluster", "cov_kwds": {"groups": counted[0].firm, "use_correction": True}},
    )
    result = PenalizedNLS.from_formula("y ~ x1 + x2", table, sampling_weights="count").fit(
        None, **options
    )
    assert_allclose(
        result.bse, smf.wls("y ~ x1 + x2", table, weights=table["count"]).fit(**options).bse
    )
    result.save(tmp_path / "fit")
    loaded = modalnls.load(tmp_path / "fit")
    assert str(loaded.summary()) == str(result.summary())
    assert_allclose(loaded.get_margeff().margeff_se, result.bse[1:], rtol=1e-6)
    with pytest.raises(ValueError, match="nonrobust"):
        result.get_robustcov_results("nonrobust")
    with pytest.raises(ValueError, match="not both"):
        PenalizedNLS.from_formula("y ~ x1", table, weights="w", sampling_weights="w")


@pytest.mark.parametrize("model", [PenalizedModalNLS, PenalizedCQR])
@pytest.mark.parametrize("argument", ["weights", "sampling_weights"])
def test_a_stratified_sample_gives_the_populations_fit(rng, model, argument):
    """Dividing each row by its weight's root, as if it were a precision, would give 0.127."""
    result = model.from_formula(applied.WAGES, applied.stratified(rng), **{argument: "w"}).fit()
    assert_allclose(result.params["experience"], 0.075, atol=0.014)


@pytest.mark.parametrize("power", [0, 0.5])
def test_the_rows_scale_follows_the_weights_as_far_as_the_errors_do(rng, power):
    x, weights = rng.normal(size=5000), rng.lognormal(0, 1, 5000)
    errors = rng.normal(size=5000) / weights**power
    result = PenalizedModalNLS(x + errors, x, weights=weights).fit()
    assert np.quantile(np.abs(np.log(result.row_scale * weights**power)), 0.9) < 0.1


def test_a_single_index_and_absorbed_effects(counted):
    builds = [
        lambda table, **k: PenalizedSIVC.from_formula("y ~ 1", table, index="x1 + x2", **k).fit(
            "ls", knots=0
        ),
        lambda table, **k: PenalizedModalNLS.from_formula("y ~ x1 + x2 | firm", table, **k).fit(
            None, bandwidth=6.0
        ),
    ]
    index, panel = (
        (build(counted[0], sampling_weights="count"), build(counted[1])) for build in builds
    )
    assert_allclose(*(result.params for result in panel), atol=1e-6)
    # The splines end at quantiles of the rows as given, so the two bases differ a little.
    assert (abs(index[0].params - index[1].params) < index[0].bse / 4).all()
