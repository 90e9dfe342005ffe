"""The whole estimator: pilot fit, path, selection, and the final fit."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy import special

from modalnls._typing import Floats, Indices, Mask
from modalnls.estimation.forward import grow, is_wide
from modalnls.estimation.methods import FINAL, PILOT, ROUGH, LeastSquares, Method, Start, Tuned
from modalnls.estimation.path import Path
from modalnls.estimation.penalties import SCAD, Penalty
from modalnls.estimation.sample import Sample
from modalnls.estimation.selection import Judge, prices
from modalnls.estimation.solver import Solution, solve
from modalnls.estimation.start import UndefinedError
from modalnls.estimation.terms import Support, Terms
from modalnls.estimation.untested import untested
from modalnls.estimation.validation import assign_folds, cross_validate
from modalnls.functions.index import linear
from modalnls.inference.dependence import Autocorrelation, Clusters

# Rows set aside come back unless that worsens the others' fit at this level of significance.
_RETURN_LEVEL = 0.01
STAGES = ("start and tuning", "selection", "final fit", "covariance")


@dataclass(frozen=True)
class Settings:
    """The choices of `fit` that estimation needs. `alpha` is None for automatic choice."""

    method: Method
    penalty: Penalty | None = None
    alpha: float | None = None
    criterion: str = "ebic"
    standardize: bool = True
    dependence: Clusters | Autocorrelation | None = None
    units: Indices | None = None
    #: Called with the name of each of `STAGES` as it begins.
    announce: Callable[[str], object] = str


class Trace(NamedTuple):
    """The path, with a row for each alpha."""

    alphas: Floats
    params: Floats
    criterion: Floats
    converged: Mask


class Penalized(NamedTuple):
    """The penalized solution at the chosen alpha, and the terms that the last search changed."""

    beta: Floats
    added: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()


@dataclass(frozen=True)
class Estimate:
    """What estimation hands to inference.

    Attributes
    ----------
    fit : Tuned
        The reported fit; its `free` are the selected parameters.
    shrunk : ndarray of bool
        The reported parameters that the penalty still pulls on.
    controls : tuple of str
        The terms that were kept because they predict a term in focus.
    untested : tuple of str
        The terms that were kept because the rows or clusters are too few to judge them.
    pilot : Tuned or None
        The fit before selection, if there was any.
    trace, penalized : callable or None
        These compute what selection did not need exactly: the whole path, and its chosen point.
    """

    fit: Tuned
    shrunk: Mask
    alpha: float = 0.0
    controls: tuple[str, ...] = ()
    trace: Callable[[], Trace] | None = field(default=None, repr=False)
    penalized: Callable[[], Penalized] | None = field(default=None, repr=False)
    pilot: Tuned | None = field(default=None, repr=False)
    untested: tuple[str, ...] = ()


def estimate(sample: Sample, terms: Terms, start: Start, settings: Settings) -> Estimate:
    """Run the estimator. Floating-point warnings are the caller's to silence."""
    method, pilot = settings.method, _pilot(sample, terms, start, settings)
    candidates, stay, controls = len(terms), list[str](), list[str]()
    while found := _untested(pilot, terms, settings):
        stay += [terms.names[term] for term in sorted(found)]
        fitted, terms = found <= terms.within(pilot.free), terms.without(found)
        pilot = pilot if fitted else _pilot(sample, terms, start, settings)
    if settings.penalty is not None and terms.focus and len(terms):
        found = _predictors_of_focus(pilot, terms, settings)
        if not found <= terms.within(pilot.free):
            free = terms.free(terms.within(pilot.free) | found)
            pilot = method.retune(sample, start, pilot, pilot.beta, free, PILOT)
        controls, terms = [terms.names[term] for term in sorted(found)], terms.without(found)
    if candidates and not len(terms):
        pilot = method.retune(sample, start, pilot, pilot.beta, pilot.free, FINAL)
    result = select(sample, pilot, terms, start, settings)
    return replace(result, controls=tuple(controls), untested=tuple(stay))


