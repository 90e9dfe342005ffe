"""Least squares and modal regression with absorbed effects: their start, screen and tuning."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.absorbed import Descent
from modalnls.core.algebra import invert, marked, median
from modalnls.core.fit import Fit
from modalnls.core.losses import Modal, SmoothAbsolute, Squared
from modalnls.core.mstep import Shrinkage
from modalnls.core.problem import Problem
from modalnls.core.rows import representative
from modalnls.core.solver import LOOSE, TIGHT
from modalnls.estimators.base import FINAL, Stage, Start
from modalnls.estimators.descent import search_rows
from modalnls.estimators.least_squares import LeastSquares
from modalnls.estimators.modal import bandwidth as bandwidths
from modalnls.estimators.modal.anchor import Anchor, Studentized, studentize
from modalnls.estimators.modal.estimator import ModalFit, ModalRegression
from modalnls.estimators.modal.search import is_welcome
from modalnls.estimators.modal.spread import Spread
from modalnls.estimators.scale import mad_scale, robust_scale
from modalnls.estimators.screen import screen
from modalnls.functions.base import take_columns
from modalnls.functions.index import Linear, linear
from modalnls.inference.equations import Block, Equations

# A larger panel is tuned on about this many of its rows, in whole units.
_TUNING_ROWS = 20_000
# A row with less than this share of a degree of freedom says little about the errors.
_INFORMATIVE = 0.2
_MOST_ROUNDS = 20
# Leverage is ordinary up to this many times its mean.
_ORDINARY = 6.0
# The start takes no response as further from the median than this many upper quartiles of distance.
_REACH = 1e6
# A column is screened if this share of its rows vary within their units. In any other, a row is
# suspect at this many times the typical variation.
_VARYING, _GROSS = 0.8, 30.0


def _start(descent: Descent, robust: bool, exact: bool) -> None:
    """Fit the index to the response's inverse link, by least squares or least absolute error."""
    problem, g, kept, free = descent.problem, descent.g, descent.kept, descent.free
    target = g.inner.inverse(problem.rows.y)
    known = np.isfinite(target)
    if robust and known.any():
        # Absolute error sees only a far row's side, and its size would swamp the sums' digits.
        centre = median(target[known])
        reach = _REACH * np.quantile(np.abs(target[known] - centre), 0.75) or np.inf
        target = np.clip(target, centre - reach, centre + reach)
    descent.problem = replace(problem, rows=replace(problem.rows, y=np.where(known, target, 0.0)))
    descent.g, descent.kept = replace(g, inner=linear), kept & known
    descent.switch(free[:0] if exact else free)
    descent.move(descent.beta, descent.effects)
    if robust:
        _centre_units(descent)
    else:
        descent.run(Squared(), LOOSE, 1)
    width = np.inf
    for _ in range(8 * robust):
        sizes = np.abs(descent.residuals[descent.kept])
        rank = (len(sizes) + min(descent.df, len(sizes) - 1)) // 2
        typical = (
            max(0.3 * np.partition(sizes, rank)[rank], problem.rows.resolution)
            if len(sizes)
            else np.inf
        )
        if not typical < 0.7 * width:
            break
        descent.run(SmoothAbsolute(width := typical), 1.0, 5)
    descent.problem, descent.g, descent.kept = problem, g, kept
    descent.switch(free)
    descent.move(descent.beta, descent.effects)


def _centre_units(descent: Descent) -> None:
    """Move each effect of the largest factor to its rows' median."""
    gaps = pd.Series(descent.g.inner.inverse(descent.problem.rows.y) - descent.index)
    medians = gaps.where(descent.kept).groupby(descent.dummies.units).median().dropna()
    effects = descent.effects.copy()
    effects[descent.dummies.first][medians.index] += medians.to_numpy()
    descent.move(descent.beta, effects)


def _begin(problem: Problem, start: Start, free: Indices) -> Descent:
    beta = np.zeros(start.size) if start.exact is None else start.exact
    return Descent(problem, np.where(marked(free, start.size), beta, 0.0), free)


