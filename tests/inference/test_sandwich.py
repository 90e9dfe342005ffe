import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks import designs
from modalnls import PenalizedModalNLS, expmodel, shifted_expmodel
from tests.seeds import assert_rate, generator


@pytest.fixture(scope="module")
def draw():
    return designs.paper(generator(0), errors="t(3)")


@pytest.mark.parametrize("cov_type", ["HC0", "HC1", "HC2", "HC3", "nonrobust"])
def test_theorem_two_written_out(draw, cov_type):
    result = draw.fit(cov_type=cov_type, bandwidth=3.0)
    J, n = (result.fittedvalues[:, None] * draw.X)[:, result.selected], len(draw.y)
    u = result.resid / result.bandwidth
    w = np.exp(-(u**2) / 2)
    psi, slope = result.resid * w, (1 - u**2) * w
    hat = (np.linalg.qr(np.sqrt(w)[:, None] * J)[0] ** 2).sum(axis=1)
    squares = {
        "HC0": psi**2,
        "HC1": psi**2 * n / (n - J.shape[1]),
        "HC2": psi**2 / (1 - hat),
        "HC3": psi**2 / (1 - hat) ** 2,
        "nonrobust": np.mean(psi**2),
    }[cov_type]
    xi = J.T * (slope.mean() if cov_type == "nonrobust" else slope) @ J / n
    omega = J.T * squares @ J / n
    assert_allclose(result.weights, w, atol=1e-15)
    assert_allclose([result.xi, result.omega], [xi, omega], rtol=1e-8)
    expected = np.zeros((12, 12))
    expected[np.ix_(result.selected, result.selected)] = (
        np.linalg.inv(xi) @ omega @ np.linalg.inv(xi) / n
    )
    assert_allclose(result.cov_params(), expected, rtol=1e-8, atol=0)
    assert (np.isnan(result.bse) == ~result.selected).all()


@pytest.mark.parametrize(
    ("constant", "g", "named"),
    [(1, expmodel, True), (1, shifted_expmodel, False), (0, expmodel, False)],
)
def test_reset_names_the_missing_constant(constant, g, named):
    def trial(rng):
        draw = designs.paper(rng, errors="t(3)")
        notes = " ".join(PenalizedModalNLS(draw.y + constant, draw.X, g).fit().summary().notes)
        return "shifted_expmodel" in notes if named else "RESET" not in notes

    assert_rate(trial)


def test_reset_sees_a_bend_that_no_constant_mends(draw):
    result = PenalizedModalNLS(draw.y, designs.with_constant(draw.X)).fit()
    assert result.form_test.pvalue < 1e-4
    assert not result.form_test.constant_mends
