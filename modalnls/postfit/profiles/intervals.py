"""Profile intervals, calibrated by the sandwich. With parameter j held at t and the rest refitted,

    tau(t)^2 = 2 (loss(t) - loss at the estimate) A_jj / V_jj

where A is the inverse bread and V the covariance. The scale, spread and bandwidth stay fixed. The
interval reaches from the estimate to where |tau| first passes the t quantile (Bates and Watts
1988).

Each side is walked outwards as far as a question needs, in steps that do not depend on the
question. Between two refits, tau is the cubic that has their values and slopes. Zero is one of the
steps, so a p-value cannot contradict an interval.
"""

from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from modalnls._typing import Floats
from modalnls.estimators.parameters import NormalizedMap
from modalnls.postfit.profiles.refits import CLOSE, Point, Refits
from modalnls.postfit.record import Record
from modalnls.postfit.reported import Reported

# A refit this near to a limit, as a share of tau and of its piece, gives the limit five digits.
_NEAR = 0.03
# A piece of the full table is halved if its slopes miss its rise by this share.
_TOLERANCE = 1e-3
# tau has levelled off if doubling the distance would add less than this.
_LEVEL = 0.01
# Past this p-value, tau goes on in a straight line.
_SMALLEST = 1e-4
# A step multiplies the distance by at most 4. A side that takes more steps than this is open.
_MOST_STEPS = 30
# A step is halved while tau leaps, which is the mark of a failed refit. That rejects nothing, so
# after this many halvings the side is left open.
_MOST_HALVINGS = 10
# The level at which Wald's test must reject zero, for a slow g's parameter to keep its sign.
_CERTAIN = 0.001
# tau where g is undefined.
_UNDEFINED = 1e9


class _Entry(NamedTuple):
    """A distance from the estimate, the largest |tau| up to there, and the slope of |tau|."""

    distance: float
    tau: float
    slope: float
    point: Point


def _cubic(left: _Entry, right: _Entry, distance: float) -> float:
    """Interpolate tau. Limits on the slopes keep it monotone (Fritsch and Carlson 1980)."""
    width, rise = right.distance - left.distance, right.tau - left.tau
    first, last = (min(max(end.slope * width, 0.0), 3 * rise) - rise for end in (left, right))
    u = (distance - left.distance) / width
    return (1 - u) * left.tau + u * right.tau + u * (1 - u) * ((1 - u) * first - u * last)


def _crossing(left: _Entry, right: _Entry, level: float) -> float:
    def gap(distance: float) -> float:
        return _cubic(left, right, distance) - level

    return float(optimize.brentq(gap, left.distance, right.distance, xtol=1e-13 * right.distance))


