"""What the summary says."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from modalnls._typing import Mask
from modalnls.core.algebra import marked
from modalnls.core.spread import SpreadModel
from modalnls.data.dataset import Dataset
from modalnls.data.factors import Factors
from modalnls.estimators.quasi_likelihood import QuasiLikelihood
from modalnls.exceptions import listing
from modalnls.functions.index import IndexFunction, expmodel
from modalnls.inference.absorbed import Absorption
from modalnls.postfit.comparison import least_squares
from modalnls.postfit.diagnosis import cluster_effects
from modalnls.postfit.rejection import leverage_note
from modalnls.postfit.reported import Reported
from modalnls.results.estimates import describe_set
from modalnls.results.render import Facts, Summary, Table, estimates_table, number

if TYPE_CHECKING:
    from modalnls.results.base import Results
    from modalnls.results.fitted import Fitted

_FORM_LEVEL = 0.01
_MOST_NAMED = 40
_MOST_WIDENED = 6
_DROPPED_LEVEL = 0.05
_MOST_DROPPED = 12
# Least squares is shown if it is this many errors away, which on clean data it never is, and this
# share of the estimate.
_GAP_ERRORS, _GAP_SHARE = 1.5, 0.2
_SLOW_LEVELS = 100
GIVEN = "Intervals and p-values take the selected model as given."


class Report(NamedTuple):
    """The parts of the summary that do not depend on its significance level.

    `marks` holds words to put beside the parameters that each mask picks out.
    """

    left: list[tuple[str, str]]
    right: list[tuple[str, str]]
    notes: list[str]
    marks: dict[str, Mask]
    tables: tuple[Table, ...] = ()


def parametric_report(results: "Results") -> Report:
    """Gather the facts and the notes."""
    kept = ("Parameters kept:", f"{results.selected.sum()} of {len(results.params)}")
    left = model_facts(results, ("Mean function:", results.model.g.name), [kept])
    right, form = fit_facts(results), results.form_test
    if form is not None:
        right.append(("RESET p-value:", f"{form.pvalue:.3f}"))
    if (tests := results.instrument_tests) is not None:
        right.append(("First-stage F:", f"{min(tests.first_stage_f.values()):.1f}"))
        if tests.overidentification:
            right.append(("Hansen's J p-value:", f"{tests.overidentification.pvalue:.3f}"))
        right.append(("Exogeneity p-value:", f"{tests.exogeneity_pvalue:.3f}"))
    # What casts doubt on the estimates comes first, then how to read them, then how they were got.
    notes = [*warning_notes(results), *_form_notes(results), *leverage_note(results.record)]
    notes += _instrument_notes(results)
    notes += [*dropped_notes(results), *_least_squares_notes(results), *reading_notes(results)]
    if (profiled := results.profiled).any():
        every = (profiled | np.isnan(results.bse)).all()
        names = "" if every else f" of {listing(results.layout.named(profiled))}"
        notes.append(f"Intervals and p-values{names} are profiled; see plot_profile().")
    notes += _selection_notes(results)
    notes += [*_model_notes(results), *method_notes(results)]
    marks = {
        "fixed": results.reported.fixed,
        "at bound": results.record.fit.on_bound(),
        "one row": results.record.covariance.one_row,
        "Anderson-Rubin": marked(list(results.default_tests), len(results.names)),
        "shrunk": results.record.estimate.shrunk,
    }
    if (factors := results.record.data.absorbed) is None:
        return Report(left, right, notes, marks)
    rows = [[name, str(len(levels))] for name, levels in factors.levels.items()]
    return Report(left, right, notes, marks, (Table([["absorbed effects", "levels"], *rows]),))


def summarize(results: "Fitted", alpha: float, title: str | None) -> Summary:
    """Assemble the summary."""
    left, right, notes, marks, tables = results.report
    facts = Facts(left, right, title or results.record.estimator.title or results.model.title)
    own = [_coefficients(results, marks, alpha)] * bool(results.names)
    return Summary([facts, *own, *tables], notes)


def warning_notes(results: "Fitted") -> list[str]:
    """Repeat the warnings."""
    return [f"Warning: {finding}" for finding in results.findings]


def model_facts(
    results: "Fitted", form: tuple[str, str], kept: list[tuple[str, str]]
) -> list[tuple[str, str]]:
    """The facts on the left: the model, its selection and its covariance."""
    options = results.record.options
    facts = [
        ("Dep. Variable:", results.model.dataset.response),
        ("Model:", type(results.model).__name__),
        form,
        ("Penalty:", str(options.penalty) if results.was_penalized else "none"),
    ]
    if results.was_penalized:
        source = options.criterion.upper() if options.alpha is None else "given"
        facts.append(("Penalty alpha:", f"{number(results.alpha)} ({source})"))
        facts += kept
    facts.append(("Covariance Type:", results.cov_type))
    converged = "yes" if results.converged else "NO"
    return [*facts, *options.cov_type.facts(), ("Converged:", converged)]


def fit_facts(results: "Fitted") -> list[tuple[str, str]]:
    """The facts on the right: the rows and the errors."""
    outliers = int(results.outliers.sum())
    separated = np.sum(results.record.data.separated)
    facts = [
        ("No. Observations:", str(results.nobs)),
        ("Rows dropped:", str(int((~results.model.dataset.rows.used).sum()))),
        *[("Separated rows:", str(separated))] * bool(separated),
        ("Df Residuals:", str(results.df_resid)),
        ("Outliers:", f"{outliers} ({results.outlier_share:.1%})"),
        ("Scale:", number(results.scale)),
    ]
    own = results.record.estimator.facts(results.record.fit)
    return facts + [(label, v if isinstance(v, str) else number(v)) for label, v in own]


def _coefficients(results: "Fitted", marks: dict[str, Mask], alpha: float) -> Table:
    exact = results.selected & results.exact
    infinite = results.infinite
    lost = results.reported.unidentified & ~infinite
    marks = {**marks, "separated": infinite, "not identified": lost, "exact": exact}
    marks["widened"] = results.reported.widened
    shown = np.flatnonzero(results.selected)
    names = [
        results.names[j] + "".join(f" ({mark})" for mark, where in marks.items() if where[j])
        for j in shown
    ]
    tests = np.column_stack(
        [results.bse, results.tvalues, results.pvalues, results.conf_int(alpha)]
    )
    tests[marks["exact"]] = np.nan
    return estimates_table(
        names, [np.where(infinite, np.nan, results.params)[shown], *tests[shown].T], alpha
    )


def _instrument_notes(results: "Results") -> Iterator[str]:
    if (tests := results.instrument_tests) is None:
        return
    for j, test in results.default_tests.items():
        yield describe_set(results.names[j], test, 0.05)
    if (spare := tests.overidentification) and spare.pvalue < _DROPPED_LEVEL:
        yield (
            f"Hansen's test rejects the instruments (J = {spare.statistic:.2f} on {spare.df} "
            "degrees of freedom): they imply different effects, so not all may be valid."
        )
    strengths = (f"{name} (F = {f:.1f})" for name, f in tests.first_stage_f.items())
    kind = " Each F is Sanderson and Windmeijer's." * (len(tests.first_stage_f) > 1)
    instruments = listing(results.model.dataset.instruments.names)
    yield f"Instrumented: {listing(strengths)}. Instruments: {instruments}.{kind}"


def _model_notes(results: "Results") -> Iterator[str]:
    model = results.model
    if model.g.name == "formula":
        yield f"Formula: {model.formula}"
    if offset := model.dataset.offset:
        given = (f"{kind} ({name})" if name else kind for kind, name in offset.columns.items())
        yield f"The index includes the {' and the '.join(given)}, with the coefficient 1."
    if names := listing(term.name for term in model.dataset.terms if term.offset):
        yield f"The index includes {names}, with the coefficient 1."
    if model.dataset.absorbed is not None:
        yield from _absorbed_notes(results, model.dataset.absorbed)
    elif model.absorbs and isinstance(model.g, IndexFunction):
        slow = [t.name for t in model.layout.terms if t.coding and len(t.positions) >= _SLOW_LEVELS]
        if slow:
            factors = " + ".join(slow)
            yield f"Large factors are far quicker to absorb, after a bar: y ~ x | {factors}."


def _absorbed_notes(results: "Results", factors: Factors) -> Iterator[str]:
    if count := factors.dropped.get("singletons"):
        yield f"Singletons dropped, as rows that are alone in their level: {count}."
    if count := factors.dropped.get("all zero"):
        yield f"Rows dropped because their level's response is never above zero: {count}."
    if max(factors.sets) > 1:
        yield f"The effects form {max(factors.sets)} disconnected sets; compare within one."
    groupings, fit = results.record.options.cov_type.groupings, results.record.fit
    found = groupings and Absorption.of(fit, fit.weights, fit.weights)
    nested = found.nested(groupings) if found else []
    if names := listing(list(factors.levels)[j] for j in nested):
        yield f"Nested in the clusters, and so costing no degrees of freedom: {names}."


def _selection_notes(results: "Results") -> Iterator[str]:
    estimate, layout = results.record.estimate, results.model.layout
    if focus := layout.named(marked(list(results.model.terms.focus), len(layout.names))):
        controls = listing(estimate.controls, _MOST_NAMED) or "none"
        yield f"In focus: {listing(focus)}. Controls kept by double selection: {controls}."
    yield from untested_notes(results)
    if not results.was_penalized:
        exempt = focus or estimate.untested or results.record.data.infinite or not layout.names
        if results.record.options.penalty is not None and not exempt:
            yield "No parameter is penalized, so none can be dropped. Name some in penalized=[...]."
        return
    dropped = []
    for term in layout.terms:
        gone = term.positions[~results.selected[term.positions]]
        whole = len(gone) == len(term.positions) > 1
        dropped += [term.name] if whole else [layout.names[j] for j in gone]
    yield f"Dropped: {listing(dropped, _MOST_NAMED) or 'none'}."
    if not (results.record.options.allowance or results.selected.all()):
        yield GIVEN


def untested_notes(results: "Fitted") -> Iterator[str]:
    """Name the terms that selection could not judge."""
    if names := listing(results.record.estimate.untested, _MOST_NAMED):
        yield f"Kept without a test, since the rows or clusters are too few to judge: {names}."


def dropped_notes(results: "Fitted") -> Iterator[str]:
    """Give the dropped terms that are significant in the fit with every term."""
    if (full := results.with_every_term) is None:
        return
    found = []
    for term in results.layout.terms:
        gone = [j for j in term.positions if not results.selected[j] and full.bse[j] > 0]
        if gone and (pvalue := full.joint_pvalue(gone)) < _DROPPED_LEVEL:
            gone.sort(key=lambda j: full.pvalues[j])
            own = (_estimate(full.reported, j) for j in gone)
            test = f"{'jointly ' * (len(gone) > 1)}p = {pvalue:.3f}"
            found.append((pvalue, f"{listing(own, _MOST_WIDENED)}, {test}"))
    if found:
        terms = listing((text for _, text in sorted(found)), _MOST_DROPPED, "; ")
        yield f"Dropped, but significant with every term in: {terms}. {results.advice}"


def _estimate(reported: Reported, j: int) -> str:
    return f"{reported.names[j]} {number(reported.params[j])} ({number(reported.errors[j])})"


def reading_notes(results: "Fitted") -> Iterator[str]:
    """Say what the fit estimates, and what its errors mean."""
    record, plain = results.record, results.reported.plain_errors
    if not results.exact:
        yield from record.estimator.notes(record.fit)
    if record.options.alpha is not None and record.estimate.shrunk.any():
        yield "The penalty still shrinks some estimates, which biases them towards zero."
    if (widened := results.reported.widened).any():
        errors = []
        for term in results.layout.terms:
            if len(own := term.positions[widened[term.positions]]) == 1:
                errors.append(f"{results.names[own[0]]} {number(plain[own[0]])}")
            elif len(own):
                errors.append(
                    f"{term.name} {number(plain[own].min())} to {number(plain[own].max())}"
                )
        causes = listing(record.covariance.responsible, _MOST_WIDENED)
        note = (
            f"Widened errors allow for dropping {causes}. Taking the selected model as given, they "
            f"are: {listing(errors, _MOST_WIDENED)}."
        )
        yield note if results.layout.intercepts[widened].all() else f"{note} {results.advice}"
    if cluster_effects(record).any():
        yield (
            "Estimates that rest on single clusters, such as their own effects, have no standard "
            "errors: their clustered variance is zero by construction."
        )
    if record.options.sampling:
        effective = record.fit.problem.rows.effective.sum()
        yield f"The weights are taken as sampling weights. Effective rows: {effective:.0f}."
    elif record.data.weights is not None:
        yield "Rows have weights; the scale is that of the weighted residuals, as in WLS."


def method_notes(results: "Fitted") -> Iterator[str]:
    """Say how the rows were weighed, the tests calibrated, and the terms chosen."""
    record, estimate = results.record, results.record.estimate
    if aside := int((~record.fit.kept).sum()):
        yield f"Rows set aside, as a gap separates them from the others: {aside}."
    if record.fit.spread is not None and not isinstance(record.estimator, QuasiLikelihood):
        yield _spread_note(record.fit.spread, record.data)
    if record.covariance.freedom.varies and np.isfinite(dfs := results.df_params).any():
        low, high = f"{np.nanmin(dfs):.1f}", f"{np.nanmax(dfs):.1f}"
        span = low if low == high else f"{low} to {high}"
        yield f"The design gives the tests {span} degrees of freedom; see df_params."
    if record.covariance.repaired:
        yield "The two-way covariance was indefinite; its negative eigenvalues were set to zero."
    if results.was_penalized and record.options.alpha is None:
        changes = (("added", estimate.added), ("dropped", estimate.dropped))
        last = " and ".join(f"{verb} {listing(terms)}" for verb, terms in changes if terms)
        after = f" After the path, the last search {last}." if last else ""
        yield f"Coefficients are refitted on the kept terms, with the shrinkage removed.{after}"


def _spread_note(spread: SpreadModel, data: Dataset) -> str:
    names = data.columns + list(data.absorbed.levels if data.absorbed else ())
    names += data.instruments.names if data.instruments else []
    for term in data.terms:
        for j in term.positions.tolist() if term.coding else ():
            names[j] = term.name
    return (
        f"The errors' spread varies with {listing(dict.fromkeys(spread.follows(names)))}; see "
        "row_scale. Scale and bandwidth are those of the median row."
    )


def _least_squares_notes(results: "Results") -> Iterator[str]:
    robust = results.record.estimator.drawn_to_mass_point
    if not (robust and results.converged and not results.exact):
        return
    if (other := least_squares(results.record)) is None:
        return
    squares, errors = Reported.of(other), results.bse
    if (full := results.with_every_term) is not None:
        errors = np.where(results.selected, errors, np.hypot(full.bse, full.params))
    gaps = np.abs(results.params - squares.params)
    large = gaps > np.maximum(_GAP_ERRORS * errors, _GAP_SHARE * np.abs(results.params))
    sizes = np.where(large & ~results.layout.intercepts, gaps / errors, 0.0)
    worst = (term.positions[sizes[term.positions].argmax()] for term in results.layout.terms)
    if shown := sorted((j for j in worst if sizes[j]), key=lambda j: -sizes[j]):
        peer = "Least squares (2SLS)" if results.record.data.instruments else "Least squares"
        yield (
            f"{peer}, which estimates average effects, differs. It gives "
            f"{listing((_estimate(squares, j) for j in shown), 3)}; see compare_least_squares()."
        )


def _form_notes(results: "Results") -> Iterator[str]:
    form = results.form_test
    if form is not None and form.constant_mends:
        cure = "g=shifted_expmodel" if results.model.g.name == expmodel.name else "adding one to g"
        yield f"RESET rejects the mean function, and an added constant would mend it: try {cure}."
    elif form is not None and form.pvalue < _FORM_LEVEL:
        yield "RESET rejects the mean function's form: the residuals bend with the fitted values."
