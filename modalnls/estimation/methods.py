"""How each estimator finds its start and tunes its loss. Selection is the same for all."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from modalnls._typing import Floats, Indices, Mask
from modalnls.estimation import bandwidth as bandwidths
from modalnls.estimation.anchor import Anchor, corrected, iterate
from modalnls.estimation.losses import Loss, Modal, Squared
from modalnls.estimation.mstep import Shrinkage
from modalnls.estimation.rows import readmit, rescue_levels
from modalnls.estimation.sample import Sample
from modalnls.estimation.scale import robust_scale
from modalnls.estimation.screen import Suspects, screen
from modalnls.estimation.solver import LOOSE, TIGHT, Solution, solve
from modalnls.estimation.spread import Spread, choose_spread, spread_varies
from modalnls.estimation.start import least_squares_start, robust_start, rough_start, search_rows

# The spread is tested, and its form chosen, on this many rows; its exponent is then fitted on all.
_SPREAD_ROWS = 5000
_SPREAD_ROWS_PER_PARAMETER = 5
# The estimate hardly depends on the scale, so this leaves it right to about nine digits.
_ANCHOR_TOLERANCE = 1e-6


class Stage(NamedTuple):
    """How exactly a fit is tuned, and how far it may widen the bandwidth beyond the best."""

    tolerance: float
    slack: float = 0.0


#: A step of a search; the fit that selection starts from; the fit that is reported. Taking the
#: very lowest point of a noisy variance curve would flatter the last one's standard errors.
ROUGH, PILOT, FINAL = Stage(LOOSE), Stage(1e-4), Stage(TIGHT, 0.4)


@dataclass(frozen=True)
class Start:
    """What the user and the mean function know before the fit.

    `exact` replaces the search. `levels` lists the rows of each factor level and dummy.
    `suspects` replaces the screen of X.
    """

    hint: Floats | None = None
    exact: Floats | None = None
    levels: Sequence[Indices] = ()
    suspects: Suspects | None = None

    def guesses(self, sample: Sample, free: Indices, size: int) -> list[Floats]:
        """List the hint, then the mean function's own guesses, with zeros outside `free`."""
        given = [] if self.hint is None else [self.hint]
        rows = sample.thinned(search_rows(len(free)))
        guesses = [*given, *sample.g.guesses(rows.columns(), rows.y)] or [np.zeros(size)]
        mask = np.isin(np.arange(size), free)
        return [np.where(mask & np.isfinite(guess), guess, 0.0) for guess in guesses]


@dataclass(frozen=True)
class Tuned:
    """An unpenalized fit of the parameters at `free`, with the loss that was tuned for it.

    `sample` holds every row, with the fitted spread in its precision; `kept` marks those used.
    """

    sample: Sample
    kept: Mask
    loss: Loss
    free: Indices
    solution: Solution
    scale: float
    spread: Spread | None = None
    suspects: Suspects | None = field(default=None, repr=False)

    @cached_property
    def used(self) -> Sample:
        """The rows that take part."""
        return self.sample.subset(self.kept)

    @property
    def beta(self) -> Floats:
        """The parameters."""
        return self.solution.beta


class Method(ABC):
    """A loss, with the way to start and tune it."""

    #: Whether rows set aside may stay out of the final fit, if they would move it.
    may_exclude: bool = False

    @abstractmethod
    def pilot(self, sample: Sample, start: Start, free: Indices, size: int, stage: Stage) -> Tuned:
        """Find and tune the fit from nothing."""

    @abstractmethod
    def retune(
        self,
        sample: Sample,
        start: Start,
        previous: Tuned,
        beta: Floats,
        free: Indices,
        stage: Stage,
    ) -> Tuned:
        """Tune again for another set of parameters, starting at `beta`."""

    def polish(self, fit: Tuned, shrinkage: Shrinkage | None = None) -> Tuned:
        """Move from the smooth loss's solution to the estimator's, where they differ."""
        return fit


class LeastSquares(Method):
    """Least squares, which has nothing to tune."""

    def pilot(self, sample: Sample, start: Start, free: Indices, size: int, stage: Stage) -> Tuned:
        beta = start.exact
        if beta is None:
            beta = least_squares_start(sample, start.guesses(sample, free, size), free)
        return self._fit(sample, beta, free, stage)

    def retune(
        self,
        sample: Sample,
        start: Start,
        previous: Tuned,
        beta: Floats,
        free: Indices,
        stage: Stage,
    ) -> Tuned:
        return self._fit(sample, beta, free, stage)

    def _fit(self, sample: Sample, beta: Floats, free: Indices, stage: Stage) -> Tuned:
        solution = solve(sample, Squared(), beta, free, tolerance=stage.tolerance)
        scale = float(np.sqrt(2 * solution.loss / (len(sample) - len(free))))
        kept = np.ones(len(sample), dtype=bool)
        return Tuned(sample, kept, Squared(), free, solution, scale)


