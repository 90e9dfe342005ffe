"""The modal estimator: a high-breakdown start, then the scale, the spread and the bandwidth."""

from dataclasses import dataclass, replace

import numpy as np

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.fit import Fit
from modalnls.core.losses import Modal
from modalnls.core.objective import Objective
from modalnls.core.problem import Problem
from modalnls.core.solver import solve
from modalnls.estimators.base import REJECTED, Estimator, Stage, Start, TuningCurve
from modalnls.estimators.descent import search_rows
from modalnls.estimators.modal import bandwidth as bandwidths
from modalnls.estimators.modal.anchor import Anchor, iterate, narrowest
from modalnls.estimators.modal.readmission import readmit, rescue_levels
from modalnls.estimators.modal.spread import Spread, choose_spread, spread_varies
from modalnls.estimators.scale import robust_scale
from modalnls.estimators.screen import Suspects, screen
from modalnls.estimators.start import robust_start, rough_start
from modalnls.inference.checks import skewness

# The spread is tested, and its form chosen, on this many rows; its exponent is then fitted on all.
_SPREAD_ROWS = 5000
_SPREAD_ROWS_PER_PARAMETER = 5
# The estimate hardly depends on the scale, so this leaves it right to about nine digits.
_ANCHOR_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class ModalFit(Fit):
    """A fit that remembers which rows the screen of X held out."""

    loss: Modal
    spread: Spread | None = None
    suspects: Suspects | None = None


