"""Anderson and Rubin's set, beside its closed form."""

import pickle

import numpy as np
import pytest
from matplotlib import pyplot
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import modalnls
from benchmarks.instruments import Design
from modalnls import PenalizedModalNLS, PenalizedNLS, WeakInstrumentWarning, expmodel
from tests.samples import projection
from tests.seeds import assert_rate

pytestmark = pytest.mark.filterwarnings("ignore::modalnls.ModalNLSWarning")
FORMULA = "y ~ x + [d ~ z]"


def with_strength(rng, f, reduced):
    """Data whose first stage and reduced form have these squared t-values, whatever the seed."""
    table = Design(n=400).draw(rng)
    x, z = np.c_[np.ones(400), table.x], table.z.to_numpy()
    z = z - projection(z, x)
    errors = rng.normal(size=(400, 2))
    errors -= projection(errors, np.c_[x, z])
    d, y = (errors / errors.std(axis=0) + np.outer(z / np.linalg.norm(z), np.sqrt([f, reduced]))).T
    return table.assign(z=z, d=d, y=y)


@pytest.mark.parametrize(
    ("f", "reduced", "pieces"), [(200, 50, 1), (7, 5, 1), (2, 12, 2), (1, 1, 1)]
)
@pytest.mark.parametrize("cov_type", ["HC0", "nonrobust", "cluster"])
def test_least_squares_solves_a_quadratic(rng, f, reduced, pieces, cov_type):
    table, groups = with_strength(rng, f, reduced), np.arange(400) // 4
    kwds = {"groups": groups, "use_correction": False} if cov_type == "cluster" else None
    result = PenalizedNLS.from_formula(FORMULA, table).fit(None, cov_type=cov_type, cov_kwds=kwds)
    parts = table[["y", "d"]].to_numpy()
    parts = parts - projection(parts, np.c_[np.ones(400), table.x])
    scores = table.z.to_numpy()[:, None] * parts
    if cov_type == "cluster":
        scores = scores.reshape(100, 4, 2).sum(axis=1)
    meat = (
        parts.T @ parts * (table.z @ table.z) / 398
        if cov_type == "nonrobust"
        else scores.T @ scores
    )
    total = scores.sum(axis=0)
    (test,) = result.inverted_tests("anderson-rubin").values()
    for alpha in (0.05, 0.2):
        form = np.outer(total, total) - stats.chi2.isf(alpha, 1) * meat
        roots = np.roots([form[1, 1], -2 * form[0, 1], form[0, 0]])
        ends = test.pieces(alpha).ravel()
        # An end near infinity is ill-conditioned, and its angle is not.
        expected = np.sort(roots[np.isreal(roots)].real)
        assert_allclose(np.arctan(ends[np.isfinite(ends)]), np.arctan(expected), atol=1e-3)
        assert np.isinf(ends[[0, -1]]).all() == (form[1, 1] < 0)
    assert_allclose(test.pvalue(), stats.chi2.sf(total[0] ** 2 / meat[0, 0], 1), 0.01, 1e-4)
    assert cov_type != "nonrobust" or len(test.pieces(0.05)) == pieces


@pytest.mark.parametrize("model", [PenalizedNLS, PenalizedModalNLS])
def test_it_is_the_default_below_ten(rng, model, tmp_path):
    with pytest.warns(WeakInstrumentWarning, match="Anderson and Rubin"):
        result = model.from_formula(FORMULA, with_strength(rng, 7, 2)).fit(
            None, cov_type="nonrobust"
        )
    limits, wald = result.conf_int(), result.conf_int(method="wald")
    assert_array_equal(limits, result.conf_int(method="anderson-rubin"))
    assert_array_equal(limits[:2], wald[:2])
    assert np.ptp(limits.loc["d"].to_numpy()) > 1.2 * np.ptp(wald.loc["d"].to_numpy())
    assert_allclose(result.conf_int(result.pvalues["d"]).loc["d", 0], 0, atol=1e-6)
    assert "d (Anderson-Rubin)" in str(result.summary())
    result.save(tmp_path / "fit")
    tenth = result.conf_int(0.1)
    result.remove_data()
    for other in (modalnls.load(tmp_path / "fit"), pickle.loads(pickle.dumps(result))):
        assert_array_equal(other.conf_int(0.1), tenth)
    strong = model.from_formula(FORMULA, with_strength(rng, 400, 100)).fit(None)
    assert_array_equal(strong.conf_int(), strong.conf_int(method="wald"))
    assert_allclose(strong.conf_int(method="anderson-rubin"), strong.conf_int(), atol=0.02)


def test_two_pieces_are_said_to_be_so(rng):
    result = PenalizedModalNLS.from_formula(FORMULA, with_strength(rng, 1.5, 16)).fit(None)
    assert result.conf_int().loc["d"].tolist() == [-np.inf, np.inf]
    assert "in two pieces: -inf to" in " ".join(result.summary().notes)
    with pytest.warns(WeakInstrumentWarning, match="two pieces"):
        result.conf_int(method="anderson-rubin")
    figure = result.plot_coefficients()
    assert np.isfinite(figure.axes[0].collections[0].get_segments()).all()
    pyplot.close(figure)


def test_outliers_do_not_move_it(rng):
    table = with_strength(rng, 40, 40)
    spoilt = table.assign(y=table.y + 500 * np.sign(table.z) * (table.index % 20 == 0))
    fits = (
        PenalizedModalNLS.from_formula(FORMULA, t).fit(None)
        for t in (spoilt, table[table.index % 20 > 0])
    )
    assert_allclose(*(fit.conf_int(method="anderson-rubin").loc["d"] for fit in fits), atol=0.05)


@pytest.mark.parametrize(
    "design",
    [
        Design(gross="y", n=300, strength=0.06),
        Design(n=400, strength=0.1, cluster=10),
        Design("exp x error", n=300, strength=0.06),
    ],
    ids=["outliers", "clusters", "curve"],
)
def test_it_covers(design):
    def trial(rng):
        result = design.fit(design.draw(rng))
        (test,) = result.inverted_tests("anderson-rubin").values()
        return test.pvalue(design.effect) > 0.05

    assert_rate(trial, 0.93)


def test_several_columns_effects_and_named_parameters(rng):
    table = Design("exp x error", n=2000).draw(rng).assign(unit=np.arange(2000) // 4)
    table = table.eval("e = noise + 0.2 * d").eval("logs = log(y)")
    for model, rows in (
        (PenalizedNLS.from_formula("logs ~ x + [d + e ~ z + noise] | unit", table), ["d", "e"]),
        (
            PenalizedModalNLS.from_formula(
                "y ~ x + [d ~ z] | group", table.assign(group=table.unit // 50), expmodel
            ),
            ["d"],
        ),
        (
            PenalizedNLS.from_formula("logs ~ a + b * d + [d ~ z]", table, start={"a": 0, "b": 0}),
            ["b"],
        ),
    ):
        result = model.fit(None)
        gaps = (result.conf_int(method="anderson-rubin") - result.conf_int()).div(
            result.bse, axis=0
        )
        assert list(gaps.index[gaps.any(axis=1)]) == rows
        assert gaps.abs().max().max() < 0.35


def test_it_needs_instruments(small):
    result = PenalizedNLS.from_formula("y ~ x", small).fit()
    for method, message in (("anderson-rubin", "with instruments"), ("ar", "method")):
        with pytest.raises(ValueError, match=message):
            result.conf_int(method=method)
