"""Fitting the single-index varying-coefficient model with the common solver and selection."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from modalnls._typing import Floats, Indices, Mask
from modalnls.estimation.algebra import invert
from modalnls.estimation.directions import Candidate, Scan
from modalnls.estimation.forward import grow
from modalnls.estimation.losses import Modal
from modalnls.estimation.methods import FINAL, PILOT, ROUGH, Start, Tuned
from modalnls.estimation.procedure import Estimate, Settings, select_tested
from modalnls.estimation.sample import Sample
from modalnls.estimation.scale import m_scale
from modalnls.estimation.screen import screen
from modalnls.estimation.selection import calibration, prices
from modalnls.estimation.solver import LOOSE, solve
from modalnls.estimation.start import least_absolute, search_rows
from modalnls.estimation.terms import Terms
from modalnls.exceptions import EstimationError
from modalnls.functions.index import linear, regress
from modalnls.functions.splines import DEGREE, VaryingCoefficients

# Knots for the first fit of smooth and of fast-changing functions, and the most that are tried.
_SMOOTH_KNOTS, _WIGGLY_KNOTS, _MOST_KNOTS = 2, 6, 10
_ROWS_PER_PARAMETER, _SCAN_ROWS = 3, 2000
# Under noise, one function in thirty scores this much.
_PROMISING = 4.0
# Residuals whose scan scores above this, and this share of the rows, still hold structure.
_LEFTOVER_SCORE, _LEFTOVER_SHARE = 40.0, 0.15
# The index must beat constant coefficients at this level, which allows for the search.
_INDEX_LEVEL = 1e-5
# Directions less correlated than this are different answers; within this criterion, as good.
_DISTINCT, _TIE = 0.9, 4.0


@dataclass(frozen=True)
class Structure:
    """Where x and z are in X, and the terms that their columns form."""

    index_columns: Indices
    varying_columns: Indices
    index_terms: Terms
    function_terms: Terms
    knots: int | None = None

    def terms(self, g: VaryingCoefficients) -> Terms:
        """Return the terms of g's parameters. The anchor's term is never dropped."""
        index, functions = self.index_terms, self.function_terms
        own = index.closed(index.within(np.array([g.anchor])))
        index, shift = index.without(own), len(index) - len(own)
        rivalry = 2 * np.log(len(self.index_columns))
        spans = [
            (g.first + k[:, None] * g.width + np.arange(g.width)).ravel() for k in functions.columns
        ]
        return Terms(
            g.size,
            (*index.names, *(f"g({name})" for name in functions.names)),
            (*(columns - (columns > g.anchor) for columns in index.columns), *spans),
            (*index.parents, *(tuple(shift + k for k in parents) for parents in functions.parents)),
            rivalry=(*(rivalry * index.widths).tolist(), *[0.0] * len(functions)),
        )


class IndexFit(NamedTuple):
    """An estimate, with the reasons there may be to doubt its direction."""

    estimate: Estimate
    doubts: tuple[str, ...] = ()


class _Trial(NamedTuple):
    """A rough fit from one candidate direction."""

    criterion: float
    g: VaryingCoefficients
    theta: Floats
    free: Indices


def spline_of(fit: Tuned) -> VaryingCoefficients:
    """Return a single-index fit's mean function."""
    assert isinstance(fit.sample.g, VaryingCoefficients)
    return fit.sample.g


def fit_index(sample: Sample, structure: Structure, start: Start, settings: Settings) -> IndexFit:
    """Search for the direction, fit and select, and search harder if the result is doubtful."""
    columns = len(structure.index_columns) + len(structure.varying_columns)
    suspects = screen(sample, columns, search_rows(columns))
    search = _Search(sample.subset(~suspects.rows).thinned(2 * search_rows(columns)), structure)
    given, start = start.exact, replace(start, exact=None, suspects=suspects)
    if len(structure.index_columns) == 1:
        trial = search.attempt(search.scan.candidate(np.ones(1)))
        return IndexFit(_complete(sample, trial, structure, start, settings))
    candidates = (
        search.scan.best() if given is None else [search.scan.candidate(given * search.g.spread)]
    )
    trials = search.attempt_all(candidates)
    result = _judge(_complete(sample, trials[0], structure, start, settings))
    if given is None and result.doubts:
        more = search.scan.best(thorough=True), _scan_residuals(result.estimate.fit)
        best = min((search.attempt_all(found)[0] for found in more), key=lambda t: t.criterion)
        if best.criterion < trials[0].criterion - _TIE:
            trials = [best, *trials]
            result = _judge(_complete(sample, best, structure, start, settings))
    rivals = [trial for trial in trials[1:] if trial.criterion < trials[0].criterion + _TIE]
    ambiguous = any(search.differ(trials[0], rival) for rival in rivals)
    return result._replace(doubts=result.doubts + ("ambiguous",) * ambiguous)


