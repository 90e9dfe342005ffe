"""Results from R and NIST."""

import json
import warnings

import numpy as np
import pytest
from numpy.testing import assert_allclose

from modalnls import ExactFitWarning, MassPointWarning, PenalizedModalNLS, PenalizedNLS
from tests.reference import build, cases, load, reference_file


@cases("nls")
def test_least_squares_matches_r(case):
    model, values = build(PenalizedNLS, case), case["values"]
    for cov_type, key in [("nonrobust", "se_classical"), ("HC0", "se_hc0"), ("HC1", "se_hc1")]:
        result = model.fit(penalty=None, cov_type=cov_type)
        assert_allclose(result.params, values["coef"], rtol=1e-6)
        assert_allclose(result.bse, values[key], rtol=1e-5)
    assert_allclose([2 * result.objective, result.scale], [values["rss"], values["sigma"]], 1e-8)


@cases("modal")
def test_modal_matches_r(case):
    model, values, h = build(PenalizedModalNLS, case), case["values"], case["h"]
    for cov_type, key in [("HC0", "se_sandwich_gn"), ("nonrobust", "se_homoskedastic")]:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", MassPointWarning)
            result = model.fit(None, bandwidth=h, start_params=case["start"], cov_type=cov_type)
        assert_allclose(result.params, values["coef"], rtol=1e-6)
        assert_allclose(result.bse, values[key], rtol=1e-5)
    density = (case["n"] - result.objective / h**2) / (h * np.sqrt(2 * np.pi))
    assert_allclose(density, values["objective"], rtol=1e-8)


@cases("penalized_ls")
def test_penalized_least_squares_matches_ncvreg(case):
    model = PenalizedNLS.from_formula(
        "wage ~ " + " + ".join(case["predictors"]), load(case["data"])
    )
    result = model.fit(case["penalty"], alpha=case["lambda"])
    assert_allclose(result.params, case["values"]["coef"], rtol=1e-6, atol=0)


FLAGGED = {
    "lmrob_hbk": (set(range(1, 11)), set()),
    "lmrob_starsCYG": ({11, 20, 30, 34}, {7, 9}),
    "lmrob_stackloss": (set(), {1, 3, 4, 21}),
    "nlrob_mm_DNase1_contaminated": ({10}, {9, 11}),
}


@cases("mm")
def test_default_fit_finds_robustbases_solution(case):
    values = case["values"]
    if case["id"] == "lmrob_stackloss":
        # Its spread grows with the fit, which explains the rows that lmrob's default rejects. These
        # are the estimates and errors of setting="KS2014", which keeps them too.
        values = {
            "coef": [-41.68557, 0.8362601, 0.9344508, -0.125859],
            "se": [10.02, 0.1218, 0.3347, 0.1314],
        }
    if "se" in values:
        data = load(case["data"])
        terms = " + ".join(data.columns.drop(case["response"]))
        result = PenalizedModalNLS.from_formula(f"{case['response']} ~ {terms}", data).fit(None)
        assert (abs(result.params - values["coef"]) < 1.5 * np.array(values["se"])).all()
    else:
        result = build(PenalizedModalNLS, {**case, "start": [3, 0, 1]}).fit(None)
        assert (abs(result.params - values["coef"]) < 1.5 * result.bse).all()
    required, allowed = FLAGGED[case["id"]]
    assert required <= set(np.flatnonzero(result.outliers) + 1) <= required | allowed


# Listed here so that each is collected, and reported as skipped, without the reference folder.
NIST = """Bennett5 BoxBOD Chwirut1 Chwirut2 DanWood ENSO Eckerle4 Gauss1 Gauss2 Gauss3 Hahn1 Kirby2
Lanczos1 Lanczos2 Lanczos3 MGH09 MGH10 MGH17 Misra1a Misra1b Misra1c Misra1d Nelson Rat42 Rat43
Roszman1 Thurber"""


@pytest.mark.parametrize("name", NIST.split())
@pytest.mark.parametrize("start", ["start1", "start2"])
def test_nist(name, start):
    problems = json.loads(reference_file("nist/problems.json").read_text("utf-8"))
    (problem,) = (problem for problem in problems if problem["name"] == name)
    arguments = f"{problem['response']} ~ {problem['model']}", load(f"nist/{name}")
    hint = dict(zip(problem["params"], problem[start], strict=True))
    result = PenalizedNLS.from_formula(*arguments, start=hint).fit(None, cov_type="nonrobust")
    assert_allclose(result.params, problem["certified"], rtol=1e-6)
    if name != "Lanczos1":
        assert_allclose(result.bse, problem["certified_sd"], rtol=1e-4)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ExactFitWarning)
        assert PenalizedModalNLS.from_formula(*arguments, start=hint).fit().converged