@dataclass
class _Side:
    """The profile in one direction, `sign`. `room` is the distance to the parameter's bound."""

    profile: "Profile"
    sign: int
    room: float
    steps: list[_Entry]
    #: The full table between each step and the one before, and the distance to each level.
    tables: dict[int, list[_Entry]] = field(default_factory=dict)
    reaches: dict[float, float] = field(default_factory=dict)
    halvings: int = 0

    @property
    def zero(self) -> float:
        """The distance to zero; negative if that lies the other way."""
        return -self.sign * self.profile.estimate

    def _entry(
        self, distance: float, left: _Entry, right: _Entry, last_try: bool = True
    ) -> tuple[_Entry, bool]:
        """Refit at this distance, and say whether that went about as `left` led one to expect."""
        profile = self.profile
        assert profile.refits is not None
        expected = 1.5 * (left.tau + max(left.slope, 0) * (distance - left.distance)) + 0.5
        # A curve often changes its form at zero, so the refit stays just short of it.
        short = min(CLOSE * max(distance, profile.error), distance / 2) * (distance == self.zero)
        value = self.steps[0].point.beta[profile.j] + self.sign * (distance - short)
        most = expected**2 / (2 * profile.ratio) if last_try else np.inf
        point = profile.refits.held(profile.j, value, left.point, right.point, most)
        if not point.settled:
            return left._replace(distance=distance, slope=0.0), False
        tau = min(np.sqrt(2 * profile.ratio * max(point.rise, 0.0)), _UNDEFINED)
        slope = self.sign * point.slope * profile.ratio / tau if tau else 0.0
        top = np.inf if right is left else right.tau
        entry = _Entry(distance, min(max(tau + slope * short, left.tau), top), slope, point)
        steepest = max(left.slope, slope) * (distance - left.distance)
        smooth = tau <= min(expected, left.tau + 1.5 * steepest + _NEAR)
        # Where g itself is undefined, the interval ends.
        return entry, smooth or point.rise == np.inf

    def extend(self) -> bool:
        """Take one more step, unless tau is high enough or has levelled off, or at the bound."""
        profile, last = self.profile, self.steps[-1]
        gain, top = last.slope * last.distance, profile.critical(_SMALLEST)
        level = last.distance > max(self.zero, 0) and abs(gain) <= _LEVEL * min(last.tau, 1)
        spent = len(self.steps) > _MOST_STEPS or profile.refits is None
        if spent or level or last.tau >= top or last.distance >= self.room:
            return False
        end = (1 + _NEAR / 2) * profile.critical(0.05) * profile.error
        if last.distance:
            rise = min(2 * last.tau, 1.2 * top - last.tau)
            end = last.distance * (1 + min(max(rise / max(gain, 1e-9), 0.25), 3))
            end = min(end, last.distance + 4 * (last.distance - self.steps[-2].distance))
        end = min(end, self.room, self.zero if last.distance < self.zero else np.inf)
        for tries in range(_MOST_HALVINGS - self.halvings):
            entry, sound = self._entry(end, last, last, tries > 1)
            if sound:
                self.steps.append(entry)
                return True
            end = (last.distance + end) / 2
            self.halvings += 1
        return False

    def _place(self, key: str, target: float) -> int | None:
        """Walk until the distance, or tau, reaches `target`. Return that step, if there is one."""
        while getattr(self.steps[-1], key) < target:
            if not self.extend():
                return None
        return bisect_left([getattr(step, key) for step in self.steps], target, 1)

    def _is_short(self, left: _Entry, right: _Entry) -> bool:
        size = max(abs(end.distance - self.zero) for end in (left, right))
        size = min(max(size, CLOSE * right.distance), right.distance)
        # A slow g is also rough, so finer pieces would show only its noise.
        share = CLOSE**0.5 if self.profile.is_slow else CLOSE
        return right.distance - left.distance <= share * size

    def _halved(self, left: _Entry, right: _Entry) -> list[_Entry]:
        """List the entries after `left`, halving until each piece's slopes account for its rise."""
        width, rise = right.distance - left.distance, right.tau - left.tau
        miss = abs(rise - width * (left.slope + right.slope) / 2)
        miss += _NEAR * (width * (left.slope - right.slope)) ** 2 / (rise + _TOLERANCE)
        if min(miss, rise) <= _TOLERANCE * (1 + rise) or self._is_short(left, right):
            return [right]
        middle = self._entry(left.distance + width / 2, left, right)[0]
        return self._halved(left, middle) + self._halved(middle, right)

    def table(self, place: int) -> list[_Entry]:
        """Return the full table from the step before `place` to that one."""
        if place not in self.tables:
            left, right = self.steps[place - 1 : place + 1]
            self.tables[place] = [left, *self._halved(left, right)]
        return self.tables[place]

    def _piece(self, place: int, key: str, target: float) -> tuple[_Entry, _Entry]:
        table = self.table(place)
        end = bisect_left([getattr(entry, key) for entry in table], target, 1)
        return table[end - 1], table[end]

    @property
    def _last_slope(self) -> float:
        """The slope with which tau goes on after the walk has ended."""
        last = self.steps[-1]
        return max(last.slope, 0.0) * (last.tau >= self.profile.critical(_SMALLEST))

    def tau(self, distance: float) -> float:
        """Return |tau| at this distance."""
        if not distance:
            return 0.0
        if (place := self._place("distance", distance)) is None:
            return self.steps[-1].tau + self._last_slope * (distance - self.steps[-1].distance)
        if self.steps[place].distance == distance:
            return self.steps[place].tau
        return _cubic(*self._piece(place, "distance", distance), distance)

    def reach(self, level: float) -> float:
        """Return the distance at which |tau| reaches this level; infinite if it never does."""
        if level not in self.reaches:
            self.reaches[level] = self._reach(level)
        return self.reaches[level]

    def _reach(self, level: float) -> float:
        if (place := self._place("tau", level)) is None:
            last, slope = self.steps[-1], self._last_slope
            return last.distance + (level - last.tau) / slope if slope else np.inf
        if self.profile.refits is None:
            return _crossing(*self._piece(place, "tau", level), level)
        left, right = self.steps[place - 1 : place + 1]
        for tries in count():
            distance, width = _crossing(left, right, level), right.distance - left.distance
            near = min(left, right, key=lambda end: abs(end.distance - distance))
            close = abs(near.distance - distance) / width, abs(near.tau / level - 1)
            if max(close) < _NEAR or self._is_short(left, right):
                break
            if close[0] < _NEAR or tries > 2:
                # The piece is far from a cubic, as where g becomes undefined.
                distance = left.distance + width / 2
            entry = self._entry(distance, left, right)[0]
            left, right = (entry, right) if entry.tau < level else (left, entry)
        return distance


