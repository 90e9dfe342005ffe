"""The modal estimator: a high-breakdown start, then the scale, the spread and the bandwidth."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from modalnls._typing import Floats, Indices, Mask
from modalnls.core.fit import Fit
from modalnls.core.losses import Modal
from modalnls.core.objective import Objective
from modalnls.core.problem import Problem
from modalnls.core.rows import Rows, representative
from modalnls.core.solver import LOOSE, solve
from modalnls.estimators.base import FINAL, REJECTED, ROUGH, Estimator, Stage, Start, TuningCurve
from modalnls.estimators.modal import bandwidth as bandwidths
from modalnls.estimators.modal.anchor import Anchor
from modalnls.estimators.modal.search import Search
from modalnls.estimators.modal.spread import Spread
from modalnls.estimators.modal.spread_choice import choose_spread
from modalnls.estimators.modal.tuning import scale_block
from modalnls.estimators.scale import robust_scale
from modalnls.estimators.screen import Suspects
from modalnls.functions.absorbed import Absorbed
from modalnls.functions.index import Linear
from modalnls.inference.checks import skewness
from modalnls.inference.equations import Block, Equations

# The estimate hardly depends on the scale, so this leaves it right to about eight digits.
_ANCHOR_TOLERANCE = 1e-5
# A spread that was chosen on the pilot stands if selection moves the fit by this share of a
# variance.
_SAME_RESIDUALS = 0.05


@dataclass(frozen=True, eq=False)
class ModalFit(Fit):
    """A fit that remembers the rows that the screen held out, and those that its spread is for.

    `spread_rows` is None until every kind of term has been tried.
    """

    loss: Modal
    spread: Spread | None = None
    suspects: Suspects | None = None
    spread_rows: Rows | None = None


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
        return self._tune(*Search.of(problem, start, len(free)).run(free, self._with_spread), stage)

    def retune(self, fit: Fit, start: Start, beta: Floats, free: Indices, stage: Stage) -> Fit:
        assert isinstance(fit, ModalFit) and fit.suspects is not None
        search, used = Search(fit.problem.with_spread(None), start, fit.suspects), fit.used
        anchor = Anchor(used, free, beta, used.fitted(beta), fit.scale, fit.spread, fit.solution)
        same = fit.spread_rows is fit.problem.rows and len(free) <= len(fit.free)
        same = same and _has_same_residuals(fit, anchor.fitted)
        kept, anchor = search.gather(fit.kept, anchor)
        return self._tune(search, kept, anchor, stage, not same)

    def _with_spread(self, anchor: Anchor, factors: Sequence[Indices] | None = None) -> Anchor:
        if self.spread_rule == "constant" or not isinstance(self.bandwidth_rule, str):
            return anchor
        # An absorbed level holds its own rows' errors, so skew would pass for a spread along it.
        additive = isinstance(g := anchor.problem.g, Absorbed) and isinstance(g.inner, Linear)
        return choose_spread(anchor, factors, self.spread_rule == "varying", not additive)

    def _tune(
        self, search: Search, kept: Mask, anchor: Anchor, stage: Stage, chooses_spread: bool = True
    ) -> Fit:
        problem, suspects, free = search.problem, search.suspects, anchor.free
        # Rows that are still out may yet return, and the procedure solves exactly after that.
        tolerance = stage.tolerance if kept.all() or stage is not FINAL else LOOSE
        if not isinstance(self.bandwidth_rule, str):
            used, loss = anchor.problem, Modal(self.bandwidth_rule)
            solution = solve(Objective(used, loss), anchor.beta, free, tolerance=tolerance)
            scale = robust_scale(used.rows, used.around(solution.fitted), len(free))
            return ModalFit(problem, kept, loss, free, solution, scale, None, suspects)
        accuracy = min(max(10 * stage.tolerance, _ANCHOR_TOLERANCE), LOOSE)
        anchor = settled = anchor.settled(accuracy)
        if chooses_spread:
            # A rough fit may lack terms, whose effects would pass for a spread along their columns.
            anchor = self._with_spread(settled, None if stage is ROUGH else search.start.factors)
        if anchor is not settled:
            # Under another spread, other rows may be explained.
            kept, anchor = search.gather(kept, anchor)
            anchor = anchor.settled(accuracy)
        used, scale = anchor.problem, anchor.scale
        if anchor.spread is not None:
            spread = anchor.on(problem).problem.spread
            assert spread is not None
            spread[kept] = used.spread
            problem = problem.with_spread(spread)
        if self.bandwidth_rule == "mode":
            loss, solution = bandwidths.narrow(used, anchor.beta, scale, free, stage.tolerance)
        else:
            loss = bandwidths.efficient(
                representative(anchor.studentized.residuals, used.rows.counts), scale, stage
            )
            solution = solve(
                Objective(used, loss),
                anchor.beta,
                free,
                tolerance=tolerance,
                warm=True,
                after=anchor.solution,
            )
        rows = None if stage is ROUGH else problem.rows
        return ModalFit(problem, kept, loss, free, solution, scale, anchor.spread, suspects, rows)

    def tuning_equations(self, fit: Fit, equations: Equations) -> Block | None:
        if self.bandwidth_rule != "auto" or self.is_exact(fit):
            return None
        return scale_block(fit, equations, self.bandwidth(fit))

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


def _has_same_residuals(fit: Fit, fitted: Floats) -> bool:
    moves = np.abs(fitted - fit.solution.fitted) * fit.used.precision / fit.scale
    weight = fit.terms.weight
    return bool(weight @ np.minimum(moves, 1e3) ** 2 < _SAME_RESIDUALS * weight.sum())
