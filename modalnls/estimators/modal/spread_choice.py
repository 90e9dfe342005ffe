"""Choosing the spread's terms, one at a time, by a robust likelihood with a price for each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from scipy import special

from modalnls._typing import Floats, Indices
from modalnls.core.algebra import invert
from modalnls.estimators.modal.anchor import LOOSE, ROUGHLY, Anchor, Errors, evidence
from modalnls.estimators.modal.spread import FIT, Spread
from modalnls.estimators.scale import OUTLIER_CUTOFF, scale_scores
from modalnls.estimators.start import least_absolute

# The terms are chosen on at most this many rows, and need this many degrees of freedom each.
_MOST_ROWS, _FEWEST_DF = 3000, 8
_MOST_TERMS = 3
# The number of the term that is a plain power of the fit.
_POWER = 0
# With fewer degrees of freedom, the residuals of an unweighted fit can hide that power.
_FEW_DF = 64
# A term is fitted if its score statistic reaches this share of its price, and refitted if its
# likelihood ratio does.
_NEAR_MISS = 0.5


def power_price(n: int) -> float:
    """What the usual term, a power of the fit, costs on the chi-squared scale."""
    return 1.5 + float(np.log(n))


def choose_spread(
    anchor: Anchor, factors: Sequence[Indices] | None, forced: bool, along_fit: bool = True
) -> Anchor:
    """Drop the terms that no longer pay, and add those that do.

    `factors` lists each factor's columns; None admits only a power of the fit. If `forced`, the
    spread follows the fit whatever the evidence; without `along_fit`, it never does.
    """
    problem, most = anchor.problem, max(_MOST_ROWS, 12 * len(anchor.free))
    if anchor.scale <= 2 * problem.rows.resolution or not np.isfinite(anchor.fitted).all():
        return anchor if anchor.spread is None else anchor.with_spread(None)
    found = few = anchor if len(problem) <= most else anchor.on(problem.thinned(most))
    search = _Search(few, factors, along_fit or forced)
    if few.spread is not None and not forced:
        found = search.pruned(few)
    while larger := search.extended(found, forced and found.spread is None):
        found = larger
    if found is few:
        return anchor
    return found if few is anchor else anchor.with_spread(found.spread, found.scale)


def _candidates(X: Floats, fitted: Floats, factors: Sequence[Indices] | None) -> Spread:
    """List the features: forms of the fit, each column and its size or logarithm, and factors."""
    sizes = np.abs(fitted)
    # Over a narrow range a power is an exponential with an exponent that nobody could read.
    wide = abs(np.sign(fitted).sum()) == len(fitted) and sizes.max() > 1.5 * sizes.min()
    listed = [(FIT, 0.0, _POWER)] * bool(wide)
    if factors is not None:
        if np.ptp(fitted) > 1e-9 * sizes.max():
            listed += [(FIT, np.nan, 1), (FIT, 0.2, 2), (FIT, 1.0, 3)]
        low, high = X.min(axis=0), X.max(axis=0)
        varies = np.minimum((low < X).sum(axis=0), (high > X).sum(axis=0)) >= _FEWEST_DF
        forms = (np.nan, varies), (0.0, (low > 0) & (high > 1.5 * low)), (1.0, low * high < 0)
        for form, (offset, suits) in enumerate(forms):
            listed += [
                (j, offset, 4 * j + 4 + form) for j in np.flatnonzero(varies & suits).tolist()
            ]
        for columns in factors:
            listed += [(j, np.nan, 4 * columns[0] + 7) for j in columns] * int(
                varies[columns].all()
            )
    return Spread.of(listed)


class _Search:
    """The candidate terms for the rows of one fit."""

    def __init__(self, anchor: Anchor, factors: Sequence[Indices] | None, along_fit: bool) -> None:
        self.X, self.n = anchor.problem.rows.columns(), len(anchor.problem)
        columns = self.X[:, : self.X.shape[1] - anchor.problem.g.label_columns]
        listed = _candidates(columns, anchor.fitted, factors)
        self.candidates = listed if along_fit else listed.take(listed.sources != FIT)
        self.multiplicity = 2 * np.log(max(len(set(self.candidates.terms.tolist())), 8))

    def price(self, spread: Spread, term: int) -> float:
        """Return what a term costs: log n for each feature, and 2 log p for the search."""
        if term == _POWER:
            return power_price(self.n)
        return float(np.log(self.n) * (spread.terms == term).sum() + self.multiplicity)

    def pruned(self, anchor: Anchor) -> Anchor:
        """Drop the weakest term while it does not pay."""
        assert anchor.spread is not None
        first = current = self._estimated(anchor, anchor.spread)
        while (spread := current.spread) is not None:
            trials = []
            for term in np.unique(spread.terms).tolist():
                smaller = self._estimated(anchor, spread.take(spread.terms != term))
                statistic = _on_residuals_of(anchor, current, smaller)
                trials.append((statistic - self.price(spread, term), smaller))
            excess, smaller = min(trials, key=lambda trial: trial[0])
            if excess > 0:
                break
            current = smaller
        return anchor if current is first else current.settled(ROUGHLY)

    def extended(self, anchor: Anchor, forced: bool) -> Anchor | None:
        """Return the fit with one further term, if one pays when each side has its own fit."""
        current, df = anchor.spread or Spread.of([]), anchor.studentized.df.sum()
        if len(set(current.terms)) >= min(_MOST_TERMS, df // _FEWEST_DF) and not forced:
            return None
        for larger, price in self._proposals(anchor, current, forced):
            larger, smaller = larger.settled(ROUGHLY), anchor.settled(ROUGHLY)
            z = larger.errors.z
            # Rows can be rejected to suit the scale and the new term too, not only the curve.
            parameters = len(anchor.free) + 2
            statistic = 2 * evidence(larger.errors, smaller.errors, smaller.counts, parameters)
            if forced or statistic > price * _heavy_tails(z, larger) * _serial(z, larger.fitted):
                return larger
        return None

    def _proposals(
        self, anchor: Anchor, current: Spread, forced: bool
    ) -> Iterator[tuple[Anchor, float]]:
        candidates = self.candidates
        if anchor.spread is None and _POWER in candidates.terms and anchor.counts.sum() < _FEW_DF:
            power = replace(candidates.take(np.arange(1)), coefficients=np.ones(1))
            power = power.placed(raw := power.raw(self.X, anchor.fitted)).centred(raw)
            weighed = anchor.with_spread(power).problem
            beta = least_absolute(weighed, anchor.beta, anchor.free, 8)
            yield Anchor.at(weighed, beta, anchor.free, power, LOOSE), power_price(self.n)
        along_fit = candidates.sources == FIT
        if forced or len(current.terms):
            taken = np.isin(candidates.terms, current.terms) | along_fit & (FIT in current.sources)
            candidates = candidates.take(along_fit if forced else ~taken)
        trials = []
        for term in self._promising(anchor, candidates, forced):
            larger = self._estimated(anchor, current.joined(term))
            trials.append(
                (_on_residuals_of(anchor, larger, anchor), self.price(term, term.terms[0]), larger)
            )
        if trials:
            statistic, price, larger = max(trials, key=lambda trial: trial[0] - trial[1])
            if forced or statistic > _NEAR_MISS * price:
                yield larger, price

    def _promising(self, anchor: Anchor, candidates: Spread, forced: bool) -> Iterator[Spread]:
        """Yield the few terms with the best score statistics, each with a start."""
        if not len(candidates.terms):
            return
        candidates = candidates.placed(raw := candidates.raw(self.X, anchor.fitted))
        z, df = anchor.errors.z, anchor.studentized.df
        scores, features = np.minimum(z * z, 6.0), candidates.features(raw)
        scores -= df @ scores / df.sum()
        features -= (features @ df / df.sum())[:, None]
        variances = features**2 @ df * (df @ scores**2 / df.sum())
        statistics = (features @ (df * scores)) ** 2 / variances
        statistics[~np.isfinite(statistics)] = 0.0
        terms, places = np.unique(candidates.terms, return_inverse=True)
        prices = np.log(self.n) * np.bincount(places) + self.multiplicity * (terms != _POWER)
        ratios = np.bincount(places, statistics) / prices
        for place in np.argsort(-ratios)[:3].tolist():
            if forced or ratios[place] > _NEAR_MISS:
                slopes, one_sided = _shared_slopes(features[places == place][:, df > 0], z[df > 0])
                if forced or not one_sided:
                    slopes = np.clip(slopes, 0, 1) if terms[place] == _POWER else slopes
                    yield replace(candidates.take(places == place), coefficients=slopes)

    def _estimated(self, anchor: Anchor, spread: Spread) -> Anchor:
        """Return the anchor with this spread fitted to its residuals as they are."""
        raw, df = spread.raw(self.X, anchor.fitted), anchor.studentized.df
        spread, scale = spread.centred(raw).estimated(raw, anchor.undivided, df, anchor.scale, 0.03)
        return anchor.with_spread(spread if len(spread.terms) else None, scale)


def _on_residuals_of(anchor: Anchor, larger: Anchor, smaller: Anchor) -> float:
    """Return the likelihood-ratio statistic of two spreads, with no refit."""
    roots = anchor.problem.rows.root_weights
    deviations = (fit.scale * roots / fit.problem.precision for fit in (larger, smaller))
    first, second = (Errors(anchor.undivided / deviation, deviation) for deviation in deviations)
    ratio = evidence(first, second, anchor.studentized.df, len(anchor.free))
    return 2 * ratio / _heavy_tails(first.z, anchor)


def _shared_slopes(features: Floats, z: Floats) -> tuple[Floats, bool]:
    """Regress log|z| on the features above the fit and below it; return what both sides show.

    A spread widens both sides. The second result says that only one widens, as with a misfit.
    """
    design = np.column_stack([features.T, np.ones(len(z))])
    sizes, slopes, variance = np.log(np.clip(np.abs(z), 0.1, 1e3)), [], np.zeros(len(features))
    for side in (z > 0, z < 0):
        inverse = invert(design[side].T @ design[side])
        slopes.append((inverse @ (sizes[side] @ design[side]))[:-1])
        variance += inverse.diagonal()[:-1]
    shared, gaps = np.sort([*slopes, 0 * variance], axis=0)[1], np.abs(slopes[0] - slopes[1])
    signs = np.sign(z[np.abs(z) > OUTLIER_CUTOFF])
    differ = (gaps**2 / variance).sum() > special.chdtri(len(gaps), 0.005)
    differ |= abs(signs.sum()) == len(signs) >= 5
    return shared, bool(differ and np.abs(shared).sum() < 0.5 * gaps.sum())


def _heavy_tails(z: Floats, anchor: Anchor) -> float:
    """Heavy tails inflate a spread's likelihood ratio by its score's variance over its slope."""
    (_, scores, slopes), df = scale_scores(z * z), anchor.studentized.df
    return float(np.clip(df @ scores**2 / max(float(df @ slopes), 1e-300), 1.0, 3.0))


def _serial(z: Floats, fitted: Floats) -> float:
    """Residuals that run along the curve are a misfit, and count as this many times fewer rows."""
    order = np.argsort(fitted)
    # Among tied fits the order would be the table's.
    if np.mean(np.diff(fitted[order]) > 1e-9 * np.ptp(fitted)) < 0.8:
        return 1.0
    z = np.clip(z[order], -2, 2)
    correlation = np.clip(z[1:] @ z[:-1] / (z @ z), 0, 0.95)
    return float((1 + correlation) / (1 - correlation))
