"""Selection, accuracy and coverage of the default fit at n = 400, p = 12."""

from collections.abc import Callable
from functools import partial

from numpy.random import Generator

from benchmarks import designs
from benchmarks.runner import Runner
from benchmarks.table import Row, failures, mean, share


def _trial(design: Callable[[Generator], designs.Draw], rng: Generator) -> dict[str, float]:
    draw = design(rng)
    oracle = draw.oracle()
    return {**draw.score(draw.fit()), "oracle": oracle.score(oracle.fit(penalty=None))["squares"]}


def default(runner: Runner) -> list[Row]:
    """Default settings, 500 draws a row."""
    cases = {("expmodel", law): partial(designs.paper, errors=law) for law in designs.ERRORS}
    cases |= {
        ("shifted_expmodel", law): partial(designs.shifted, errors=law) for law in designs.ERRORS
    }
    cases["linear, moderate", "normal"] = partial(designs.moderate)
    rows = []
    for (name, law), design in cases.items():
        results = runner.run(f"{name} {law}", partial(_trial, design), 500)
        ratio = results["squares"].sum() / results["oracle"].sum()
        rows.append(
            {
                "design": name,
                "errors": law,
                "C": mean(results["C"]),
                "IC": f"{results['IC'].mean():.3f}",
                "noise kept": share(results["noise"]),
                "RMSE / oracle's": f"{ratio**0.5:.3f}",
                "coverage": mean(results["coverage"]),
                "failed": failures(results),
            }
        )
    return rows


TABLES = [default]