class _Search:
    """Rough robust fits from candidate directions, on the rows that are not suspect."""

    def __init__(self, sample: Sample, structure: Structure) -> None:
        self.sample, self.structure, self.X = sample, structure, sample.columns()
        x, z = self.X[:, structure.index_columns], self.X[:, structure.varying_columns]
        spread = np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), 1.0)
        masses = np.linalg.norm(z * sample.precision[:, None], axis=0)
        self.g = VaryingCoefficients(
            structure.index_columns,
            structure.varying_columns,
            x.mean(axis=0),
            spread,
            masses,
            0,
            np.arange(2.0),
        )
        flat, every = replace(sample, g=linear, X=z, rows=None), np.arange(z.shape[1])
        slopes = least_absolute(flat, linear.guesses(z, sample.y)[0], every, 8)
        residuals = flat.residuals(slopes)
        scale = m_scale(flat, residuals, len(every))
        self.scan = Scan(self.g.standardized(self.X), z, residuals / scale)
        errors = scale * np.sqrt(invert(flat.gram(slopes, every, np.ones(len(z)))).diagonal())
        # On the scan's scale, so that a large constant coefficient is in the model from the start.
        self.constant_scores = np.maximum((slopes / errors) ** 2 / 3 - 3, 0)

    def attempt_all(self, candidates: list[Candidate]) -> list[_Trial]:
        """Fit the candidates that could compete with the first, and return the best first."""
        strong = [c for c in candidates if c.score >= 0.4 * candidates[0].score]
        return sorted(map(self.attempt, strong), key=lambda trial: trial.criterion)

    def attempt(self, candidate: Candidate) -> _Trial:
        """Fit the functions that the scan saw, look again at what is left, and fit once more."""
        n, knots = len(self.sample), self.structure.knots
        if knots is None:
            knots = _WIGGLY_KNOTS if candidate.wiggly and n >= 100 else _SMOOTH_KNOTS
        g, theta = self.g.aimed(self.X, candidate.direction, knots)
        variables = (candidate.direction != 0) | (n >= 8 * len(candidate.direction))
        room = (n // _ROWS_PER_PARAMETER - int(variables.sum())) // g.width
        functions = self._promising(candidate.scores + self.constant_scores, variables[:0], room)
        for _ in range(3):
            sample = replace(self.sample, g=g)
            theta = least_absolute(sample, theta, g.positions(variables & False, functions), 3)
            theta = least_absolute(sample, theta, g.positions(variables, functions), 8)
            g, theta = g.rebuilt(self.X, theta, knots)
            sample, free = replace(self.sample, g=g), g.positions(variables, functions)
            scale = m_scale(sample, sample.residuals(theta), len(free))
            theta = solve(
                sample, Modal(1.5 * scale), theta, free, tolerance=0.5, max_iterations=8
            ).beta
            residuals = sample.residuals(theta)
            scale = m_scale(sample, residuals, len(free))
            left = Scan(self.scan.x, self.X[:, g.varying_columns], residuals / scale)
            before, functions = (
                functions,
                self._promising(left.candidate(g.direction(theta)).scores, functions, room),
            )
            if (functions == before).all():
                break
        return _Trial(float(2 * n * np.log(scale) + len(free)), g, theta, free)

    def _promising(self, scores: Floats, functions: Mask, room: int) -> Mask:
        """Add the functions with the best scores, while there is room for them."""
        terms = self.structure.function_terms
        support, scores = terms.within(np.flatnonzero(functions)), terms.totals(scores)
        for term in np.argsort(-scores).tolist():
            wider = terms.closed(support | {term})
            good = (
                scores[term] > max(_PROMISING, 0.1 * scores.max())
                and len(terms.free(wider)) <= room
            )
            if good or not len(terms.free(support)):
                support = wider
        return np.isin(np.arange(terms.size), terms.free(support))

    def differ(self, first: _Trial, second: _Trial) -> bool:
        indexes = [trial.g.index(self.X, trial.theta) for trial in (first, second)]
        return bool(abs(np.asarray(np.corrcoef(indexes))[0, 1]) < _DISTINCT)


def _complete(
    sample: Sample, trial: _Trial, structure: Structure, start: Start, settings: Settings
) -> Estimate:
    """Tune the loss, choose the knots, add the functions that pay, and then select as usual."""
    method, g, start = settings.method, trial.g, replace(start, hint=trial.theta)
    terms = structure.terms(g)
    support = terms.closed(terms.within(trial.free))
    free = np.arange(g.size) if settings.penalty is None else terms.free(support)
    if len(free) >= len(sample) - 1:
        raise EstimationError(
            f"Too few rows: {len(sample)} are left for {len(free)} parameters, splines included."
        )
    fit = method.pilot(replace(sample, g=g), start, free, g.size, ROUGH)
    for _ in range(3):
        fit = _choose_knots(fit, structure.knots)
        sample, terms = replace(sample, g=fit.sample.g), structure.terms(spline_of(fit))
        fit = method.retune(sample, start, fit, fit.beta, terms.free(terms.within(fit.free)), ROUGH)
        if len(fit.free) == terms.size:
            break
        size = len(fit.free)
        fit = grow(
            sample, fit, terms, start, method, prices(_lenient(settings), len(sample), terms)
        )
        if len(fit.free) == size:
            break
    stage = FINAL if settings.penalty is None or not len(terms) else PILOT
    return select_tested(
        sample, method.retune(sample, start, fit, fit.beta, fit.free, stage), terms, start, settings
    )


def _lenient(settings: Settings) -> str:
    return "bic" if settings.criterion == "cv" else settings.criterion


def with_knots(fit: Tuned, knots: int, tolerance: float = LOOSE) -> Tuned:
    """Refit the same terms, under the same loss, with knots at the current index's quantiles."""
    before = spline_of(fit)
    g, theta = before.rebuilt(fit.used.columns(), fit.beta, knots)
    sample, free = replace(fit.sample, g=g), g.positions(*before.masks(fit.free))
    solution = solve(
        sample.subset(fit.kept),
        fit.loss,
        theta,
        free,
        tolerance=tolerance,
        max_iterations=50,
        warm=True,
    )
    return replace(fit, sample=sample, free=free, solution=solution)


def _choose_knots(fit: Tuned, given: int | None) -> Tuned:
    if given is not None:
        return with_knots(fit, given)
    g, n = spline_of(fit), len(fit.used)
    functions, factor = int(g.masks(fit.free)[1].sum()), calibration(fit)
    most = int(np.clip(n // _ROWS_PER_PARAMETER // max(functions, 1) - DEGREE - 1, 1, _MOST_KNOTS))
    tried: list[tuple[float, Tuned]] = []
    for knots in range(1, most + 1):
        trial = with_knots(fit, knots, 0.2)
        tried.append((2 * factor * trial.solution.loss + np.log(n) * len(trial.free), trial))
        # A symmetric function gains from every second knot only, so two misses prove nothing.
        if (
            len(tried) - int(np.argmin([value for value, _ in tried])) > 3
            and knots >= len(g.breaks) - 2
        ):
            break
    return min(tried, key=lambda pair: pair[0])[1]


def _scan_residuals(fit: Tuned) -> list[Candidate]:
    trusted = fit.kept if fit.suspects is None else ~fit.suspects.rows
    g, rows = spline_of(fit), fit.sample.subset(trusted).thinned(_SCAN_ROWS)
    X, residuals = rows.columns(), rows.residuals(fit.beta) / max(fit.scale, rows.resolution)
    return Scan(g.standardized(X), X[:, g.varying_columns], residuals).best()


def _judge(estimate: Estimate) -> IndexFit:
    """Compare with constant coefficients, and look for structure along other directions."""
    fit, g = estimate.fit, spline_of(estimate.fit)
    functions, rows = g.masks(fit.free)[1], fit.used
    z = rows.columns()[:, g.varying_columns[functions]]
    root = np.sqrt(fit.loss.terms(rows.residuals(fit.beta)).weight) * rows.precision
    slopes = regress(z * root[:, None], np.nan_to_num(rows.fitted(fit.beta)) * root)
    flat = solve(
        replace(rows, g=linear, X=z, rows=None),
        fit.loss,
        slopes,
        np.arange(len(slopes)),
        tolerance=LOOSE,
    )
    gain = 2 * (flat.loss - fit.loss.terms(rows.residuals(fit.beta)).rho.sum()) * calibration(fit)
    # Searching the directions fits more noise than as many linear parameters would.
    df = 3 * g.first + int(functions.sum()) * (g.width - 1)
    exact = fit.scale <= rows.resolution
    score = 0.0 if exact else _scan_residuals(fit)[0].score
    leftover = score > max(_LEFTOVER_SCORE, _LEFTOVER_SHARE * min(len(rows), _SCAN_ROWS))
    doubts = {"no index": gain < special.chdtri(df, _INDEX_LEVEL), "leftover": leftover}
    return IndexFit(estimate, tuple(doubt for doubt, holds in doubts.items() if holds))
