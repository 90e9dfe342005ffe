"""Linear hypotheses by parameter name, and tables of them by term."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import patsy
from statsmodels.stats import contrast

from modalnls._typing import Floats
from modalnls.exceptions import listing, unknown
from modalnls.results.contrasts import MultiCompResult, WaldTestResults

if TYPE_CHECKING:
    from modalnls.results.estimates import Estimates


def constraints(results: "Estimates", hypothesis: Any) -> tuple[Floats, Floats]:
    """Read a hypothesis in any form that statsmodels takes, as R and q in R beta = q."""
    try:
        parsed = patsy.DesignInfo(results.names).linear_constraint(hypothesis)
    except patsy.PatsyError as error:
        raise ValueError(f"{error}\nThe parameters are {listing(results.names, 20)}.") from None
    results.reported.refuse_untestable(parsed.coefs.any(axis=0))
    return parsed.coefs, parsed.constants[:, 0]


def standardized(results: "Estimates", hypothesis: Any) -> tuple[Floats, Floats]:
    """Scale each constraint to unit variance, so that no small one is taken for redundant."""
    matrix, values = constraints(results, hypothesis)
    sizes = np.sqrt(np.abs(np.einsum("ij,jk,ik->i", matrix, results.matrix, matrix)))
    sizes[sizes == 0] = 1.0
    if (
        len(matrix) > results.df_resid_inference
        and np.linalg.matrix_rank(matrix) > results.df_resid_inference
    ):
        raise ValueError(
            f"The test has {len(matrix)} restrictions, but the covariance has only "
            f"{results.df_resid_inference:g} degrees of freedom. Use compare_restricted."
        )
    return matrix / sizes[:, None], values / sizes


def by_term(
    results: "Estimates",
    skip_single: bool,
    extra: Sequence[tuple[str, Any]],
    combine: Sequence[str],
) -> WaldTestResults:
    """Test each kept term."""
    identity = np.eye(len(results.names))
    terms = [
        term for term in results.layout.terms if np.isfinite(results.bse[term.positions]).all()
    ]
    tests = [(t.name, identity[t.positions]) for t in terms if len(t.positions) > skip_single]
    for name in combine:
        positions = [term.positions for term in terms if name in term.name]
        if not positions:
            raise ValueError(unknown("term in combine_terms:", name, [t.name for t in terms]))
        tests.append((name, identity[np.concatenate(positions)]))
    rows = {}
    for name, hypothesis in [*tests, *extra]:
        if (count := len(constraints(results, hypothesis)[1])) > results.df_resid_inference:
            rows[name] = [np.nan, np.nan, count, results.df_resid_inference]
            continue
        test = results.f_test(hypothesis)
        rows[name] = [float(test.statistic), float(test.pvalue), int(test.df_num), test.df_denom]
    columns = ["statistic", "pvalue", "df_constraint", "df_denom"]
    return WaldTestResults(None, "F", None, pd.DataFrame.from_dict(rows, "index", columns=columns))


def pairwise(results: "Estimates", name: str, method: Any, alpha: float) -> MultiCompResult:
    """Compare each pair of a factor's levels."""
    factors = {term.name: term for term in results.layout.terms if term.coding is not None}
    if name not in factors:
        raise ValueError(unknown("factor", name, factors))
    term = factors[name]
    assert term.coding is not None
    levels, matrix = term.coding
    first, second = np.triu_indices(len(levels), 1)
    contrasts = np.zeros((len(first), len(results.names)))
    contrasts[:, term.positions] = matrix[second] - matrix[first]
    labels = [f"{levels[j]}-{levels[i]}" for i, j in zip(first, second, strict=True)]
    frame = contrast.t_test_multi(
        results, contrasts, method=method, alpha=alpha, contrast_names=labels
    )
    return MultiCompResult(
        result_frame=frame,
        contrasts=contrasts,
        term=name,
        contrast_labels=labels,
        term_encoding_matrix=matrix,
    )