def _untested(pilot: Tuned, terms: Terms, settings: Settings) -> Support:
    automatic = settings.penalty is not None and settings.alpha is None and len(terms)
    return untested(pilot, terms, settings.dependence) if automatic else Support()


def select_tested(
    sample: Sample, pilot: Tuned, terms: Terms, start: Start, settings: Settings
) -> Estimate:
    """Select as `select` does, keeping the pilot's terms that cannot be judged."""
    stay = _untested(pilot, terms, settings) & terms.within(pilot.free)
    result = select(sample, pilot, terms.without(stay), start, settings)
    return replace(result, untested=tuple(terms.names[term] for term in sorted(stay)))


def _pilot(sample: Sample, terms: Terms, start: Start, settings: Settings) -> Tuned:
    method, wide = settings.method, settings.penalty is not None and is_wide(len(sample), terms)
    support = frozenset(range(len(terms)))
    if wide:
        support = terms.closed(terms.nonzero(np.zeros(0) if start.exact is None else start.exact))
    stage = ROUGH if wide else PILOT if settings.penalty is not None and len(terms) else FINAL
    pilot = method.pilot(sample, start, terms.free(support), terms.size, stage)
    if not np.isfinite(pilot.solution.loss):
        raise UndefinedError
    if wide:
        pilot = grow(sample, pilot, terms, start, method, prices("ebic", len(sample), terms, True))
        pilot = method.retune(sample, start, pilot, pilot.beta, pilot.free, PILOT)
    return pilot


def _predictors_of_focus(pilot: Tuned, terms: Terms, settings: Settings) -> frozenset[int]:
    """Regress each focus column of the Jacobian on the others, with the pilot's row weights."""
    jacobian = pilot.sample.jacobian(pilot.beta, np.arange(terms.size))
    root = np.sqrt(pilot.loss.terms(pilot.sample.residuals(pilot.beta)).weight * pilot.kept)
    jacobian *= root[:, None]
    # A missed control biases the effect and a spare one costs little, so BIC is used where
    # the columns are few enough for it.
    criterion = "ebic" if is_wide(len(root), terms) else "bic"
    second = Settings(LeastSquares(), SCAD(), criterion=criterion, dependence=settings.dependence)
    found = frozenset[int]()
    for j in terms.focus:
        target, jacobian[:, j] = jacobian[:, j].copy(), 0.0
        problem = Sample(linear, target, jacobian, np.ones(len(root)))
        fit = estimate(problem, replace(terms, focus=()), Start(), second).fit
        found |= terms.nonzero(fit.beta)
        jacobian[:, j] = target
    return terms.closed(found)


def select(
    sample: Sample, pilot: Tuned, terms: Terms, start: Start, settings: Settings
) -> Estimate:
    """Go from a pilot fit to the final one."""
    method, unshrunk = settings.method, np.zeros(terms.size, dtype=bool)
    if settings.penalty is None or not len(terms):
        return Estimate(_finish(pilot, method), unshrunk)
    settings.announce(STAGES[1])
    path = Path(pilot, terms, settings.penalty, settings.standardize, terms.within(pilot.free))
    cost = prices(settings.criterion, len(sample), terms, is_wide(len(sample), terms))
    judge = Judge(pilot, terms, cost, settings.dependence)
    trace = partial(_trace, path, judge)
    if settings.criterion == "cv":
        trace = partial(_validated, trace, path, settings.units)
    if settings.alpha is not None:
        beta = pilot.beta if start.exact is None else start.exact
        fit, shrunk = _penalized(path, settings.alpha, beta, method)
        return Estimate(fit, shrunk, settings.alpha, trace=trace, pilot=pilot)
    if settings.criterion == "cv":
        alphas, params, _, converged = _trace(path, judge)
        folds = assign_folds(pilot, settings.units)
        position, losses = cross_validate(path, alphas.tolist(), folds)
        alpha, support = float(alphas[position]), terms.closed(terms.nonzero(params[position]))
        beta = judge.refit(support, params[position]).beta
        trace = partial(Trace, alphas, params, losses, converged)
    else:
        alpha, support, beta = judge.along(path)
        support, beta = judge.stepwise(support, beta)
    if terms.focus:
        support, beta = judge.with_confounders(support, beta)
    settings.announce(STAGES[2])
    fit = _finish(method.retune(sample, start, pilot, beta, terms.free(support), FINAL), method)
    return Estimate(
        fit, unshrunk, alpha, (), trace, partial(_beside, path, alpha, support, method), pilot
    )