@dataclass(frozen=True)
class AbsorbedLeastSquares(LeastSquares):
    """The within estimator, or its nonlinear form."""

    def pilot(self, problem: Problem, start: Start, free: Indices, stage: Stage) -> Fit:
        descent = _begin(problem, start, free)
        if not isinstance(descent.g.inner, Linear):
            _start(descent, False, start.exact is not None)
        problem, solution = descent.result(self.loss, descent.run(self.loss, stage.tolerance))
        return self.scaled(Fit(problem, descent.kept, self.loss, free, solution, 0))

    def retune(self, fit: Fit, start: Start, beta: Floats, free: Indices, stage: Stage) -> Fit:
        return self.scaled(fit.refitted(beta, free, tolerance=stage.tolerance))

    def polish(self, fit: Fit, shrinkage: Shrinkage | None = None) -> Fit:
        return super().polish(_with_effects(fit, shrinkage), shrinkage)


def _with_effects(fit: Fit, shrinkage: Shrinkage | None) -> Fit:
    """Bring the effects up to date with slopes that have moved. Shrunken ones stay as they are."""
    if shrinkage is None:
        return fit if not fit.solution.iterations else fit.refitted(fit.beta, fit.free)
    moved = fit.refitted(fit.beta, fit.free[:0])
    expansion = moved.objective.expand(fit.beta, fit.free)
    return replace(moved, free=fit.free, solution=fit.solution._replace(expansion=expansion))


class _Panel:
    """A modal fit on its way, with its current scale and spread."""

    def __init__(self, descent: Descent, scale: float, spread: Spread | None = None) -> None:
        self.descent = descent
        self.set_spread(spread, scale)

    def set_spread(self, spread: Spread | None, scale: float) -> None:
        descent, rows = self.descent, self.descent.problem.rows
        self.spread, self.scale = spread, max(scale, rows.resolution)
        descent.problem = descent.problem.with_spread(
            None if spread is None else spread.on(rows, descent.fitted)
        )

    @property
    def loss(self) -> Modal:
        return Modal(bandwidths.NARROWEST * self.scale)

    def reseat(self) -> None:
        """Pass the fit through one row of each level that it misses throughout.

        Of two rows that disagree, only the other levels can say which is the outlier.
        """
        descent = self.descent
        for places in descent.dummies.places:
            near = descent.kept & (np.abs(descent.residuals) < self.loss.bandwidth)
            rows = np.flatnonzero(descent.kept & (np.bincount(places, near) == 0)[places])
            moves = descent.g.inner.inverse(descent.problem.rows.y[rows]) - descent.index[rows]
            rows, moves = rows[np.isfinite(moves)], moves[np.isfinite(moves)]
            if len(rows):
                effects, levels = descent.effects.copy(), places[rows]
                distances = np.abs(effects[levels] + moves - median(effects[places]))
                best = _first_by(levels, np.abs(moves) + 0.5 * distances)
                effects[levels[best]] += moves[best]
                descent.move(descent.beta, effects)

    def studentized(self) -> tuple[Studentized, Floats]:
        """Return the leave-one-out errors, and the slopes' part of their prediction variances."""
        descent = self.descent
        weight, squares = descent.terms(self.loss).weight, descent.factor() ** 2
        descent.project(weight * squares)
        within = take_columns(descent.within, descent.free)
        own = np.einsum("ij,ij->i", within @ invert(descent.gram), within) * squares
        effects = descent.dummies.expand(descent.variances(descent.dummies.sums(weight * squares)))
        found = studentize(descent.residuals, weight, own + effects * squares)
        counts = descent.problem.rows.counts
        df = found.df * descent.kept * (found.df > _INFORMATIVE) * (1 if counts is None else counts)
        return found._replace(df=df), own

    def settle(self, tolerance: float) -> None:
        """Alternate the fit with its scale and spread."""
        descent, rows = self.descent, self.descent.problem.rows
        for _ in range(_MOST_ROUNDS):
            self.reseat()
            descent.run(self.loss, 0.1, 3)
            (residuals, _, df), before = (
                self.studentized()[0],
                descent.problem.precision / self.scale,
            )
            if not (used := df > 0).any():
                return
            if self.spread is None:
                found = robust_scale(
                    rows.subset(used), residuals[used], 0, self.scale, 1e-4, df[used]
                )
                self.set_spread(None, found)
            else:
                raw, undivided = (
                    self.spread.raw_of(rows, descent.fitted),
                    residuals * rows.root_weights / descent.problem.precision,
                )
                self.set_spread(
                    *self.spread.estimated(
                        raw[:, used], undivided[used], df[used], self.scale, 1e-3
                    )
                )
            # With few spare rows, the fit could pass through all the rest.
            self.scale = max(self.scale, 0.3 * self.least_scale())
            if np.abs(np.log(descent.problem.precision / self.scale / before)).mean() < tolerance:
                return

    def least_scale(self) -> float:
        """Return the median size of the residuals that no fit can make zero, as a scale."""
        descent = self.descent
        rows, fitted = descent.problem.rows.subset(descent.kept), descent.df
        return mad_scale(rows, descent.residuals[descent.kept], fitted + len(descent.free))

    def anchor(self) -> Anchor | None:
        """Return the leave-one-out errors about this fit, as a fit with no free parameter."""
        descent, (residuals, _, df) = self.descent, self.studentized()[0]
        problem = descent.result(self.loss, True)[0]
        y = np.nan_to_num(descent.fitted + residuals / problem.precision)
        problem = replace(problem, rows=replace(problem.rows, y=y, mass_point=None))
        anchor = Anchor(
            problem, descent.free[:0], descent.beta, descent.fitted, self.scale, self.spread
        )
        return anchor.subset(df > 0) if df.any() else None

    def readmit(self) -> None:
        """Bring back the suspect rows that the fit explains."""
        if not self.descent.kept.all():
            found, own = self.studentized()
            welcome = is_welcome(found.residuals / self.scale, own, np.zeros(len(own)))
            # A row of ordinary leverage is the loss's to judge, whatever its error.
            ordinary = own < _ORDINARY * np.mean(own[self.descent.kept])
            self.descent.kept = self.descent.kept | welcome | ordinary


