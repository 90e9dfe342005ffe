"""Fitting the single-index varying-coefficient model with the common solver and selection."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.algebra import invert, marked
from modalnls.core.fit import Fit
from modalnls.core.losses import Modal
from modalnls.core.objective import Objective
from modalnls.core.problem import Problem
from modalnls.core.solver import LOOSE, solve
from modalnls.core.terms import Terms
from modalnls.estimators.base import FINAL, PILOT, ROUGH
from modalnls.estimators.descent import search_rows
from modalnls.estimators.parameters import ParameterMap
from modalnls.estimators.procedure import Estimate, Procedure
from modalnls.estimators.scale import m_scale
from modalnls.estimators.screen import screen
from modalnls.estimators.single_index.directions import Candidate, Scan
from modalnls.estimators.start import least_absolute
from modalnls.exceptions import EstimationError
from modalnls.functions.index import linear, regress
from modalnls.functions.splines import DEGREE, VaryingCoefficients
from modalnls.selection.criterion import dispersion, prices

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
# With fewer rows than this for each column, a wrong direction can leave no trace to doubt it by.
_ROWS_PER_COLUMN = 8


@dataclass(frozen=True)
class Structure:
    """Where x and z are in X, and the terms that their columns form."""

    index_columns: Indices
    varying_columns: Indices
    index_terms: Terms
    function_terms: Terms

    def terms(self, g: VaryingCoefficients) -> Terms:
        """Return the terms of g's parameters. The anchor's term is never dropped."""
        index, functions = self.index_terms, self.function_terms
        own = index.closed(index.within(np.array([g.anchor])))
        index, shift = index.without(own), len(index) - len(own)
        multiplicity = 2 * np.log(len(self.index_columns))
        spans = [
            (g.first + k[:, None] * g.width + np.arange(g.width)).ravel() for k in functions.columns
        ]
        return Terms(
            g.size,
            (*index.names, *(f"g({name})" for name in functions.names)),
            (*(columns - (columns > g.anchor) for columns in index.columns), *spans),
            (*index.parents, *(tuple(shift + k for k in parents) for parents in functions.parents)),
            multiplicity=(*(multiplicity * index.widths).tolist(), *[0.0] * len(functions)),
        )


@dataclass(frozen=True)
class IndexMap(ParameterMap):
    """Reports the index's direction, with length 1 in the columns' own units."""

    g: VaryingCoefficients

    def values(self, beta: Floats, like: Floats | None = None) -> Floats:
        direction = self.g.in_users_units(beta)[0]
        flipped = like is not None and (direction * self.g.deviations**2) @ like < 0
        return 0.0 - direction if flipped else direction

    def changes(self, beta: Floats, steps: Floats) -> Floats:
        return self.g.beta_jacobian(beta) @ steps[: self.g.first]

    def touched(self, marked: Mask) -> Mask:
        return np.full(self.size, marked[: self.g.first].any())

    @property
    def shown(self) -> int:
        return self.g.first

    def selected(self, fit: Fit) -> Mask:
        return np.concatenate(self.g.masks(fit.free))

    def fixed(self, fit: Fit) -> dict[str, Mask]:
        kept = self.g.masks(fit.free)[0]
        return {"is the only index variable, so its coefficient is 1": kept & (kept.sum() == 1)}


class _Trial(NamedTuple):
    """A rough fit from one candidate direction."""

    criterion: float
    g: VaryingCoefficients
    theta: Floats
    free: Indices


def spline_of(fit: Fit) -> VaryingCoefficients:
    """Return a single-index fit's mean function."""
    assert isinstance(fit.problem.g, VaryingCoefficients)
    return fit.problem.g


