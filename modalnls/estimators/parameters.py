"""The one map from the solver's parameters to those that the user sees."""

from dataclasses import dataclass

from modalnls._typing import Floats, Mask
from modalnls.core.algebra import marked
from modalnls.core.fit import Fit


@dataclass(frozen=True)
class ParameterMap:
    """Reports the solver's first `size` parameters as they are."""

    size: int

    def values(self, beta: Floats, like: Floats | None = None) -> Floats:
        """Return the reported parameters; where their sign is arbitrary, that of `like`."""
        return beta[: self.size]

    def changes(self, beta: Floats, steps: Floats) -> Floats:
        """Return the map's Jacobian at `beta`, times `steps`."""
        return steps[: self.size]

    def touched(self, chosen: Mask) -> Mask:
        """Mark the reported parameters that depend on these of the solver's."""
        return chosen[: self.size]

    @property
    def shown(self) -> int:
        """How many of the solver's first parameters the reported ones depend on."""
        return self.size

    def selected(self, fit: Fit) -> Mask:
        """Mark what was kept: the reported parameters, and then anything else that is selected."""
        return marked(fit.selected, len(fit.beta))[: self.size]

    def fixed(self, fit: Fit) -> dict[str, Mask]:
        """Mark the kept parameters that have no error, by the reason."""
        return {"is at its bound, where the usual tests do not apply": self.touched(fit.on_bound())}
