"""The allowance for selection: what the dropped terms could do to the kept coefficients.

With B the regression of the dropped columns on the kept ones, and gamma the one-step estimate of
their coefficients, the expected square of the omitted-variable bias is

    Delta = B (V_gamma + gamma gamma') B'
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.algebra import finite, invert, marked, solve_gram
from modalnls.core.fit import Fit
from modalnls.core.terms import Terms
from modalnls.estimators.procedure import Procedure
from modalnls.inference.covariances import CovarianceType
from modalnls.inference.equations import Equations
from modalnls.inference.sandwich import Covariance
from modalnls.selection.scores import PartialScores

# All dropped terms count if there are this many rows for each parameter.
_ROWS_PER_PARAMETER = 2.5
# A term is widened if Delta exceeds the first of these shares of its variance. The later ones bring
# in its neighbours, where widening it alone would widen the bands more than widening all.
_SHARES = (1.0, 0.5, 0.2, 0.05, 0.0)
# An effect in focus was promised an interval that holds, so it is widened from this share on.
_FOCUS_SHARE = 0.2
_MOST_NAMED = 5
# V_gamma takes a pass over the rows, which is spared if this many times its forecast widens
# nothing.
_MARGIN = 10.0


def with_allowance(
    plain: Covariance, fit: Fit, procedure: Procedure, intercepts: Mask
) -> Covariance:
    """Add Delta for the terms that the dropped ones could move by over their standard error."""
    terms, kept = procedure.terms_of(fit), plain.estimated
    if len(fit.free) == terms.size or not len(kept) or procedure.options.estimator.is_exact(fit):
        return plain
    if (omitted := _Omitted.of(fit, terms, kept)) is None:
        return plain
    if omitted.forecast(plain).max() < (_FOCUS_SHARE if terms.focus else 1):
        return plain
    shown = procedure.parameters(fit).shown
    constant = (kept >= shown) | np.isin(kept, np.flatnonzero(intercepts))
    constant |= omitted.constants() & (terms.owner[kept] < 0) & ~np.isin(kept, terms.focus)
    variances = (plain.root**2).sum(axis=1)
    variances[constant | plain.unidentified[kept] | plain.unseen[kept]] = np.inf
    variances[np.isin(kept, terms.focus)] *= _FOCUS_SHARE
    root = omitted.root(procedure.options.cov_type)
    ratios = finite((root**2).sum(axis=1) / variances)
    if not ratios.max() > 1:
        return plain
    largest = np.zeros(len(terms) + 1)
    np.maximum.at(largest, terms.owner[kept], ratios)
    ratios = np.where(terms.owner[kept] < 0, ratios, largest[terms.owner[kept]]) * ~constant
    gram = omitted.gram
    room = 2 * _size(_centred(root, gram, constant), gram) + _size(plain.root, gram) / len(kept)
    added = next((r for r in _masked(root, ratios, gram, constant) if _size(r, gram) <= room), root)
    return plain.widened(added, omitted.responsible(terms, np.where(ratios > 1, variances, np.inf)))


def _masked(root: Floats, ratios: Floats, gram: Floats, constant: Mask) -> Iterator[Floats]:
    for share in _SHARES:
        yield (masked := root * (ratios > share)[:, None])
        yield _centred(masked, gram, constant)


def _centred(root: Floats, gram: Floats, constant: Mask) -> Floats:
    """Let the constants keep the fit's level, as they would with the dropped columns centred."""
    root = root * ~constant[:, None]
    root[constant] = -solve_gram(gram[np.ix_(constant, constant)], gram[constant] @ root)
    return root


def _size(root: Floats, gram: Floats) -> float:
    """Sum over the rows the variance that this root gives their fitted values."""
    return float(np.vdot(root, gram @ root))