@dataclass(frozen=True, kw_only=True)
class IndexProcedure(Procedure):
    """The procedure for a single index, whose g and terms are known only with its direction."""

    structure: Structure

    def parameters(self, fit: Fit) -> ParameterMap:
        return IndexMap(len(self.structure.index_columns), spline_of(fit))

    def terms_of(self, fit: Fit) -> Terms:
        return self.structure.terms(spline_of(fit))

    def run(self) -> Estimate:
        """Search for the direction, fit and select, and search harder if the result is doubtful."""
        problem, structure, given = self.problem, self.structure, self.options.start_params
        columns = len(structure.index_columns) + len(structure.varying_columns)
        suspects = screen(problem, columns, search_rows(columns), self.start.factor_levels)
        trusted = problem.subset(~suspects.rows).thinned(2 * search_rows(columns))
        search = _Search(trusted, structure, self.options.knots)
        screened, scan = replace(self, start=replace(self.start, suspects=suspects)), search.scan
        if len(structure.index_columns) == 1:
            return screened._complete(search.attempt(scan.candidate(np.ones(1))))
        found = scan.best() if given is None else [scan.candidate(given * search.g.deviations)]
        trials = search.attempt_all(found)
        result = _with_doubts(screened._complete(trials[0]), ~suspects.rows)
        if given is None and (result.doubts or len(problem) < _ROWS_PER_COLUMN * columns):
            more = scan.best(thorough=True), _scan_residuals(result.fit, ~suspects.rows)
            best = min((search.attempt_all(found)[0] for found in more), key=lambda t: t.criterion)
            if best.criterion < trials[0].criterion - _TIE:
                trials = [best, *trials]
                result = _with_doubts(screened._complete(best), ~suspects.rows)
        rivals = [trial for trial in trials[1:] if trial.criterion < trials[0].criterion + _TIE]
        ambiguous = any(search.differ(trials[0], rival) for rival in rivals)
        return replace(result, doubts=result.doubts + ("ambiguous",) * ambiguous)

    def _complete(self, trial: _Trial) -> Estimate:
        """Tune the loss, choose the knots, add the functions that pay, and select as usual."""
        options, g, n = self.options, trial.g, len(self.problem)
        start, terms = replace(self.start, size=g.size, hint=trial.theta), self.structure.terms(g)
        support, retune = terms.closed(terms.within(trial.free)), options.estimator.retune
        free = np.arange(g.size) if options.penalty is None else terms.free(support)
        if len(free) >= n - 1:
            raise EstimationError(
                f"Too few rows: {n} are left for {len(free)} parameters, splines included."
            )
        fit = options.estimator.pilot(replace(self.problem, g=g), start, free, ROUGH)
        for _ in range(3):
            fit = _choose_knots(fit, options.knots)
            terms = self.structure.terms(spline_of(fit))
            rest = Procedure(fit.problem, terms, start, options)
            fit = retune(fit, start, fit.beta, terms.free(terms.within(fit.free)), ROUGH)
            if (size := len(fit.free)) == terms.size:
                break
            criterion = "bic" if options.criterion == "cv" else options.criterion
            fit = rest.grown(fit, prices(criterion, n, terms))
            if len(fit.free) == size:
                break
        stage = FINAL if options.penalty is None or not len(terms) else PILOT
        fit = retune(fit, start, fit.beta, fit.free, stage)
        stay = rest.untested(fit) & terms.within(fit.free)
        return replace(rest.exempting(stay).select(fit), untested=terms.named(stay))