class Profile:
    """One parameter's profile. Nothing is refitted until a limit or a p-value is asked for."""

    def __init__(self, refits: Refits, j: int, estimate: float, error: float, df: float) -> None:
        self.refits: Refits | None = refits
        self.j = j
        self.estimate = estimate
        self.error = error
        self.df = df
        self.bounds = refits.limits[0][j], refits.limits[1][j]
        self.is_slow = refits.fit.problem.g.is_slow
        self.ratio = abs(refits.inverse_bread[j]) / error**2

    @cached_property
    def _sides(self) -> list[_Side]:
        assert self.refits is not None
        point = self.refits.point(self.refits.base, self.j)
        first = _Entry(0.0, 0.0, 1 / self.error, point)
        ends = self.refits.fit.problem.clip(np.outer([-np.inf, np.inf], np.ones(len(point.beta))))
        rooms = np.abs(ends[:, self.j] - point.beta[self.j])
        return [_Side(self, sign, room, [first]) for sign, room in zip((-1, 1), rooms, strict=True)]

    def critical(self, alpha: float) -> float:
        """Return the t quantile for an interval at the level 1 - `alpha`."""
        return float(-special.stdtrit(self.df, alpha / 2))

    @np.errstate(all="ignore")
    def tau(self, value: float) -> float:
        """Return the signed root at this value."""
        side, distance = self._sides[int(value > self.estimate)], abs(value - self.estimate)
        if not self.bounds[0] <= value <= self.bounds[1]:
            return side.sign * np.inf
        return side.sign * side.tau(distance)

    def pvalue(self) -> float:
        """Test that the parameter is zero. A bound just short of zero stands for zero."""
        nearest = np.clip(0.0, *self.bounds)
        value = nearest * (abs(nearest) < CLOSE * abs(self.estimate))
        return float(2 * special.stdtr(self.df, -abs(self.tau(value))))

    @np.errstate(all="ignore")
    def _reaches(self, level: float) -> Floats:
        return np.array([side.reach(level) for side in self._sides])

    def limits(self, alpha: float) -> Floats:
        """Return the interval. A side that the data do not bound ends at the parameter's bound."""
        return np.clip(self.estimate + self._reaches(self.critical(alpha)) * [-1, 1], *self.bounds)

    def span(self, alpha: float, multiple: float) -> Floats:
        """Return a finite range that holds the interval, and reaches to a multiple of its level."""
        level = self.critical(alpha)
        inner = np.nan_to_num(self._reaches(level), posinf=multiple * level * self.error)
        reaches = np.minimum(self._reaches(multiple * level), multiple**2 * inner)
        return np.clip(self.estimate + reaches * [-1, 1], *self.bounds)

    @np.errstate(all="ignore")
    def release(self) -> None:
        """Complete the tables, and let go of the rows."""
        for side in self._sides:
            while side.extend():
                pass
            for place in range(1, len(side.steps)):
                side.table(place)
        for alpha in (0.01, 0.05, 0.1):
            self.limits(alpha)
        self.refits = None


class _ShareProfile(Profile):
    """A share that is profiled as its logit."""

    def __init__(self, refits: Refits, j: int, error: float, df: float) -> None:
        logit = refits.fit.beta[j]
        super().__init__(refits, j, logit, error / special.expit([logit, -logit]).prod(), df)

    def tau(self, value: float) -> float:
        return super().tau(np.nan_to_num(special.logit(value)))

    def limits(self, alpha: float) -> Floats:
        return np.asarray(special.expit(super().limits(alpha)))

    def span(self, alpha: float, multiple: float) -> Floats:
        return np.asarray(special.expit(super().span(alpha, multiple)))


@np.errstate(all="ignore")
def profiles(record: Record, reported: Reported, positions: list[int]) -> dict[int, Profile]:
    """Prepare the profiles of these parameters."""
    fit, parameters, found = record.fit, record.parameters, {}
    # A slow g's parameter keeps its sign, unless that is in doubt.
    critical = -special.stdtrit(reported.dfs, _CERTAIN / 2) * reported.errors
    certain = np.zeros(len(fit.beta), dtype=bool)
    if (signs := fit.problem.g.signs) is not None:
        certain[: len(critical)] = reported.params * np.sign(signs[: len(critical)]) > critical
    sizes = np.full(len(fit.beta), np.nan)
    sizes[: len(critical)] = reported.errors
    hint = record.procedure.start.hint
    sizes = np.abs(fit.beta) + (sizes if hint is None else np.where(hint == 0, sizes, np.abs(hint)))
    refits = Refits(fit, certain, sizes)
    for j in positions:
        error, df = reported.errors[j], reported.dfs[j]
        if isinstance(parameters, NormalizedMap) and j in parameters.moved:
            plain = Refits(parameters.in_users_units(fit), certain, sizes)
            own = Profile(plain, j, reported.params[j], error, df)
            found[j] = _ShareProfile(plain, j, error, df) if j == parameters.moved[1] else own
        else:
            found[j] = Profile(refits, j, reported.params[j], error, df)
    return found
