"""Choosing the support: a criterion along the path, then one term at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np
from scipy import special

from modalnls._typing import Floats, Indices
from modalnls.estimation.algebra import invert, solve_gram
from modalnls.estimation.bandwidth import corrected_residuals
from modalnls.estimation.methods import Tuned
from modalnls.estimation.moments import Moments
from modalnls.estimation.path import Path
from modalnls.estimation.sample import MANY_ROWS, Sample
from modalnls.estimation.solver import LOOSE, Solution, solve
from modalnls.estimation.terms import Support, Terms

# A term's own variance replaces the pooled one where they differ by this many standard errors.
_OWN_VARIANCE_Z = 2.5
_LARGEST_SHARE = 0.05
# Refits are spared where the quadratic forecast misses the price by this factor.
_SAFETY = 4.0
# A term is tried if its forecast reaches this share of its price: on few rows, and on many.
_NEAR_MISS = 0.35, 0.6
_MOST_ADDITIONS_TRIED = 4
# Selection may move an effect in focus by this many standard errors, which costs 1% of coverage.
_LARGEST_MOVE = 0.3


class Dependence(Protocol):
    """Correlation between rows, as the covariance type describes it."""

    @property
    def df(self) -> float:
        """The degrees of freedom of `meat`."""

    def meat(self, scores: Floats) -> Floats:
        """Return the covariance of the column sums of `scores`."""


def prices(criterion: str, n: int, terms: Terms, wide: bool = False) -> Floats:
    """What each term costs, on the chi-squared scale."""
    if criterion == "aic":
        return np.asarray(terms.widths * 2.0)
    if criterion == "bic" or terms.rivalry is not None:
        return np.log(n) * terms.widths + np.array(0 if criterion == "bic" else terms.rivalry)
    single = np.log(n) + np.log(terms.widths.sum()) * (2 if wide else 1)
    # A factor must be as significant as a lone column. At that price for each of its columns, it
    # could be dropped with a p-value of 1e-50.
    return np.where(
        terms.widths > 1, special.chdtri(terms.widths, special.chdtrc(1, single)), single
    )


def calibration(fit: Tuned) -> float:
    """mean psi' / mean psi**2, which puts twice the loss on the chi-squared scale."""
    sample = fit.used
    terms = fit.loss.terms(corrected_residuals(sample, fit.loss, fit.beta, fit.free))
    curvature = max(terms.curvature.sum(), 0.05 * terms.weight.sum())
    # In an exact fit, the variance is that of rounding.
    floor = terms.weight.sum() * (0.5 * sample.resolution) ** 2
    return float(curvature / max(terms.psi @ terms.psi, floor, 1e-300))


