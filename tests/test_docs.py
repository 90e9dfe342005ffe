"""Every example in the README and the docs runs, and prints what the page shows."""

import doctest
import runpy
from pathlib import Path

import matplotlib
import pytest
from matplotlib import pyplot

matplotlib.use("agg")
ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.rst", *sorted((ROOT / "docs").glob("*.rst"))]
EXAMPLES = [page for page in PAGES if ">>>" in page.read_text("utf-8")]


@pytest.mark.parametrize("page", EXAMPLES, ids=[page.name for page in EXAMPLES])
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS
    outcome = doctest.testfile(
        str(page), module_relative=False, optionflags=flags, encoding="utf-8"
    )
    pyplot.close("all")
    assert outcome.failed == 0 < outcome.attempted


def test_the_readme_shows_the_examples_output(capsys):
    runpy.run_path(str(ROOT / "docs" / "examples" / "ceo_pay.py"))
    readme = (ROOT / "README.rst").read_text("utf-8").splitlines()
    assert set(capsys.readouterr().out.splitlines()) <= set(readme)