@dataclass(frozen=True)
class ModalRegression(Estimator):
    """The modal loss, with a high-breakdown start.

    Attributes
    ----------
    bandwidth_rule : "auto", "mode" or float
    spread_rule : "auto", "constant" or "varying"
    """

    bandwidth_rule: str | float = "auto"
    spread_rule: str = "auto"

    rejects = drawn_to_mass_point = True

    @property
    def may_exclude(self) -> bool:  # type: ignore[override]
        """A given bandwidth defines the estimator on all rows, so none stays out."""
        return isinstance(self.bandwidth_rule, str)

    def pilot(self, problem: Problem, start: Start, free: Indices, stage: Stage) -> Fit:
        if start.exact is not None:
            nobody = Suspects(np.zeros(len(problem), dtype=bool), [])
            anchor = Anchor(start.exact, reference=start.exact)
            return self._tune(problem, ~nobody.rows, nobody, anchor, free, stage)
        rows = search_rows(len(free))
        suspects = start.suspects or screen(problem, len(free), rows)
        inner = problem.subset(~suspects.rows).thinned(rows)
        guesses = start.guesses(inner, free)
        anchor = Anchor(rough_start(inner, guesses, free))
        # Under one scale, a search would favour the rows with the least spread and fit them alone.
        if spread := self._find_spread(inner, anchor.beta, free):
            weighed = Anchor(anchor.beta, None, spread).weigh(inner)
            anchor = Anchor(rough_start(weighed, [anchor.beta, *guesses], free), None, spread)
            anchor = replace(anchor, spread=self._find_spread(inner, anchor.beta, free) or spread)
        beta = robust_start(anchor.weigh(inner), anchor.beta, free)
        anchor = replace(anchor, beta=beta, reference=anchor.beta)
        anchor = self._settle(inner, anchor, free, 0.1)
        kept, anchor = self._gather(problem, start, ~suspects.rows, suspects, anchor, free)
        return self._tune(problem, kept, suspects, anchor, free, stage)

    def retune(self, fit: Fit, start: Start, beta: Floats, free: Indices, stage: Stage) -> Fit:
        assert isinstance(fit, ModalFit) and fit.suspects is not None
        problem, kept = fit.problem.with_spread(None), fit.kept
        anchor = Anchor(beta, fit.scale, fit.spread, fit.beta, fit.solution)
        if start.exact is None:
            kept, anchor = self._gather(problem, start, kept, fit.suspects, anchor, free)
        return self._tune(problem, kept, fit.suspects, anchor, free, stage)

    def _gather(
        self,
        problem: Problem,
        start: Start,
        kept: Mask,
        suspects: Suspects,
        anchor: Anchor,
        free: Indices,
    ) -> tuple[Mask, Anchor]:
        """Bring rows back in rounds, so that the fit can work its way out along a long tail."""
        for _ in range(8):
            assert anchor.scale is not None
            weighed = anchor.weigh(problem)
            beta = rescue_levels(
                weighed, start.factor_levels, kept, anchor.beta, anchor.scale, free
            )
            welcome, beta = readmit(weighed, kept, suspects, replace(anchor, beta=beta), free)
            grew = (welcome & ~kept).any()
            kept, anchor = welcome, replace(anchor, beta=beta)
            if not grew or kept.all():
                break
            anchor = self._settle(problem.subset(kept), anchor, free, 0.1)
        return kept, anchor

    def _settle(self, problem: Problem, anchor: Anchor, free: Indices, tolerance: float) -> Anchor:
        """Test the spread, then iterate the fit, its scale and its spread to their joint limit."""
        if anchor.scale is None or anchor.spread is None:
            anchor = iterate(problem, anchor, free, tolerance)
        pooled = anchor.scale if anchor.spread is None else None
        spread = self._find_spread(problem, anchor.beta, free, pooled)
        if spread is None and anchor.spread is None:
            return anchor
        return iterate(problem, replace(anchor, scale=None, spread=spread), free, tolerance)

    def _find_spread(
        self, problem: Problem, beta: Floats, free: Indices, scale: float | None = None
    ) -> Spread | None:
        if self.spread_rule == "constant" or not isinstance(self.bandwidth_rule, str):
            return None
        problem = problem.thinned(_SPREAD_ROWS)
        fitted = problem.fitted(beta)
        residuals = problem.around(fitted)
        scale = scale or robust_scale(problem.rows, residuals, len(free), tolerance=0.01)
        if scale <= problem.rows.resolution:
            return None
        if self.spread_rule == "auto" and not (
            len(problem) >= _SPREAD_ROWS_PER_PARAMETER * len(free)
            and spread_varies(fitted, residuals, scale)
            # Rows with leverage have small residuals whatever their spread.
            and spread_varies(
                fitted,
                bandwidths.corrected_residuals(narrowest(problem, scale), beta, free, fitted),
                scale,
            )
        ):
            return None
        return choose_spread(problem, fitted, len(free))

    def _tune(
        self,
        problem: Problem,
        kept: Mask,
        suspects: Suspects,
        anchor: Anchor,
        free: Indices,
        stage: Stage,
    ) -> Fit:
        tolerance, used = stage.tolerance, problem.subset(kept)
        if isinstance(self.bandwidth_rule, str):
            anchor = self._settle(used, anchor, free, max(tolerance, _ANCHOR_TOLERANCE))
            assert anchor.scale is not None and anchor.solution is not None
            if anchor.spread is not None:
                problem = anchor.weigh(problem)
                used = problem.subset(kept)
            scale, first = anchor.scale, anchor.solution
            if self.bandwidth_rule == "mode":
                loss, solution = bandwidths.narrow(used, anchor.beta, scale, free, tolerance)
            else:
                loss, solution = bandwidths.widen(used, first, scale, free, tolerance, stage.slack)
        else:
            loss = Modal(self.bandwidth_rule)
            solution = solve(Objective(used, loss), anchor.beta, free, tolerance=tolerance)
            scale = robust_scale(used.rows, used.around(solution.fitted), len(free))
        return ModalFit(problem, kept, loss, free, solution, scale, anchor.spread, suspects)

    def bandwidth(self, fit: Fit) -> float:
        assert isinstance(fit.loss, Modal)
        return fit.loss.bandwidth

    def tuning_curve(self, fit: Fit) -> TuningCurve:
        chosen, searched = self.bandwidth(fit) / fit.scale, bandwidths.MULTIPLES
        multiples = np.geomspace(min(1, 0.8 * chosen), max(6, 1.2 * chosen), 60)
        residuals = bandwidths.corrected_residuals(
            fit.objective, fit.beta, fit.free, fit.solution.fitted
        )
        variances = bandwidths.relative_variance(residuals / fit.scale, multiples)
        return TuningCurve(multiples, variances, (searched[0], searched[-1]))

    def facts(self, fit: Fit) -> list[tuple[str, float | str]]:
        return [("Bandwidth:", self.bandwidth(fit)), ("Spread:", str(fit.spread or "constant"))]

    def notes(self, fit: Fit) -> list[str]:
        if self.bandwidth_rule == "mode":
            return ["The fit estimates the conditional mode, not the mean."]
        if not (skew := skewness(fit)):
            return []
        return [
            f"The residuals are skewed to the {'right' if skew > 0 else 'left'}. The fit estimates "
            'a centre between the conditional mode and mean, not the mean; bandwidth="mode" '
            "estimates the mode."
        ]

    def failure(self, fit: Fit) -> str | None:
        rejected, n = int((fit.weights < REJECTED).sum()), len(fit.weights)
        if 2 * rejected <= n or self.bandwidth_rule == "mode":
            return None
        return (
            f"The bandwidth rejects {rejected} of the {n} rows, so the fit describes a minority of "
            "the data. Try a wider bandwidth or another start."
        )