@dataclass(frozen=True)
class Judge:
    """Scores supports by their unpenalized refits, under the pilot's loss and on its rows."""

    pilot: Tuned
    terms: Terms
    prices: Floats
    dependence: Dependence | None = None
    stand_in: Sample | None = None
    _refits: dict[Support, Solution] = field(default_factory=dict, repr=False)

    @cached_property
    def factor(self) -> float:
        """The pilot's `calibration`, which is held fixed."""
        return calibration(self.pilot)

    def _price(self, support: Support) -> float:
        return float(self.prices[list(support)].sum())

    def refit(self, support: Support, start: Floats) -> Solution:
        """Fit the support without a penalty."""
        if support not in self._refits:
            free = self.terms.free(support)
            beta = np.zeros_like(start)
            beta[free] = start[free]
            sample = self.pilot.used if self.stand_in is None else self.stand_in
            loss = self.pilot.loss
            self._refits[support] = solve(
                sample, loss, beta, free, tolerance=LOOSE, max_iterations=200, warm=True
            )
        return self._refits[support]

    def _refit_again(self, support: Support, start: Floats) -> Solution:
        """Refit from a good start; the path's may have been shrunk out of the kernel's reach."""
        earlier = self._refits.pop(support, None)
        if earlier is not None and earlier.loss < self.refit(support, start).loss:
            self._refits[support] = earlier
        return self.refit(support, start)

    def criterion(self, support: Support, start: Floats) -> float:
        """Return the information criterion of the support's refit."""
        fit = 2 * self.factor * self.refit(support, start).loss
        return fit + self._price(support)

    def along(self, path: Path) -> tuple[float, Support, Floats]:
        """Return the best alpha, with its support and refit."""
        judge = self
        if path.rough_rows is not self.pilot.used:
            judge = replace(self, stand_in=path.rough_rows, _refits={})
            vars(judge)["factor"] = self.factor
        best: tuple[float, float, Support, Floats] | None = None
        for alpha, solution in path:
            support = self.terms.closed(self.terms.nonzero(solution.beta))
            value = judge.criterion(support, solution.beta)
            if best is None or value < best[0]:
                best = value, alpha, support, judge.refit(support, solution.beta).beta
            # Not even dropping every remaining term for free could make up for this misfit.
            if value - self._price(support) > best[0] or judge._is_settled(support):
                break
        assert best is not None
        return best[1:]

    def _is_settled(self, support: Support) -> bool:
        """Say whether every term is so clearly needed that no larger alpha can do better."""
        free, fit = self.terms.free(support), self._refits[support]
        return bool((self._wald_worth(fit, free)[list(support)] > _SAFETY).all())

    def _wald_worth(self, fit: Solution, free: Indices) -> Floats:
        """Each term's squared t-values, over its price."""
        squares = np.zeros(len(fit.beta))
        squares[free] = fit.beta[free] ** 2 / invert(fit.expansion.gram).diagonal()
        return self.terms.totals(np.nan_to_num(squares)) * self.factor / self.prices

    def stepwise(self, support: Support, beta: Floats) -> tuple[Support, Floats]:
        """Drop or add one term at a time, each judged by its own variance."""
        seen = {support}
        while True:
            fit = self.refit(support, beta)
            move = next((to for to in self._moves(support, fit) if to not in seen), None)
            if move is None:
                return support, fit.beta
            support, beta = move, fit.beta
            seen.add(move)

    def with_confounders(self, support: Support, beta: Floats) -> tuple[Support, Floats]:
        """Put terms back until each effect in focus is close to the pilot's.

        This is the change-in-estimate rule (Greenland 1989). It catches controls that matter
        together, though none is significant in either equation.
        """
        pilot, focus = self.pilot, np.array(self.terms.focus)
        places = np.searchsorted(pilot.free, focus)
        factors = self._own_factors(pilot.beta, pilot.free, list(places[:, None]))
        errors = np.sqrt(invert(pilot.solution.expansion.gram).diagonal()[places] / factors)
        while rest := sorted(self.terms.within(pilot.free) - support):
            gaps = (beta - pilot.beta)[focus] / errors
            if not np.abs(gaps).max() > _LARGEST_MOVE:
                break
            given = self.terms.free(support)
            moves = Moments.at(pilot, self.terms, given, beta).forecast()[1]
            after = gaps[:, None] + moves[np.searchsorted(given, focus)][:, rest] / errors[:, None]
            support = self.terms.closed(support | {rest[int((after**2).sum(axis=0).argmin())]})
            self._refit_again(support, beta)
            beta = self._refit_again(support, pilot.beta).beta
        return support, beta

    def _moves(self, support: Support, fit: Solution) -> Iterator[Support]:
        """Yield the supports that would be better, removals first."""
        yield from self._removals(support, fit)
        yield from self._additions(support, fit)

    def _removals(self, support: Support, fit: Solution) -> Iterator[Support]:
        removable = self.terms.removable(support)
        if not removable:
            return
        free = self.terms.free(support)
        inverse = invert(fit.expansion.gram)
        groups = [np.searchsorted(free, self.terms.columns[term]) for term in removable]
        factors = self._own_factors(fit.beta, free, groups)
        forecasts = []
        for term, group, factor in zip(removable, groups, factors, strict=True):
            values = fit.beta[free[group]]
            pull = solve_gram(inverse[np.ix_(group, group)], values)
            worth = self._worth(factor * float(values @ pull), frozenset([term]))
            forecasts.append((worth, term, group, factor, pull))
        for worth, term, group, factor, pull in sorted(forecasts, key=lambda row: row[:2]):
            # Correlated terms take over at once, or the loss might reject the rows they explain.
            start = fit.beta.copy()
            start[free] -= inverse[:, group] @ pull
            start[free[group]] = 0.0
            if worth > _SAFETY:
                # The forecast has no ceiling, but a bounded loss does where few rows decide.
                if worth > _SAFETY**3 or not self.pilot.loss.has_newton:
                    return
                rise = self.pilot.loss.terms(self.pilot.used.residuals(start)).rho.sum() - fit.loss
                if self._worth(2 * factor * rise, frozenset([term])) > _SAFETY:
                    continue
            rise = self._refit_again(support - {term}, start).loss - fit.loss
            if self._worth(2 * factor * rise, frozenset([term])) < 1:
                yield support - {term}

    @cached_property
    def _pilot_worth(self) -> Floats:
        return self._wald_worth(self.pilot.solution, self.pilot.free)

    def _additions(self, support: Support, fit: Solution) -> Iterator[Support]:
        if len(support) == len(self.terms):
            return
        given = self.terms.free(support)
        scores = Moments.at(self.pilot, self.terms, given, fit.beta).forecast()[0]
        # A score is blind to rows that this fit rejects; the pilot may know the term they need.
        hints = np.where(self._pilot_worth > 0.5, self._pilot_worth, 0.0)
        hints[list(support)] = 0.0
        forecasts = np.maximum(scores * self.factor / self.prices, hints)
        for term in np.argsort(-forecasts)[:_MOST_ADDITIONS_TRIED].tolist():
            larger = self.terms.closed(support | {term})
            free, added = self.terms.free(larger), larger - support
            if (
                not forecasts[term] > _NEAR_MISS[len(self.pilot.used) > MANY_ROWS]
                or len(free) >= len(self.pilot.used) - 1
            ):
                return
            wider = self._refit_again(larger, fit.beta)
            if hints[term]:
                wider = self._refit_again(larger, self.pilot.beta)
            fall = 2 * (fit.loss - wider.loss)
            if self._worth(self.factor * fall, added) > _NEAR_MISS[0]:
                group = np.flatnonzero(~np.isin(free, given))
                factor = self._own_factors(wider.beta, free, [group])[0]
                if self._worth(factor * fall, added) > 1:
                    yield larger

    def _worth(self, statistic: float, terms: Support) -> float:
        """Return these terms' chi-squared statistic over their price, allowing for few clusters."""
        if self.dependence is not None and statistic > 0:
            width = self.terms.widths[list(terms)].sum()
            # The variance is averaged over the term's columns (Thomas and Rao 1987).
            tail = special.fdtrc(width, width * self.dependence.df, statistic / width)
            statistic = special.chdtri(width, max(tail, 1e-300))
        return float(statistic) / self._price(terms)

    def _own_factors(self, beta: Floats, free: Indices, groups: list[Indices]) -> list[float]:
        """Return `factor` for each group, from the rows that inform it."""
        sample = self.pilot.used
        residuals = sample.residuals(beta)
        weight = self.pilot.loss.terms(residuals).weight
        inverse = invert(sample.gram(beta, free, weight))
        whiten = [_inverse_root(inverse[np.ix_(group, group)]) for group in groups]
        influence = np.empty((len(sample), sum(map(len, groups))))
        mixing = np.hstack([inverse[:, g] @ root for g, root in zip(groups, whiten, strict=True)])
        leverage = np.empty(len(sample))
        for span, jacobian in sample.jacobians(beta, free):
            influence[span] = jacobian @ mixing
            leverage[span] = weight[span] * np.einsum("ij,ij->i", jacobian @ inverse, jacobian)
        terms = self.pilot.loss.terms(residuals / np.sqrt(np.maximum(1 - leverage, 0.01)))
        parts = np.split(influence, np.cumsum([len(group) for group in groups])[:-1], axis=1)
        if not terms.psi @ terms.psi > weight.sum() * sample.resolution**2:
            return [self.factor] * len(groups)
        if self.dependence is not None:
            return [self._dependent_factor(part, terms.psi, terms.curvature) for part in parts]
        return [self._own_factor(part, terms.psi, terms.curvature, weight) for part in parts]

    def _own_factor(
        self, influence: Floats, psi: Floats, curvature: Floats, weight: Floats
    ) -> float:
        """A term may rest on few rows, so its own variance counts only where it clearly differs."""
        share = np.einsum("ij,ij->i", influence, influence)
        # One outlier in a row with leverage is no sign of a noisy group.
        share = np.minimum(share / (share @ weight or 1.0), _LARGEST_SHARE)
        share /= share @ weight or 1.0
        squares = psi**2 / (psi @ psi) * weight.sum()
        slopes = curvature / max(curvature.sum() / weight.sum(), 0.05)
        ratio = (share @ squares) / max(share @ slopes, 0.3)
        # Its standard error if the errors were alike in all rows.
        noise = max(np.std(squares - slopes) * np.sqrt((share * weight) @ share), 1e-12)
        # Wilson and Hilferty's cube root makes a variance ratio nearly normal.
        z = 3 * (np.cbrt(ratio) - 1 + noise**2 / 9) / noise
        if not abs(z) > _OWN_VARIANCE_Z:
            return self.factor
        # A variance that happens to be tiny must not let a term in.
        ratio = max(ratio, (ratio + 4 * noise**2) / (1 + 4 * noise**2))
        return self.factor / float(ratio ** (1 - (_OWN_VARIANCE_Z / z) ** 4))

    def _dependent_factor(self, influence: Floats, psi: Floats, curvature: Floats) -> float:
        assert self.dependence is not None
        scores = np.zeros((len(self.pilot.kept), influence.shape[1]))
        scores[self.pilot.kept] = influence * psi[:, None]
        variance = np.trace(self.dependence.meat(scores))
        bread = np.einsum("ij,ij,i->", influence, influence, curvature)
        own = bread / variance if bread > 0 and variance > 0 else self.factor
        # A term that lies within one cluster has no clustered variance to speak of.
        return float(min(own, _SAFETY * self.factor))


def _inverse_root(matrix: Floats) -> Floats:
    """Return R with R' matrix R = I."""
    if len(matrix) == 1:
        return 1 / np.sqrt(np.maximum(matrix, 1e-300))
    sizes = np.sqrt(np.maximum(matrix.diagonal(), 1e-300))
    values, vectors = np.linalg.eigh(matrix / sizes / sizes[:, None])
    return vectors / np.sqrt(np.maximum(values, 1e-15)) / sizes[:, None]