class _Search:
    """Rough robust fits from candidate directions, on the rows that are not suspect."""

    def __init__(self, problem: Problem, structure: Structure, knots: int | None) -> None:
        self.knots = knots
        self.problem, self.structure, self.X = problem, structure, problem.rows.columns()
        x, z = self.X[:, structure.index_columns], self.X[:, structure.varying_columns]
        deviations = np.where(np.ptp(x, axis=0) > 0, x.std(axis=0), 1.0)
        masses = np.linalg.norm(z * problem.precision[:, None], axis=0)
        self.g = VaryingCoefficients(
            structure.index_columns,
            structure.varying_columns,
            x.mean(axis=0),
            deviations,
            masses,
            0,
            np.arange(2.0),
        )
        flat, every = _linear_in(z, problem), np.arange(z.shape[1])
        slopes = least_absolute(flat, linear.guesses(z, problem.rows.y)[0], every, 8)
        residuals = flat.residuals(slopes)
        scale = m_scale(flat.rows, residuals, len(every))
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
        n, knots = len(self.problem), self.knots
        if knots is None:
            knots = _WIGGLY_KNOTS if candidate.wiggly and n >= 100 else _SMOOTH_KNOTS
        g, theta = self.g.aimed(self.X, candidate.direction, knots)
        variables = (candidate.direction != 0) | (n >= 8 * len(candidate.direction))
        room = (n // _ROWS_PER_PARAMETER - int(variables.sum())) // g.width
        functions = self._promising(candidate.scores + self.constant_scores, variables[:0], room)
        for _ in range(3):
            problem = replace(self.problem, g=g)
            theta = least_absolute(problem, theta, g.positions(variables & False, functions), 3)
            theta = least_absolute(problem, theta, g.positions(variables, functions), 8)
            g, theta = g.rebuilt(self.X, theta, knots)
            problem, free = replace(self.problem, g=g), g.positions(variables, functions)
            scale = m_scale(problem.rows, problem.residuals(theta), len(free))
            theta = solve(
                Objective(problem, Modal(1.5 * scale)), theta, free, tolerance=0.5, max_iterations=8
            ).beta
            residuals = problem.residuals(theta)
            scale = m_scale(problem.rows, residuals, len(free))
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
        return marked(terms.free(support), terms.size)

    def differ(self, first: _Trial, second: _Trial) -> bool:
        indexes = [trial.g.index(self.X, trial.theta) for trial in (first, second)]
        return bool(abs(np.asarray(np.corrcoef(indexes))[0, 1]) < _DISTINCT)


def with_knots(fit: Fit, knots: int, tolerance: float = LOOSE) -> Fit:
    """Refit the same terms, under the same loss, with knots at the current index's quantiles."""
    before = spline_of(fit)
    g, theta = before.rebuilt(fit.used.rows.columns(), fit.beta, knots)
    fit, free = (
        replace(fit, problem=replace(fit.problem, g=g)),
        g.positions(*before.masks(fit.free)),
    )
    return fit.solved(theta, free, tolerance=tolerance, max_iterations=50, warm=True)


def _linear_in(z: Floats, problem: Problem) -> Problem:
    """Return the same rows with constant coefficients on the columns z."""
    return Problem(linear, replace(problem.rows, X=z, positions=None), None, problem.spread)


def _choose_knots(fit: Fit, given: int | None) -> Fit:
    if given is not None:
        return with_knots(fit, given)
    g, n = spline_of(fit), len(fit.used)
    functions, pooled = int(g.masks(fit.free)[1].sum()), dispersion(fit)
    most = int(np.clip(n // _ROWS_PER_PARAMETER // max(functions, 1) - DEGREE - 1, 1, _MOST_KNOTS))
    tried: list[tuple[float, Fit]] = []
    for knots in range(1, most + 1):
        trial = with_knots(fit, knots, 0.2)
        tried.append((2 * trial.solution.loss / pooled + np.log(n) * len(trial.free), trial))
        # A symmetric function gains from every second knot only, so two misses prove nothing.
        if (
            len(tried) - int(np.argmin([value for value, _ in tried])) > 3
            and knots >= len(g.breaks) - 2
        ):
            break
    return min(tried, key=lambda pair: pair[0])[1]


def _scan_residuals(fit: Fit, trusted: Mask) -> list[Candidate]:
    g, few = spline_of(fit), fit.problem.subset(trusted).thinned(_SCAN_ROWS)
    X, residuals = few.rows.columns(), few.residuals(fit.beta) / max(fit.scale, few.rows.resolution)
    return Scan(g.standardized(X), X[:, g.varying_columns], residuals).best()


def _with_doubts(estimate: Estimate, trusted: Mask) -> Estimate:
    """Compare with constant coefficients, and look for structure along other directions."""
    fit, g = estimate.fit, spline_of(estimate.fit)
    functions, used = g.masks(fit.free)[1], fit.used
    z = used.rows.columns()[:, g.varying_columns[functions]]
    root = np.sqrt(fit.terms.weight) * used.precision
    slopes = regress(z * root[:, None], np.nan_to_num(fit.solution.fitted) * root)
    constant = Objective(_linear_in(z, used), fit.loss)
    flat = solve(constant, slopes, np.arange(len(slopes)), tolerance=LOOSE)
    gain = 2 * (flat.loss - fit.terms.rho.sum()) / dispersion(fit)
    # Searching the directions fits more noise than as many linear parameters would.
    df = 3 * g.first + int(functions.sum()) * (g.width - 1)
    score = 0.0 if fit.scale <= used.rows.resolution else _scan_residuals(fit, trusted)[0].score
    leftover = score > max(_LEFTOVER_SCORE, _LEFTOVER_SHARE * min(len(used), _SCAN_ROWS))
    doubts = {"no index": gain < special.chdtri(df, _INDEX_LEVEL), "leftover": leftover}
    return replace(estimate, doubts=tuple(doubt for doubt, holds in doubts.items() if holds))
