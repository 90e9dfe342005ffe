"""Tests and the delta method, by parameter name."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import patsy
from statsmodels.stats import contrast

from modalnls._typing import Floats, Mask
from modalnls.data.syntax import prepare
from modalnls.estimation.solver import solve
from modalnls.exceptions import listing, unknown
from modalnls.functions.derivatives import central_difference
from modalnls.functions.expression import Program
from modalnls.inference.checks import nested_test, under_loss_of
from modalnls.results.contrasts import ContrastResults, MultiCompResult, WaldTestResults

if TYPE_CHECKING:
    from modalnls.results.estimates import Estimates
    from modalnls.results.fitted import Fitted


def refuse_untestable(results: "Estimates", involved: Mask) -> None:
    """Refuse inference on parameters that have no standard error, saying which and why."""
    for reason, where in results.untestable.items():
        if (names := np.array(results.names, dtype=object)[involved & where]).size:
            raise ValueError(f"{listing(map(repr, names))} {reason}.")


def constraints(results: "Estimates", hypothesis: Any) -> tuple[Floats, Floats]:
    """Read a hypothesis in any form that statsmodels takes, as R and q in R beta = q."""
    try:
        parsed = patsy.DesignInfo(results.names).linear_constraint(hypothesis)
    except patsy.PatsyError as error:
        raise ValueError(f"{error}\nThe parameters are {listing(results.names, 20)}.") from None
    refuse_untestable(results, parsed.coefs.any(axis=0))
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
    terms = [term for term in results.layout.terms if results.testable[term.positions].all()]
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


def delta(results: "Estimates", function: Any) -> ContrastResults:
    """Apply the delta method to expressions or a callable."""
    with np.errstate(all="ignore"):
        if callable(function):
            effect, gradient = _differentiate_callable(results, function)
            labels = [f"c{j}" for j in range(len(effect))]
        else:
            labels = [function] if isinstance(function, str) else list(function)
            parts = [_differentiate_expression(results, text) for text in labels]
            effect, gradient = (np.array(part) for part in zip(*parts, strict=True))
        if not np.isfinite(effect).all() or not np.isfinite(gradient).all():
            raise ValueError("The function, or its derivative, is not finite at the estimate.")
        refuse_untestable(results, np.asarray(gradient.any(axis=0)))
        sd = np.sqrt(np.abs(((gradient @ results.matrix) * gradient).sum(axis=1)))
        test = ContrastResults(
            effect=effect, t=effect / sd, sd=sd, df_denom=results.df_resid_inference
        )
    test.c_names = labels
    return test


def _differentiate_callable(
    results: "Estimates", function: Callable[..., Any]
) -> tuple[Floats, Floats]:
    def evaluate(beta: Floats) -> Floats:
        labelled = results.model.dataset.rows.labelled
        argument = pd.Series(beta, results.names, copy=True) if labelled else beta.copy()
        return np.asarray(function(argument), dtype=float).ravel()

    def component(k: int, j: int) -> float:
        return central_difference(lambda b: evaluate(b)[k : k + 1], beta, j, effect[k : k + 1])[0][
            0
        ]

    beta = results.params
    effect = evaluate(beta)
    return effect, np.array(
        [[component(k, j) for j in range(len(beta))] for k in range(len(effect))]
    )


def _differentiate_expression(results: "Estimates", text: str) -> tuple[float, Floats]:
    if not isinstance(text, str):
        raise TypeError(f"delta takes expressions as strings, or a callable, not {text!r}.")
    aliases = {name: f"_parameter_{j}_" for j, name in enumerate(results.names)}
    names = "|".join(map(re.escape, sorted(aliases, key=len, reverse=True)))
    pattern = rf"(?<![\w.])`?({names})`?(?![\w(\[])"
    program = Program(prepare(re.sub(pattern, lambda match: aliases[match[1]], text)))
    if stray := [name for name in program.names if name not in aliases.values()]:
        raise ValueError(unknown("parameter", stray[0], results.names))
    refuse_untestable(results, np.isin(list(aliases.values()), program.names))
    value, partials = program.run(
        dict(zip(aliases.values(), results.params, strict=True)), program.names
    )
    return float(value), np.array([float(partials.get(alias, 0.0)) for alias in aliases.values()])


def compare(larger: "Fitted", smaller: "Fitted") -> contrast.ContrastResults:
    """Test a restricted fit against a larger one, under the larger one's loss."""
    mine, theirs = larger.model.dataset, smaller.model.dataset
    if type(larger.model) is not type(smaller.model):
        raise TypeError("Both fits must come from the same kind of model.")
    if not (np.array_equal(mine.y, theirs.y) and np.array_equal(mine.weights, theirs.weights)):  # type: ignore[arg-type]
        raise ValueError(
            "Both fits must use the same response, rows and weights, but have "
            f"{len(mine.y)} and {len(theirs.y)} rows that differ in these."
        )
    if lost := [
        name
        for name, kept in zip(larger.names, larger.selected, strict=True)
        if not kept and name not in smaller.names
    ]:
        refuse_untestable(larger, np.isin(larger.names, lost))
    with np.errstate(all="ignore"):
        fits = [larger.fit, under_loss_of(larger.fit, smaller.fit)]
        full, reduced = (replace(f, solution=solve(f.used, f.loss, f.beta, f.free)) for f in fits)
        free = [results.covariance.estimated for results in (larger, smaller)]
        statistic, df, df_resid = nested_test(full, free[0], reduced, free[1], larger.kind)
    return contrast.ContrastResults(F=statistic, df_num=df, df_denom=df_resid)
