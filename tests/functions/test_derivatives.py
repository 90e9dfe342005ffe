import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from modalnls import PenalizedModalNLS, PenalizedNLS, expmodel, linear, shifted_expmodel
from modalnls.functions.expression import FUNCTIONS, Program
from tests.seeds import generator


def assert_exact_jacobian(g, X, beta):
    steps = 1e-6 * np.eye(len(beta))
    expected = np.column_stack([(g(X, beta + step) - g(X, beta - step)) / 2e-6 for step in steps])
    for free in (np.arange(len(beta)), np.arange(len(beta))[1::2], np.arange(1)):
        value, jacobian = g.linearize(X, beta, free)
        assert_allclose(value, g(X, beta))
        assert_allclose(jacobian, expected[:, free], rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(("g", "size"), [(linear, 3), (expmodel, 3), (shifted_expmodel, 4)])
def test_built_ins(g, size):
    rng = generator(0)
    assert_exact_jacobian(g, rng.normal(size=(9, 3)), rng.normal(size=size))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function(name):
    arguments = ["a * x", "b - x / 2", "a / x"][: len(FUNCTIONS[name].partials)]
    program = Program(f"{name}({', '.join(arguments)}) / (b + x)**a")
    values = {"a": 0.7, "b": 0.9, "x": np.linspace(0.1, 0.95, 7)}
    partials = program.run(values, ["a", "b"])[1]
    for key in "ab":
        up, down = (program.run({**values, key: values[key] + step})[0] for step in (1e-6, -1e-6))
        assert_allclose(partials[key], (up - down) / 2e-6, rtol=1e-6, atol=1e-9)


def test_blocks_and_scalars(survey):
    formula = "y ~ a * exp({xb: x1 + region}) / (1 + xb**2) + {other: 0 + z1} * w**b"
    model = PenalizedNLS.from_formula(formula, survey, start={"a": 1, "b": 1})
    assert_exact_jacobian(model.g, model.exog, np.linspace(0.1, 0.7, 7))


def test_powers_at_a_dose_of_zero():
    x = np.repeat([0, 0.5, 1, 2, 4, 8, 16], 4)
    data = {"x": x, "y": 5 / (1 + (x / 3) ** 0.8) + generator(0).normal(0, 0.002, 28)}
    model = PenalizedNLS.from_formula(
        "y ~ top / (1 + (x/K)**n)", data, start={"top": 4, "K": 1, "n": 0.5}
    )
    assert_allclose(model.fit().params, [5, 3, 0.8], rtol=0.005)


@pytest.mark.parametrize(
    "g",
    [
        lambda X, b: np.abs(b[0]) * np.exp(b[1] * X[:, 0]),
        lambda X, b: np.linalg.norm(b[:1]) * np.exp(b[1] * X),
        lambda X, b: [b[0] * math.exp(b[1] * x) for x in X[:, 0]],
        # Analytic at the start, but not at the solution.
        lambda X, b: (b[0] if b[0].real < 1.5 else abs(b[0])) * np.exp(b[1] * X[:, 0]),
    ],
)
def test_callables_that_defeat_the_complex_step(small, g):
    expected = PenalizedNLS.from_formula("y ~ a*exp(b*x)", small, start={"a": 1, "b": 0.1}).fit()
    result = PenalizedNLS(small.y, small.x, g, start=[1, 0.1]).fit()
    assert_allclose([result.params, result.bse], [expected.params, expected.bse], rtol=1e-7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"g": lambda X, b: X * b}, r"shape \(240,\).*\(240, 2\)"),
        ({"g": lambda X, b: b[0]}, r"shape \(240,\)"),
        ({"g": lambda X, b: X @ b + b[2]}, "IndexError.*`start` sets"),
        ({"g": lambda X, b: (X - X.mean(axis=0)) @ b}, "from that row of X alone"),
        ({"g": lambda X, b: X.__imul__(2) @ b}, "read-only"),
        ({"g": lambda X, b: X @ b, "jac": lambda X, b: X.T}, "jac must return shape"),
        ({"g": lambda X, b: X @ b, "jac": lambda X, b: X * [1, 2]}, "jac disagrees.*'x2'"),
        ({"g": lambda X, b: np.exp(X @ b), "jac": lambda X, b: X}, "jac disagrees"),
    ],
)
def test_faulty_callables_are_named(survey, arguments, message):
    with pytest.raises(ValueError, match=message):
        PenalizedModalNLS(survey.y, survey[["x1", "x2"]], **arguments).fit()
