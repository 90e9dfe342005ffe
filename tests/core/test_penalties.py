"""The penalties' own formulas."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks import designs
from modalnls import (
    MCP,
    SCAD,
    AdaptiveLasso,
    Bridge,
    Lasso,
    Penalty,
)
from tests.seeds import generator


@pytest.mark.parametrize("penalty", [SCAD(), MCP(), Lasso(), AdaptiveLasso(), Bridge()], ids=str)
def test_a_penalty_has_the_derivatives_that_it_claims(penalty):
    size, alpha, step = np.linspace(0.013, 3, 40), np.full(40, 0.5), 1e-6
    for function, derivative in [
        (penalty.value, penalty.derivative),
        (penalty.derivative, penalty.curvature),
    ]:
        difference = (function(size + step, alpha) - function(size - step, alpha)) / (2 * step)
        assert_allclose(derivative(size, alpha), difference, atol=1e-5)


def test_a_users_penalty_needs_two_methods():
    class Plain(Penalty):
        def value(self, size, alpha):
            return SCAD().value(size, alpha)

        def derivative(self, size, alpha):
            return SCAD().derivative(size, alpha)

    draw = designs.paper(generator(0))
    assert_allclose(draw.fit(penalty=Plain(), alpha=0.06).params, draw.fit(alpha=0.06).params, 1e-6)