@dataclass(frozen=True)
class _Omitted:
    """The `dropped` parameters' regression on the `kept` ones.

    `gram` is the kept ones' Gram matrix. `inverse` inverts the loss's curvature in what they leave
    of the dropped ones, and `step` is gamma.
    """

    fit: Fit
    kept: Indices
    dropped: Indices
    gram: Floats
    regression: Floats
    inverse: Floats
    step: Floats

    @classmethod
    def of(cls, fit: Fit, terms: Terms, kept: Indices) -> "_Omitted | None":
        if not len(dropped := _candidates(fit, terms, kept)):
            return None
        every, k = np.concatenate([kept, dropped]), len(kept)
        order, back = np.sort(every), np.argsort(np.argsort(every))
        expansion, rows = fit.objective.expand(fit.beta, order), fit.terms
        gram, score = expansion.gram[back][:, back], expansion.score[back]
        if not np.isfinite(expansion.loss):
            return None
        regression = solve_gram(gram[:k, :k], gram[:k, k:])
        # Directions that the kept columns span, or that repeat each other, cannot be put back.
        sizes = np.sqrt(np.maximum(gram.diagonal()[k:], 1e-300))
        left = (gram[k:, k:] - gram[k:, :k] @ regression) / sizes / sizes[:, None]
        values, vectors = np.linalg.eigh(left)
        half = vectors[:, values > 1e-10] / np.sqrt(values[values > 1e-10]) / sizes[:, None]
        inverse = half @ half.T / max(rows.curvature.sum() / rows.weight.sum(), 0.05)
        step = inverse @ (score[k:] - score[:k] @ regression)
        return cls(fit, kept, dropped, gram[:k, :k], regression, inverse, step)

    def forecast(self, plain: Covariance) -> Floats:
        """Bound Delta over each variance, from what it would be with errors that are all alike."""
        spread = np.einsum("ij,ij->i", self.regression @ self.inverse, self.regression)
        moves = (self.regression @ self.step) ** 2 / (plain.root**2).sum(axis=1)
        return np.asarray(_MARGIN * spread / invert(self.gram).diagonal() + moves)

    def root(self, kind: CovarianceType) -> Floats:
        """Return a root of Delta, with V_gamma from this type of covariance."""
        fit, k = self.fit, len(self.kept)
        every, mix = np.r_[self.kept, self.dropped], self.inverse @ self.regression.T
        mix = np.vstack([-self.regression @ mix, mix])[np.argsort(every)]
        moves = np.vstack([J @ mix for _, J in fit.problem.jacobians(fit.beta, np.sort(every))])
        # In the kept parameters' units the variances could differ by more than a float's digits.
        units = np.maximum(np.sqrt(self.gram.diagonal()), 1e-150)
        equations = kind.corrected(Equations.of(fit, self.kept))
        meat = kind.meat(equations.along(moves * units * fit.kept[:, None]))
        values, vectors = np.linalg.eigh(finite(meat))
        rank = min(k, len(self.dropped))
        half = (vectors * np.sqrt(np.maximum(values, 0)))[:, k - rank :] / units[:, None]
        return np.column_stack([half, self.regression @ self.step])

    def constants(self) -> Mask:
        """Mark the kept parameters that only shift g, or only multiply it."""
        fit, beta = self.fit, self.fit.beta.copy()
        beta[self.dropped] += self.step
        X = fit.used.thinned(200).rows.columns()
        value, jacobian = fit.problem.g.linearize(X, beta, self.kept)
        columns = (jacobian, jacobian / value[:, None])
        return np.any([np.ptp(c, axis=0) < 1e-6 * np.abs(c).max(axis=0) for c in columns], axis=0)

    def responsible(self, terms: Terms, variances: Floats) -> tuple[str, ...]:
        """Name the dropped terms that do most to the parameters with these finite variances."""
        rows, blame = self.fit.terms, np.zeros(terms.size)
        squares = self.step**2 + self.inverse.diagonal() * (rows.psi @ rows.psi / rows.weight.sum())
        blame[self.dropped] = (self.regression**2 / variances[:, None]).max(axis=0) * squares
        totals = terms.totals(blame)
        named = [t for t in np.argsort(-totals) if totals[t] >= 0.2 * totals.max()]
        rest = [f"{len(named) - _MOST_NAMED} others"] * (len(named) > _MOST_NAMED + 1)
        return (*(terms.names[t] for t in named[: _MOST_NAMED + (not rest)]), *rest)


def _candidates(fit: Fit, terms: Terms, kept: Indices) -> Indices:
    """List the dropped parameters; if they are too many, those that predict a kept one."""
    dropped, n = np.flatnonzero(~marked(fit.free, terms.size)), len(fit.used)
    room = max(int(n / _ROWS_PER_PARAMETER) - len(kept), (n - len(kept)) // 4)
    if len(dropped) <= room or (len(dropped) < 10 and terms.size < n - 1):
        return dropped
    scores = PartialScores.at(fit, terms, kept, fit.beta, fit.solution.fitted)
    unexplained = invert(fit.used.gram(fit.beta, kept, fit.terms.weight)).diagonal()
    gains = (scores.explained**2 / unexplained[:, None]).max(axis=0) * scores.remaining
    statistics = n * np.log1p(gains[dropped])
    best = np.argsort(-statistics)[:room]
    return np.sort(dropped[best[statistics[best] > np.log(n) + np.log(len(dropped))]])
