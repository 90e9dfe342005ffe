"""Instruments, by control function (Wooldridge 2015).

Each endogenous column is fitted on the instruments and the other columns, and its residual joins
the index. For linear least squares that is exactly 2SLS.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy import stats

from modalnls._typing import Floats, Indices
from modalnls.core.fit import Fit
from modalnls.core.problem import Problem
from modalnls.core.rows import Rows
from modalnls.core.solver import LOOSE
from modalnls.core.terms import Support
from modalnls.estimators.base import FINAL, Estimator
from modalnls.estimators.least_squares import LeastSquares
from modalnls.estimators.modal.estimator import ModalRegression
from modalnls.estimators.procedure import Estimate, Procedure
from modalnls.estimators.scale import MAD_TO_SD, OUTLIER_CUTOFF
from modalnls.functions.absorbed import Absorbed
from modalnls.functions.index import linear
from modalnls.inference.equations import Equations

_STRONGER = 1.2


@dataclass(frozen=True, kw_only=True)
class ControlFunction(Procedure):
    """Both stages. The last `hidden` parameters multiply the controls, which are zero in `problem`.

    Attributes
    ----------
    columns : ndarray
        The column of X that each of the user's parameters multiplies.
    endogenous : ndarray
        The columns that have a first stage.
    instruments : ndarray
        The excluded instruments.
    first, second
        For the bootstrap: the first stages, and what selected the second.
    """

    columns: Indices
    endogenous: Indices
    instruments: Floats = field(repr=False)
    first: tuple[Fit, ...] = field(default=(), repr=False)
    second: Procedure | None = field(default=None, repr=False)

    @property
    def _controls(self) -> slice:
        end = self.problem.rows.X.shape[1] - self.problem.g.label_columns
        return slice(end - self.hidden, end)

    def stage(self, j: int) -> Procedure:
        """Return one endogenous column's first stage. The instruments' parameters come last."""
        rows, g, width = self.problem.rows, self.problem.g, self._controls.start
        d, robust = rows.X[:, self.endogenous[j]].copy(), self.options.estimator.rejects
        Z = (
            _without_miscodes(self.instruments, rows.X[:, self.endogenous])
            if robust
            else self.instruments
        )
        X = np.hstack([rows.X[:, :width], Z, rows.X[:, self._controls.stop :]])
        # This stage's spread must not follow its own response.
        X[:, self.endogenous] = 0.0
        exogenous = np.flatnonzero(~np.isin(self.columns, self.endogenous))
        columns = np.r_[self.columns[exogenous], width + np.arange(self.instruments.shape[1])]
        plain = linear.restricted(columns, width + self.instruments.shape[1])
        fitted = Absorbed.of(linear, columns, g.sizes, g.rank) if isinstance(g, Absorbed) else plain
        own = replace(
            Rows.of(d, X),
            root_weights=rows.root_weights,
            counts=rows.counts,
        )
        members = tuple(np.searchsorted(exogenous, term) for term in self.terms.columns)
        terms = replace(self.terms, size=len(columns), columns=members, focus=())
        start = replace(self.start, size=len(columns), hint=None, exact=None)
        options = replace(self.options, estimator=self._estimator(own), start_params=None)
        return Procedure(Problem(fitted, own), terms, start, options)

    def _estimator(self, rows: Rows) -> Estimator:
        """A dummy has no useful mode, and no outliers, so it takes least squares."""
        estimator = self.options.estimator
        if isinstance(estimator, ModalRegression) and not rows.has_no_mode:
            return replace(estimator, bandwidth_rule="auto", spread_rule="auto")
        return LeastSquares()

    def controlled(self, problem: Problem, first: tuple[Fit, ...]) -> Problem:
        X = problem.rows.X.copy()
        X[:, self._controls] = np.column_stack([fit.problem.rows.y - fit.fitted for fit in first])
        return replace(problem, rows=replace(problem.rows, X=X))

    def run(self) -> Estimate:
        """Select in both stages, and keep in both whatever either needs."""
        stages = [self.stage(j) for j in range(self.hidden)]
        first = tuple(stage.run().fit for stage in stages)
        needed = Support().union(*(stages[0].terms.within(fit.free) for fit in first))
        problem = self.controlled(self.problem, first)
        found = (
            Procedure(problem, self.terms, self.start, self.options, self.hidden)
            .exempting(needed)
            .run()
        )
        free = stages[0].terms.free(self.terms.within(fit := found.fit.free))
        if any(len(earlier.free) < len(free) for earlier in first):
            first = tuple(map(_retuned, stages, first, [free] * len(first)))
            moved = replace(found.fit, problem=self.controlled(found.fit.problem, first))
            found = replace(found, fit=_retuned(self, moved, fit))
        selection = replace(self, first=first, second=found.selection)
        return replace(found, first=first, selection=selection)

    def replicate(self, pilot: Fit, counts: Floats) -> Estimate:
        assert self.second is not None
        first = tuple(
            _retuned(self.stage(j), replace(fit, problem=fit.problem.counted(counts)), fit.free)
            for j, fit in enumerate(self.first)
        )
        return self.second.replicate(
            replace(pilot, problem=self.controlled(pilot.problem, first)), counts
        )

    def stacked(self, first: tuple[Fit, ...], fit: Fit, equations: Equations) -> Equations:
        equations = super().stacked(first, fit, equations)
        slope = fit.problem.g.factored(fit.problem.rows.X, fit.beta, fit.free[:0])[1]
        factor = np.where(
            equations.weight > 0, fit.problem.precision * (1.0 if slope is None else slope), 0.0
        )
        for j, earlier in enumerate(first, -self.hidden):
            own = self.stage(j).stacked((), earlier, Equations.of(earlier, earlier.free))
            # How the first stage's parameters lower each row's control, times what that does to g.
            moves = own.basis * (factor / earlier.problem.precision)[:, None]
            effect = np.outer(equations.to_parameters[j], equations.psi @ moves)
            effect -= fit.beta[j] * (equations.basis.T * equations.curvature) @ moves
            equations = equations.stacked(own, effect)
        return equations

    def structural(self, fit: Fit) -> Floats:
        return fit.problem.g.value(self.problem.rows.X, fit.beta)

    def without_rows(self) -> Procedure:
        return Procedure(self.problem, self.terms, self.start, self.options, self.hidden)


def _without_miscodes(Z: Floats, endogenous: Floats) -> Floats:
    """Put an instrument's far values at its median, if that makes it clearly stronger.

    Any function of a valid instrument is valid. Saved first stages depend on this rule.
    """
    centre = np.median(Z, axis=0)
    reach = OUTLIER_CUTOFF * MAD_TO_SD * np.median(np.abs(Z - centre), axis=0)
    trimmed = np.where((np.abs(Z - centre) > reach) & (reach > 0), centre, Z)
    ranks = stats.rankdata(endogenous, axis=0) - (len(Z) + 1) / 2
    before, after = (np.abs(ranks.T @ z).max(axis=0) / z.std(axis=0) for z in (Z, trimmed))
    return np.asarray(np.where(after > _STRONGER * before, trimmed, Z))


def _retuned(procedure: Procedure, fit: Fit, free: Indices) -> Fit:
    estimator, fit = procedure.options.estimator, fit.solved(fit.beta, free, tolerance=LOOSE)
    return estimator.polish(estimator.retune(fit, procedure.start, fit.beta, free, FINAL))