def _first_by(levels: Indices, keys: Floats) -> Indices:
    """Return the position of each level's least key."""
    order = np.lexsort((keys, levels))
    return order[np.r_[True, np.diff(levels[order]) > 0]]


def _trusted(descent: Descent) -> Mask:
    """Screen the columns' variation within units. Every level keeps its most ordinary row."""
    X, dummies, rows = descent.X, descent.dummies, descent.problem.rows
    means = dummies.sums(X)[dummies.first] / np.bincount(dummies.units).clip(1)[:, None]
    within, some = X - means[dummies.units], slice(None, None, len(X) // 2000 + 1)
    sizes = np.abs(within[some])
    varies = sizes > 1e-9 * np.abs(X[some])
    graded = ((X[some] > X[some].min(axis=0)) & (X[some] < X[some].max(axis=0))).any(axis=0)
    typical = [median(s[v]) if v.any() else np.inf for s, v in zip(sizes.T, varies.T, strict=True)]
    # Where few units vary, those that do are the evidence, and only a gross value is suspect.
    dense, trusted = graded & (varies.mean(axis=0) > _VARYING), np.ones(len(X), dtype=bool)
    for j in np.flatnonzero(graded & ~dense):
        trusted &= np.abs(within[:, j]) < _GROSS * typical[j]
    if k := int(dense.sum()):
        columns = Problem(
            linear, replace(rows, X=take_columns(within, np.flatnonzero(dense)), positions=None)
        )
        trusted &= ~screen(columns, len(descent.beta) + descent.df // 2, search_rows(k), ()).rows
    for places in dummies.places:
        if len(lost := np.flatnonzero((np.bincount(places, trusted) == 0)[places])):
            distances = ((within[lost] / typical) ** 2).sum(axis=1)
            trusted[lost[_first_by(places[lost], distances)]] = True
    return trusted


def _tuning_rows(descent: Descent) -> Mask | None:
    """Pick evenly spaced units of a large panel, if the other factors have few enough levels."""
    step = len(descent.kept) // _TUNING_ROWS
    few = step > 2 and 50 * len(descent.dummies.others) < _TUNING_ROWS
    many = few and descent.dummies.size - len(descent.dummies.others) > 200 * step
    return descent.dummies.units % step == 0 if many else None


@dataclass(frozen=True)
class AbsorbedModal(ModalRegression):
    """Modal regression from least absolute error, with the scale of leave-one-out errors."""

    def pilot(self, problem: Problem, start: Start, free: Indices, stage: Stage) -> Fit:
        descent = _begin(problem, start, free)
        if start.exact is None and self.may_exclude:
            descent.kept = _trusted(descent)
        if (rows := _tuning_rows(descent)) is None:
            return self._tuned(self._started(descent, start), start, stage)
        few = Descent(problem.subset(rows), descent.beta, free, descent.kept[rows])
        tuned = self._tuned(self._started(few, start), start, FINAL._replace(tolerance=LOOSE))
        descent.move(tuned.beta, few.effects)
        _centre_units(descent)
        panel = _Panel(descent, tuned.scale, tuned.spread)
        panel.reseat()
        if not descent.kept.all():
            panel.readmit()
        return _finished(panel, tuned.loss, stage.tolerance if stage is FINAL else 0.3)

    def retune(self, fit: Fit, start: Start, beta: Floats, free: Indices, stage: Stage) -> Fit:
        assert isinstance(fit, ModalFit)
        descent = Descent(fit.problem, beta, free, fit.kept)
        panel = _Panel(descent, fit.scale, fit.spread)
        if _tuning_rows(descent) is not None:
            return _finished(panel, fit.loss, stage.tolerance)
        panel.settle(0.01)
        return self._tuned(panel, start, stage)

    def _started(self, descent: Descent, start: Start) -> _Panel:
        _start(descent, True, start.exact is not None)
        panel = _Panel(descent, 1.0)
        panel.set_spread(None, panel.least_scale())
        panel.settle(np.inf)
        if not isinstance(descent.g.inner, Linear):
            self._choose_spread(panel, None)
        panel.settle(0.03)
        return panel

    def _choose_spread(self, panel: _Panel, start: Start | None) -> None:
        if (anchor := panel.anchor()) is not None:
            anchor = self._with_spread(anchor, None if start is None else start.factors)
            panel.set_spread(anchor.spread, anchor.scale)

    def _tuned(self, panel: _Panel, start: Start, stage: Stage) -> ModalFit:
        self._choose_spread(panel, start)
        panel.readmit()
        panel.settle(max(stage.tolerance, 1e-3))
        if not isinstance(self.bandwidth_rule, str):
            return _finished(panel, Modal(self.bandwidth_rule), stage.tolerance)
        (residuals, _, df), counts = panel.studentized()[0], panel.descent.problem.rows.counts
        loss = (
            bandwidths.efficient(
                representative(residuals[df > 0], None if counts is None else counts[df > 0]),
                panel.scale,
                stage,
            )
            if df.any()
            else panel.loss
        )
        return _finished(panel, loss, stage.tolerance)

    def polish(self, fit: Fit, shrinkage: Shrinkage | None = None) -> Fit:
        return _with_effects(fit, shrinkage)

    def tuning_equations(self, fit: Fit, equations: Equations) -> Block | None:
        """The effects take up whatever the bandwidth does to the centre."""
        return None


def _finished(panel: _Panel, loss: Modal, tolerance: float) -> ModalFit:
    descent = panel.descent
    problem, solution = descent.result(loss, descent.run(loss, max(tolerance, TIGHT)))
    return ModalFit(problem, descent.kept, loss, descent.free, solution, panel.scale, panel.spread)
