"""Tables as text, HTML, LaTeX and CSV. In each, a user's names stay plain text."""

import csv
import html
import io
import re
import textwrap
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np
from statsmodels.iolib import summary
from statsmodels.iolib.table import SimpleTable

WIDTH = 78
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?")
_LATEX = {
    **{character: "\\" + character for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # After a line break, LaTeX would read these as its options.
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}


def check_level(alpha: float) -> float:
    """Refuse a significance level outside (0, 1)."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, such as 0.05 for 95%, not {alpha!r}.")
    return alpha


def number(value: float) -> str:
    """Format with at least three significant digits, in at most ten characters."""
    size = abs(value)
    if not np.isfinite(value) or size == 0:
        return "" if np.isnan(value) else f"{value + 0.0:g}"
    if size < 1e-4 or size >= 1e7:
        return f"{value:.3e}" if 1e-99 < size < 1e99 else f"{value:.2e}"
    digits = int(np.floor(np.log10(size)))
    return f"{value:.{min(max(4, 2 - digits), 6 - digits if digits > 0 else 6)}f}"


def statistic(value: float) -> str:
    """Format a test statistic in at most eight characters."""
    return "" if np.isnan(value) else f"{value:.3f}" if abs(value) < 1e3 else f"{value:.1e}"


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)


def escape_latex(text: str) -> str:
    """Return LaTeX that prints this text as it is."""
    if _NUMBER.fullmatch(text):
        return text.replace("-", "$-$")
    return "".join(_LATEX.get(character, character) for character in text)


def _inert(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula, so that gets an apostrophe."""
    runs = cell.lstrip().startswith(tuple("=+-@")) and not _NUMBER.fullmatch(cell)
    return f"'{cell}" if runs else cell


def _csv(rows: Sequence[Sequence[str]]) -> str:
    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return output.getvalue().rstrip("\n")


class Table(SimpleTable):
    """A statsmodels table of named rows under one header row."""

    def __init__(self, rows: Sequence[Sequence[str]], title: str = "") -> None:
        self.cells = [[_printable(cell) for cell in row] for row in rows]
        super().__init__(self.cells, title=title)

    def _is_label(self, row: int, column: int) -> bool:
        return row == 0 or column == 0

    def as_text(self, **_: Any) -> str:
        """Lay out the table in 78 columns; a long name gets lines of its own."""
        widths = [max(map(len, column)) + 1 for column in zip(*self.cells, strict=True)]
        spare = (WIDTH - sum(widths)) // len(widths)
        widths = [width + min(max(spare, 0), 3) for width in widths[1:]]
        room, lines = WIDTH - sum(widths), []
        for name, *cells in self.cells:
            if len(name) > room:
                lines += textwrap.wrap(name, WIDTH)
                name = ""
            padded = (cell.rjust(width) for cell, width in zip(cells, widths, strict=True))
            lines.append((name.ljust(room) + "".join(padded)).rstrip())
        return "\n".join([*self._heading(), lines[0], "-" * WIDTH, *lines[1:], "=" * WIDTH])

    def _heading(self) -> list[str]:
        lines = [line.center(WIDTH).rstrip() for line in textwrap.wrap(self.title, WIDTH)]
        return [*lines, "=" * WIDTH]

    def as_html(self, **_: Any) -> str:
        """Return an HTML table."""
        lines = ['<table class="simpletable">']
        if self.title:
            lines.append(f"<caption>{html.escape(self.title)}</caption>")
        for i, row in enumerate(self.cells):
            tags = ["th" if self._is_label(i, j) else "td" for j in range(len(row))]
            cells = (f"<{t}>{html.escape(cell)}</{t}>" for t, cell in zip(tags, row, strict=True))
            lines.append(f"<tr>{''.join(cells)}</tr>")
        return "\n".join([*lines, "</table>"])

    def as_latex_tabular(self, center: bool = True, **_: Any) -> str:
        """Return a tabular environment, with the rules of the booktabs package."""
        columns = range(len(self.cells[0]))
        alignment = "".join("l" if self._is_label(1, j) else "r" for j in columns)
        lines = [" & ".join(map(escape_latex, row)) + r" \\" for row in self.cells]
        if self._is_label(0, 1):
            lines.insert(1, r"\midrule")
        lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", *lines, r"\bottomrule"]
        lines.append(r"\end{tabular}")
        if self.title:
            lines.insert(0, rf"\textbf{{{escape_latex(self.title)}}}\par\smallskip")
        return "\n".join([r"\begin{center}", *lines, r"\end{center}"] if center else lines)

    def as_csv(self, **_: Any) -> str:
        """Return comma-separated values."""
        return _csv([[self.title]] * bool(self.title) + self.cells)


class Facts(Table):
    """Labelled values, two to a line."""

    def __init__(
        self, left: list[tuple[str, str]], right: list[tuple[str, str]], title: str
    ) -> None:
        pairs = zip_longest(left, right, fillvalue=("", ""))
        super().__init__([[*first, *second] for first, second in pairs], title)

    def _is_label(self, row: int, column: int) -> bool:
        return column % 2 == 0

    def as_text(self, **_: Any) -> str:
        """Lay out the facts in 78 columns; a long value gets lines of its own."""
        lines, half = self._heading(), (WIDTH - 4) // 2
        for row in self.cells:
            pairs = [(row[0], row[1]), (row[2], row[3])]
            halves = [f"{label} {value.rjust(half - len(label) - 1)}" for label, value in pairs]
            if max(map(len, halves)) <= half:
                lines.append("    ".join(halves).rstrip())
            else:
                lines += [line for text in halves for line in textwrap.wrap(text, WIDTH)]
        return "\n".join(lines)


class Summary(summary.Summary):
    """Tables and the notes below them."""

    def __init__(self, tables: list[Table], notes: list[str]) -> None:
        super().__init__()
        self.tables = tables
        self.add_extra_txt(list(map(_printable, notes)))

    @property
    def notes(self) -> list[str]:
        """The notes, a paragraph each."""
        return [note for note in (self.extra_txt or "").split("\n") if note]

    def __repr__(self) -> str:
        return self.as_text()

    def as_text(self) -> str:
        """Return the summary as text, at most 78 columns wide."""
        text = "\n".join(table.as_text() for table in self.tables)
        rule = "=" * WIDTH
        notes = [
            textwrap.fill(note, WIDTH, subsequent_indent="  ", break_on_hyphens=False)
            for note in self.notes
        ]
        return "\n".join([text.replace(f"{rule}\n{rule}", rule), *notes])

    def as_html(self) -> str:
        """Return the summary as HTML."""
        notes = [f"<p>{html.escape(note)}</p>" for note in self.notes]
        return "\n".join([*(table.as_html() for table in self.tables), *notes])

    def as_latex(self) -> str:
        """Return the summary as LaTeX, which needs the booktabs package."""
        notes = [rf"\noindent {escape_latex(note)}\par" for note in self.notes]
        return "\n".join([*(table.as_latex_tabular() for table in self.tables), *notes])

    def as_csv(self) -> str:
        """Return the summary as comma-separated values, with a blank line between its parts."""
        parts = [*(table.as_csv() for table in self.tables), _csv([[note] for note in self.notes])]
        return "\n\n".join(parts).rstrip("\n") + "\n"


def estimates_table(
    names: Sequence[str],
    columns: Sequence[Any],
    alpha: float,
    label: str = "coef",
    test: str = "t",
    title: str = "",
) -> Table:
    """Tabulate estimates, standard errors, t, p and the interval's ends, leaving NaN blank."""
    rows = [["", label, "std err", test, f"P>|{test}|", f"[{alpha / 2:g}", f"{1 - alpha / 2:g}]"]]
    for name, value, error, t, p, low, high in zip(names, *columns, strict=True):
        tests, limits = map(statistic, (t, p)), map(number, (low, high))
        rows.append([name, number(value), number(error), *tests, *limits])
    return Table(rows, title)
