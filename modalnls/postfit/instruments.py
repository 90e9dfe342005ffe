"""How strong the instruments are, whether they agree, and whether they were needed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import special

from modalnls._typing import Floats
from modalnls.core.algebra import solve_gram
from modalnls.core.fit import Fit
from modalnls.core.instruments.moments import Moments, within
from modalnls.exceptions import ModalNLSWarning, WeakInstrumentWarning, listing
from modalnls.inference.checks import score_test
from modalnls.inference.clusters import Clusters
from modalnls.inference.covariances import CovarianceType
from modalnls.inference.equations import Equations
from modalnls.inference.sandwich import inverse_bread
from modalnls.postfit.record import Record

#: Staiger and Stock's rule.
WEAK = 10.0


class ChiSquaredTest(NamedTuple):
    """A chi-squared statistic, with its degrees of freedom and p-value."""

    statistic: float
    df: int
    pvalue: float


class InstrumentTests(NamedTuple):
    """The tests of a fit with instruments.

    Attributes
    ----------
    first_stage_f : dict
        Each endogenous column's F. With several columns it is Sanderson and Windmeijer's (2016).
    exogeneity_pvalue : float
        For all of them being exogenous.
    overidentification : ChiSquaredTest or None
        Hansen's test, with `statistic`, `df` and `pvalue`; None when exactly identified.
    exogeneity : ChiSquaredTest
        The test that gives `exogeneity_pvalue`.
    """

    first_stage_f: dict[str, float]
    exogeneity_pvalue: float
    overidentification: ChiSquaredTest | None
    exogeneity: ChiSquaredTest


def moment_test(fit: Fit, columns: Floats, kind: CovarianceType, corrected: bool) -> ChiSquaredTest:
    """Test that the scores are unrelated to what the fit's equations leave of these columns."""
    equations = Equations.of(fit, fit.free[~fit.on_bound()[fit.free]])
    statistic, df = score_test(equations, fit.padded(columns), kind, corrected)
    return ChiSquaredTest(statistic, df, float(special.chdtrc(df, statistic)) if df else np.nan)


def moments_of(fit: Fit) -> Moments:
    """Return the moments of a fit with instruments."""
    assert fit.moments is not None
    return fit.moments


def _endogenous(moments: Moments) -> Floats:
    problem, scale = moments.exogenous, moments.scale
    columns = problem.rows.columns()[:, moments.instruments.endogenous]
    return within(problem, columns, moments.terms.weight * scale**2) * scale[:, None]


def first_stage_f(record: Record) -> dict[str, float]:
    """Regress each endogenous column, less its 2SLS fit on the others, on the instruments.

    The rows have the fit's weights, and the test has its covariance type.
    """
    fit, kind = record.fit, record.options.cov_type
    moments = moments_of(fit)
    weight, columns, basis = moments.terms.weight, _endogenous(moments), np.hstack(moments.bases)
    slopes = basis.T @ (weight[:, None] * columns)
    own, residuals = slopes[(count := moments.bases[0].shape[1]) :], columns - basis @ slopes
    plain, size = Equations.of(fit, fit.free[:0]), basis.shape[1]
    plain = replace(
        plain.along(fit.padded(basis)),
        curvature=plain.weight,
        ridge=np.zeros((size, size)),
        classical_df=max(len(basis) - size - fit.problem.g.absorbed_df, 1),
    )
    found = {}
    for j, column in enumerate(moments.instruments.endogenous):
        others = np.delete(own, j, axis=1)
        mix = np.insert(-solve_gram(others.T @ others, others.T @ own[:, j]), j, 1.0)
        equations = replace(plain, psi=fit.padded(weight * (residuals @ mix)))
        inverse = inverse_bread(kind.corrected(equations))[count:]
        wald = own @ mix @ solve_gram(inverse @ kind.variance(equations)[0] @ inverse.T, own @ mix)
        found[record.data.columns[column]] = float(wald / max(len(own) - others.shape[1], 1))
    return found


def instrument_tests(record: Record) -> InstrumentTests:
    """Hansen's test is that of the spare moments. That of exogeneity adds them to the plain fit."""
    fit, kind = record.fit, record.options.cov_type
    moments = moments_of(fit)
    # As elsewhere, Hansen's test has no small-sample factor, unless effects are absorbed.
    absorbed = record.data.absorbed is not None
    bare = replace(kind, use_correction=False) if isinstance(kind, Clusters) else kind
    spare = moment_test(fit, np.hstack(moments.bases), bare, absorbed)
    problem = replace(fit.problem, rows=replace(fit.problem.rows, instruments=None))
    plain = replace(fit, problem=problem, spread=None).solved(fit.beta, fit.free, tolerance=1e-6)
    exogeneity = moment_test(plain, moments.projected(_endogenous(moments)), kind, absorbed)
    return InstrumentTests(
        first_stage_f(record), exogeneity.pvalue, spare if spare.df else None, exogeneity
    )


def instrument_findings(record: Record) -> Iterator[ModalNLSWarning]:
    """Name the columns whose instruments are weak."""
    strengths = first_stage_f(record) if record.data.instruments else {}
    if weak := [f"{name} (F = {f:.1f})" for name, f in strengths.items() if not f >= WEAK]:
        interval = (
            "Its interval and p-value are Anderson and Rubin's, which still hold."
            if len(strengths) == 1
            else 'Its usual interval does not hold; use conf_int(method="anderson-rubin").'
        )
        yield WeakInstrumentWarning(
            f"The instruments are weak for {listing(weak)}. With a first-stage F below {WEAK:g}, "
            f"the estimate is biased towards the uninstrumented one. {interval}"
        )
