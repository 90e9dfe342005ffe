import warnings

import numpy as np
import pytest

from benchmarks import limits, robustness
from benchmarks.designs import with_constant
from modalnls import LeverageWarning, PenalizedModalNLS
from tests.seeds import generator

pytestmark = pytest.mark.filterwarnings("ignore::modalnls.ModalNLSWarning")


def doubts(result):
    return [note for note in result.summary().notes if note.startswith("Possible outliers")]


def test_a_cluster_too_large_to_reject_is_named_with_the_right_estimate():
    found = []
    for seed in range(6):
        findings = robustness.leverage(generator(seed), 0.45).fit().findings
        found += [str(w) for w in findings if isinstance(w, LeverageWarning)]
    assert len(found) >= 5
    for text in found:
        assert "of the rows form a separate group, with x1 above" in text
        assert float(text.split("x1 is ")[1].split(",")[0]) == pytest.approx(1, abs=0.25)


def test_two_groups_on_one_line_are_no_fault(rng):
    x = rng.normal(size=300) + 10 * (np.arange(300) < 120)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = PenalizedModalNLS(1 + x + rng.normal(size=300), with_constant(x)).fit()
    assert result.params[1] == pytest.approx(1, abs=0.05)


def test_outliers_that_hide_each_other_are_rejected_or_named():
    outcomes = [limits.few_rows(generator(seed)) for seed in range(25)]
    notes = [doubts(result) for result, missed in outcomes if missed]
    assert 2 * sum(map(bool, notes)) >= len(notes) > 0
    assert sum("row 0, row 1, row 2" in note[0] for note in notes if note) >= 1


def test_normal_errors_are_seldom_doubted():
    count = 0
    for rng in map(generator, range(25)):
        X = with_constant(rng.normal(size=(30, 3)))
        count += len(doubts(PenalizedModalNLS(X[:, 1] + rng.normal(size=30), X).fit(None)))
    assert count <= 2