@dataclass(frozen=True)
class ModalRegression(Method):
    """The modal loss, with a high-breakdown start.

    Attributes
    ----------
    bandwidth : "auto", "mode" or float
    spread : "auto", "constant" or "varying"
    """

    bandwidth: str | float = "auto"
    spread: str = "auto"

    @property
    def may_exclude(self) -> bool:  # type: ignore[override]
        """A given bandwidth defines the estimator on all rows, so none stays out."""
        return isinstance(self.bandwidth, str)

    def pilot(self, sample: Sample, start: Start, free: Indices, size: int, stage: Stage) -> Tuned:
        if start.exact is not None:
            nobody = Suspects(np.zeros(len(sample), dtype=bool), [])
            return self._tune(
                sample,
                ~nobody.rows,
                nobody,
                Anchor(start.exact, reference=start.exact),
                free,
                stage,
            )
        rows = search_rows(len(free))
        suspects = start.suspects or screen(sample, len(free), rows)
        inner = sample.subset(~suspects.rows).thinned(rows)
        guesses = start.guesses(inner, free, size)
        anchor = Anchor(rough_start(inner, guesses, free))
        # Under one scale, a search would favour the rows with the least spread and fit them alone.
        if spread := self._find_spread(inner, anchor.beta, free):
            weighed = Anchor(anchor.beta, None, spread).weigh(inner)
            anchor = Anchor(rough_start(weighed, [anchor.beta, *guesses], free), None, spread)
            anchor = replace(anchor, spread=self._find_spread(inner, anchor.beta, free) or spread)
        beta = robust_start(anchor.weigh(inner), anchor.beta, free)
        anchor = replace(anchor, beta=beta, reference=anchor.beta)
        anchor = self._settle(inner, anchor, free, 0.1)
        kept, anchor = self._gather(sample, start, ~suspects.rows, suspects, anchor, free)
        return self._tune(sample, kept, suspects, anchor, free, stage)

    def retune(
        self,
        sample: Sample,
        start: Start,
        previous: Tuned,
        beta: Floats,
        free: Indices,
        stage: Stage,
    ) -> Tuned:
        assert previous.suspects is not None
        kept, anchor = previous.kept, Anchor(beta, previous.scale, previous.spread, previous.beta)
        if start.exact is None:
            kept, anchor = self._gather(sample, start, kept, previous.suspects, anchor, free)
        return self._tune(sample, kept, previous.suspects, anchor, free, stage)

    def _gather(
        self,
        sample: Sample,
        start: Start,
        kept: Mask,
        suspects: Suspects,
        anchor: Anchor,
        free: Indices,
    ) -> tuple[Mask, Anchor]:
        """Bring rows back in rounds, so that the fit can work its way out along a long tail."""
        for _ in range(8):
            assert anchor.scale is not None
            weighed = anchor.weigh(sample)
            beta = rescue_levels(weighed, start.levels, kept, anchor.beta, anchor.scale, free)
            welcome, beta = readmit(weighed, kept, suspects, beta, anchor.scale, free)
            grew = (welcome & ~kept).any()
            kept, anchor = welcome, replace(anchor, beta=beta)
            if not grew or kept.all():
                break
            anchor = self._settle(sample.subset(kept), anchor, free, 0.1)
        return kept, anchor

    def _settle(self, sample: Sample, anchor: Anchor, free: Indices, tolerance: float) -> Anchor:
        """Test the spread, then iterate the fit, its scale and its spread to their joint limit."""
        if anchor.scale is None or anchor.spread is None:
            anchor = iterate(sample, anchor, free, tolerance)
        pooled = anchor.scale if anchor.spread is None else None
        spread = self._find_spread(sample, anchor.beta, free, pooled)
        if spread is None and anchor.spread is None:
            return anchor
        return iterate(sample, replace(anchor, scale=None, spread=spread), free, tolerance)

    def _find_spread(
        self, sample: Sample, beta: Floats, free: Indices, scale: float | None = None
    ) -> Spread | None:
        if self.spread == "constant" or not isinstance(self.bandwidth, str):
            return None
        sample = sample.thinned(_SPREAD_ROWS)
        fitted, residuals = sample.fitted(beta), sample.residuals(beta)
        scale = scale or robust_scale(sample, residuals, len(free), tolerance=0.01)
        if scale <= sample.resolution:
            return None
        if self.spread == "auto" and not (
            len(sample) >= _SPREAD_ROWS_PER_PARAMETER * len(free)
            and spread_varies(fitted, residuals, scale)
            # Rows with leverage have small residuals whatever their spread.
            and spread_varies(fitted, corrected(sample, beta, scale, free), scale)
        ):
            return None
        return choose_spread(sample, fitted, len(free))

    def _tune(
        self,
        sample: Sample,
        kept: Mask,
        suspects: Suspects,
        anchor: Anchor,
        free: Indices,
        stage: Stage,
    ) -> Tuned:
        tolerance = stage.tolerance
        if isinstance(self.bandwidth, str):
            anchor = self._settle(
                sample.subset(kept), anchor, free, max(tolerance, _ANCHOR_TOLERANCE)
            )
            assert anchor.scale is not None
            sample, scale = anchor.weigh(sample), anchor.scale
            arguments = sample.subset(kept), anchor.beta, scale, free, tolerance
            if self.bandwidth == "mode":
                loss, solution = bandwidths.narrow(*arguments)
            else:
                loss, solution = bandwidths.widen(*arguments, stage.slack)
        else:
            used, loss = sample.subset(kept), Modal(self.bandwidth)
            solution = solve(used, loss, anchor.beta, free, tolerance=tolerance)
            scale = robust_scale(used, used.residuals(solution.beta), len(free))
        return Tuned(sample, kept, loss, free, solution, scale, anchor.spread, suspects)