def _beside(path: Path, alpha: float, support: Support, method: Method) -> Penalized:
    """Solve at the chosen alpha, and compare its terms with the `support` that was reported."""
    with np.errstate(all="ignore"):
        beta = _penalized(path, alpha, path.pilot.beta, method)[0].beta
    before = path.terms.nonzero(beta)
    changes = (support - before, before - support)
    added, dropped = (tuple(path.terms.names[term] for term in sorted(c)) for c in changes)
    return Penalized(beta, added, dropped)


def _penalized(path: Path, alpha: float, beta: Floats, method: Method) -> tuple[Tuned, Mask]:
    """Solve at `alpha` exactly, and mark the parameters that are still shrunk."""
    terms, exempt = path.terms, Support()
    if extra := terms.nonzero(beta) - path.working:
        path = replace(path, working=path.working | extra)
    while True:
        path, solution = path.solve_fully(alpha, beta, exempt=exempt)
        beta, nonzero = solution.beta, terms.nonzero(solution.beta)
        # A main effect that its interaction needs is freed from the penalty.
        if not (missing := terms.closed(nonzero) - nonzero - exempt):
            break
        exempt |= missing
    fit = replace(path.pilot, solution=solution, free=terms.free(nonzero))
    if not fit.kept.all():
        path, solution = path.solve_fully(alpha, beta, fit.sample, exempt)
        fit = _on_all_rows(fit, solution, method)
    shrinkage = path.shrinkage(alpha, exempt)
    fit = method.polish(replace(fit, free=path.free), shrinkage)
    slopes = path.penalty.derivative(shrinkage.sizes(fit.beta[path.free]), shrinkage.levels)
    shrunk = np.zeros(terms.size, dtype=bool)
    shrunk[path.free] = ((slopes > 0) @ shrinkage.members > 0) & (fit.beta[path.free] != 0)
    return replace(fit, free=terms.free(terms.closed(terms.nonzero(fit.beta)))), shrunk


def _finish(fit: Tuned, method: Method) -> Tuned:
    if not fit.kept.all():
        fit = _on_all_rows(fit, solve(fit.sample, fit.loss, fit.beta, fit.free), method)
    return method.polish(fit)


def _on_all_rows(fit: Tuned, solution: Solution, method: Method) -> Tuned:
    """Take the solution on every row, unless it spoils the fit of the rows that were trusted."""
    before, after = (fit.loss.terms(fit.used.residuals(b)) for b in (fit.beta, solution.beta))
    rise = 2 * (after.rho.sum() - before.rho.sum()) * before.curvature.sum()
    # A few rows can move the fit in only as many directions.
    returning = fit.loss.terms(fit.sample.subset(~fit.kept).residuals(solution.beta)).weight.sum()
    limit = special.chdtri(np.clip(returning, 1, len(fit.free) or 1), _RETURN_LEVEL) * (
        before.psi @ before.psi
    )
    if np.isfinite(solution.loss) and (rise <= limit or not method.may_exclude):
        return replace(fit, kept=np.ones(len(fit.kept), dtype=bool), solution=solution)
    return fit


def _validated(trace: Callable[[], Trace], path: Path, units: Indices | None) -> Trace:
    found = trace()
    losses = cross_validate(path, found.alphas.tolist(), assign_folds(path.pilot, units))[1]
    return found._replace(criterion=losses)


def _trace(path: Path, judge: Judge) -> Trace:
    with np.errstate(all="ignore"):
        alphas, solutions = zip(*path.exact(), strict=True)
        params = np.array([solution.beta for solution in solutions])
        supports = [path.terms.closed(path.terms.nonzero(beta)) for beta in params]
        criterion = np.array(list(map(judge.criterion, supports, params)))
    return Trace(np.array(alphas), params, criterion, np.array([s.converged for s in solutions]))
