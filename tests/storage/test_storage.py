import json
import pickle
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from modalnls import SCAD, IdentificationWarning, PenalizedModalNLS, PenalizedNLS, expmodel, load
from modalnls.storage import archive
from tests.seeds import generator

SAVED = Path(__file__).parents[1] / "models" / "saved"
FORMULA = "y ~ center(x1) + bs(x2, df=3) + z1 + region + C(year)"


def growth(X, b):
    return b[0] * np.exp(b[1] * X[:, 0])


def fits(data):
    data.loc[3, ["x1", "year"]] = np.nan
    data["band"] = pd.cut(data.w, 3)
    cut = 0.5  # noqa: F841
    modal, clusters = PenalizedModalNLS.from_formula, {"groups": ["firm", "year"]}
    yield modal(FORMULA, data, g=expmodel, weights="w").fit(cov_type="cluster", cov_kwds=clusters)
    yield modal("y ~ x1 + I(x2 > cut) + band", data, focus=["x1"]).fit("mcp", alpha=0.2).refit()
    yield modal("y ~ c + exp({xb: x1 + z1})", data, start={"c": 0}, bounds={"c": (-9, None)}).fit()
    yield modal("y ~ exp({xb: x1 + z1})", data).fit(bandwidth="mode", cov_type="HAC")
    decay = data.assign(y=1 + np.exp(-0.5 * data.x2) + 0.1 * data.z1)
    yield PenalizedNLS.from_formula("y ~ exp_decay(x2)", decay).fit()
    yield PenalizedNLS(data.y.to_numpy(), data[["x1", "z1"]].to_numpy(), missing="drop").fit()


def assert_same(loaded, result, new):
    assert str(loaded.summary()) == str(result.summary())
    for name in ("params", "params_penalized", "bse", "weights", "outliers", "xi", "path", "resid"):
        assert type(getattr(loaded, name)) is type(getattr(result, name))
        assert_allclose(
            np.asarray(getattr(loaded, name), float), np.asarray(getattr(result, name), float), 1e-9
        )
    new = new if result.model.formula else new[["x1", "z1"]].to_numpy()
    assert_allclose(*(fit.get_prediction(new).summary_frame() for fit in (loaded, result)))


def test_a_fit_comes_back_whole(survey, tmp_path):
    for result in fits(survey):
        result.save(tmp_path / "fit")
        loaded = load(tmp_path / "fit")
        assert_same(loaded, result, survey[10:20])
        assert_allclose(
            *(fit.bootstrap(2, progress=False).params for fit in (loaded, result)), 1e-6
        )
        loaded.save(tmp_path / "fit")
        assert_same(load(tmp_path / "fit"), result, survey[10:20])
        assert_same(pickle.loads(pickle.dumps(result)), result, survey[10:20])


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020", periods=6, name="day"),
        pd.date_range("2020", periods=6, tz="Europe/Paris"),
        pd.period_range("2020", periods=6, freq="Q"),
        pd.Index(list("aabécd")),
        pd.MultiIndex.from_product([["a", "b"], [1, 2, 3]], names=["firm", "year"]),
    ],
    ids=range(5),
)
def test_indexes_survive(small, index, tmp_path):
    PenalizedNLS.from_formula("y ~ x", small.set_axis(index)).fit().save(tmp_path / "fit")
    loaded = load(tmp_path / "fit").resid.index
    assert (list(loaded), loaded.names) == (list(index), index.names)


def test_a_new_process_predicts(survey, tmp_path):
    result = PenalizedModalNLS.from_formula(FORMULA, survey, g=expmodel).fit()
    result.save(tmp_path / "fit")
    new = {"x1": 1, "x2": 0, "z1": 0, "region": "west", "year": 3}
    script = f"import sys, modalnls; print(modalnls.load(sys.argv[1]).predict({new}).iloc[0])"
    output = subprocess.check_output(
        [sys.executable, "-c", script, tmp_path / "fit"], cwd=Path(__file__).parents[2]
    )
    assert_allclose(float(output), result.predict(new))


def test_the_users_code_is_passed_again(small, tmp_path):
    class Mine(SCAD):
        pass

    result = PenalizedNLS(small.y, small.x, growth, start={"a": 1, "b": 0}, penalized=["b"]).fit(
        Mine()
    )
    result.save(tmp_path / "fit")
    assert_array_equal(load(tmp_path / "fit", growth).predict([9]), result.predict([9]))
    assert (
        len(load(tmp_path / "fit", growth, penalty=Mine()).bootstrap(2, progress=False).params) == 2
    )
    with pytest.raises(ValueError, match="Pass it again"):
        load(tmp_path / "fit")
    with pytest.raises(ValueError, match="does not reproduce"):
        load(tmp_path / "fit", lambda X, b: b[0] + b[1] * X)


def test_a_file_runs_no_code_of_its_own(small, tmp_path):
    names = {"twice": lambda x: 2 * x}
    PenalizedNLS.from_formula("y ~ twice(x)", small, namespace=names).fit().save(tmp_path / "fit")
    assert load(tmp_path / "fit", namespace=names).nobs == 6
    document, marker = archive.read(tmp_path / "fit"), tmp_path / "ran"
    for code in (f"open({str(marker)!r}, 'w')", f"np.save({str(marker)!r}, x)", "x.__class__"):
        document["data"]["formula"] = f"y ~ I({code})"
        archive.write(tmp_path / "fit", document)
        with pytest.raises(ValueError, match="trusted=True"):
            load(tmp_path / "fit")
    assert [path.name for path in tmp_path.iterdir()] == ["fit"]


def test_a_failed_save_leaves_the_earlier_file(small, tmp_path, monkeypatch):
    result = PenalizedNLS.from_formula("y ~ x", small).fit()
    result.save(tmp_path / "fit")
    before = (tmp_path / "fit").read_bytes()

    def full_disk(file, **arrays):
        file.write(b"half")
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "savez", full_disk)
    with pytest.raises(OSError, match="No space"):
        result.save(tmp_path / "fit")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_damaged_and_newer_files(small, tmp_path):
    path = tmp_path / "fit"
    PenalizedNLS.from_formula("y ~ x", small).fit().save(path)
    whole, document = path.read_bytes(), archive.read(path)
    for content in (
        b"",
        b"y,x\n1,2\n",
        whole[:-50],
        whole[:300] + b"\xff" + whole[301:],
        pickle.dumps([1]),
    ):
        path.write_bytes(content)
        with pytest.raises(ValueError, match="damaged"):
            load(path)
    archive.write(path, {**document, "version": 99})
    with pytest.raises(ValueError, match="version 99.*Upgrade"):
        load(path)


def test_only_the_columns_and_rows_in_use_are_saved(survey, tmp_path):
    data = survey.assign(
        secret="classified", region=survey.region.where(survey.index != 0, "hidden")
    )
    data.loc[0, "y"] = np.nan
    PenalizedNLS.from_formula("y ~ region", data).fit().save(tmp_path / "fit")
    content = (tmp_path / "fit").read_bytes()
    assert b"west" in content
    assert b"classified" not in content
    assert b"hidden" not in content


def test_remove_data_removes_all_of_it(survey):
    large = pd.concat([survey] * 20, ignore_index=True).assign(secret="classified")
    result = PenalizedModalNLS.from_formula("y ~ center(x1) + region", large, g=expmodel).fit()
    summary, predicted = str(result.summary()), result.predict(survey)
    result.remove_data()
    content = pickle.dumps(result)
    assert len(content) < 4 * len(large)
    assert b"classified" not in content
    assert str(pickle.loads(content).summary()) == summary
    assert_allclose(pickle.loads(content).predict(survey), predicted)
    with pytest.raises(ValueError, match="remove_data"):
        result.refit()


@pytest.mark.parametrize("kind", ["modal", "quantiles", "single_index"])
def test_version_1_still_opens(kind):
    """These files and their numbers were written by release 0.1.0. Never write them again."""
    expected = json.loads((SAVED / "version_1.json").read_text("utf-8"))
    result = load(SAVED / f"version_1_{kind}.npz")
    for name in ("params", "params_penalized", "bse", "alpha", "scale", "objective"):
        assert_allclose(getattr(result, name), expected[kind][name], rtol=1e-9)
    bands = result.get_prediction(pd.DataFrame(expected["new"])).summary_frame()
    assert_allclose(bands, expected[kind]["bands"], rtol=1e-9)
    assert_allclose(result.weights.sum(), expected[kind]["weight"], rtol=1e-9)
    assert result.alpha in result.path["alpha"].to_numpy()
    assert "Dropped" in str(result.summary())


@pytest.mark.parametrize(
    "kind", ["modal", "absorbed", "instruments", "poisson", "sampling", "single_index"]
)
def test_version_2_still_opens(kind):
    """These files and their numbers were written by release 0.2.0. Never write them again."""
    every = json.loads((SAVED / "version_2.json").read_text("utf-8"))
    result, expected = load(SAVED / f"version_2_{kind}.npz"), every[kind]
    assert_allclose(result.summary_frame().iloc[:, :6], expected["table"], rtol=1e-7)
    bands = result.get_prediction(pd.DataFrame(every["new"])).summary_frame()
    assert_allclose(bands, expected["bands"], rtol=1e-7)
    assert_allclose([result.scale, result.weights.sum()], [expected["scale"], expected["weight"]])
    again = result.get_robustcov_results("HC1")
    assert_array_equal(again.params, result.params)
    # Another covariance is computed anew, which for a robust fit means with today's equations.
    assert result.record.estimator.drawn_to_mass_point or np.allclose(
        again.bse, expected["HC1"], 1e-6, 0, True
    )
    assert "Dropped" in str(result.summary())


@pytest.mark.parametrize("kind", ["modal", "absorbed", "quantiles"])
def test_version_3_still_opens(kind):
    """These files and their numbers were written by release 0.3.0. Never write them again."""
    every = json.loads((SAVED / "version_3.json").read_text("utf-8"))
    result, expected = load(SAVED / f"version_3_{kind}.npz"), every[kind]
    assert_allclose(result.summary_frame().iloc[:, :6], expected["table"], rtol=1e-7)
    bands = result.get_prediction(pd.DataFrame(every["new"])).summary_frame()
    assert_allclose(bands, expected["bands"], rtol=1e-7)
    sums = [each.sum() for each in (result.weights, result.row_scale, result.outliers)]
    assert_allclose(sums, expected["sums"])


@pytest.mark.parametrize(
    ("version", "kind"),
    [(3, "widened"), (3, "refit"), *((4, k) for k in ("widened", "refit", "absorbed", "shrunk"))],
)
def test_a_saved_allowance_stays(version, kind, tmp_path):
    """Releases 0.3.0 and 0.4.0 wrote these files and numbers. Never write them again."""
    every = json.loads((SAVED / f"version_{version}_allowance.json").read_text("utf-8"))
    first = load(SAVED / f"version_{version}_{kind}.npz")
    first.save(tmp_path / "fit")
    for result in (first, load(tmp_path / "fit")):
        found = {
            "table": result.summary_frame().iloc[:, :6],
            "bands": result.get_prediction(pd.DataFrame(every["new"])).summary_frame(),
            "allowance": result.allowance,
            "covariance": result.cov_params(),
            "margins": result.get_margeff().margeff_se,
            "F": result.f_test("x, other").statistic,
        }
        for name, values in found.items():
            assert_allclose(values, every[kind][name], rtol=1e-7, err_msg=name)
        assert (
            "x (widened)" in str(result.get_robustcov_results("HC1").summary()) or kind == "shrunk"
        )


@pytest.mark.parametrize("kind", ["curve", "arrays"])
def test_version_4_with_instruments_still_opens(kind):
    """Release 0.4.0 wrote these files and numbers. Never write them again."""
    every = json.loads((SAVED / "version_4_instruments.json").read_text("utf-8"))
    result = load(SAVED / f"version_4_{kind}.npz")
    table = result.summary_frame().iloc[:, :6].replace([-np.inf, np.inf], np.nan)
    assert_allclose(table, np.array(every[kind]["table"], dtype=float), rtol=1e-7)
    bands = result.get_prediction(pd.DataFrame(every["new"])).summary_frame()
    assert_allclose(bands, every[kind]["bands"], rtol=1e-7)


def saved(formula, data, path, **options):
    result = PenalizedNLS.from_formula(formula, data, **options).fit(penalty=None)
    result.save(path)
    return result


@pytest.mark.parametrize("levels", [1, 2])
@pytest.mark.parametrize("kind", [object, "category"])
def test_no_unused_level_or_dropped_label_is_saved(survey, tmp_path, kind, levels):
    names = pd.Series(["hidden", *(f"person {j}" for j in range(239))], dtype=kind)
    regions = pd.Categorical(survey.region, ["west", "classified", "east", "north"], levels == 2)
    data = survey.assign(region=regions, y=survey.y.where(survey.index > 0))
    data = data.set_index([names, "year"][:levels])
    result = saved("y ~ x1 + region", data, tmp_path / "fit")
    for _ in range(2):
        content = (tmp_path / "fit").read_bytes()
        assert b"hidden" not in content
        assert b"classified" not in content
        loaded = load(tmp_path / "fit")
        assert str(loaded.summary()) == str(result.summary())
        assert list(loaded.resid.index) == list(result.resid.index)
        loaded.save(tmp_path / "fit")


@pytest.mark.parametrize("index", [np.arange(240)[::-1], np.arange(240) // 2], ids=range(2))
def test_groups_align_after_rows_were_dropped(survey, tmp_path, index):
    data = survey.assign(y=survey.y.where(survey.index % 7 > 0)).set_axis(index)
    fits = saved("y ~ x1", data, tmp_path / "fit"), load(tmp_path / "fit")
    shuffled = [data.firm.sample(frac=1, random_state=generator(0))] * data.index.is_unique
    for groups in (data.firm, data.firm.to_numpy(), data.firm[data.y.notna()], *shuffled):
        assert_allclose(*(fit.get_robustcov_results("cluster", groups=groups).bse for fit in fits))


@pytest.mark.parametrize("trouble", ["lone row", "rejected cluster"])
def test_remove_data_forgets_the_labels_in_warnings(survey, trouble):
    data = survey.set_axis([f"secret {j}" for j in range(240)])
    data["firm"] = "secret firm " + data.firm.astype(str)
    if trouble == "lone row":
        data["z1"] = np.arange(240) == 5
    else:
        data.loc[data.index[:10], "y"] += 100
    with pytest.warns(IdentificationWarning, match="secret"):
        result = PenalizedModalNLS.from_formula("y ~ x1 + z1", data).fit(
            None, cov_type="cluster", cov_kwds={"groups": "firm"}
        )
    result.report.notes.append("The largest residual is in row 'secret 3'.")
    result.remove_data()
    content = pickle.dumps(result)
    assert b"secret" not in content
    assert type(result.findings[0]).__doc__[:40] in str(pickle.loads(content).summary())


def test_results_load_what_they_save(small, tmp_path):
    small.index = [uuid.UUID(int=j) for j in range(6)]
    result = saved("y ~ x", small, tmp_path / "fit")
    for owner in (result, type(result), result._results):
        assert owner.load(tmp_path / "fit").resid.equals(result.resid)


@pytest.mark.parametrize("name", ["fit", "link"])
def test_a_read_only_file_is_not_replaced(small, tmp_path, name):
    (tmp_path / "fit").write_text("mine")
    (tmp_path / "fit").chmod(0o444)
    (tmp_path / "link").symlink_to(tmp_path / "fit")
    with pytest.raises(PermissionError, match="read-only"):
        saved("y ~ x", small, tmp_path / name)
    assert (tmp_path / "fit").read_text() == "mine"


@pytest.mark.parametrize(
    "column",
    [
        pd.date_range("2020-03-28", periods=3),
        pd.date_range("2020-03-28", periods=3, tz="Europe/Paris"),
        pd.date_range("2020-03-28", periods=3, tz="+02:00"),
        pd.period_range("2020", periods=3, freq="Q"),
        pd.Categorical(["b", "a", "b"], ["b", "a"], ordered=True),
        pd.array([1, None, 2**60 + 1], dtype="Int64"),
        pd.array([True, None, False], dtype="boolean"),
    ],
    ids=range(7),
)
def test_columns_keep_their_types(column, tmp_path):
    archive.write(tmp_path / "file", {"column": pd.Series(column)})
    pd.testing.assert_series_equal(archive.read(tmp_path / "file")["column"], pd.Series(column))


@pytest.mark.parametrize("model", [PenalizedModalNLS, PenalizedNLS])
def test_a_fit_with_a_progress_bar_pickles(survey, model):
    result = model.from_formula("y ~ x1 + z1", survey).fit(progress=True)
    assert_array_equal(pickle.loads(pickle.dumps(result)).params, result.params)


@pytest.mark.parametrize("looked", [False, True])
def test_the_path_is_stored_only_if_it_is_at_hand(survey, tmp_path, looked):
    """It is that of the selection, whatever covariance was asked for afterwards."""
    result = PenalizedModalNLS.from_formula("y ~ x1 + x2 + z1", survey).fit(criterion="cv")
    result = result.get_robustcov_results("cluster", groups="firm")
    assert not looked or len(result.path)
    result.save(tmp_path / "fit")
    assert (archive.read(tmp_path / "fit")["fit"]["path"] is not None) == looked
    load(tmp_path / "fit").save(tmp_path / "fit")
    assert (archive.read(tmp_path / "fit")["fit"]["path"] is not None) == looked
    pd.testing.assert_frame_equal(load(tmp_path / "fit").path, result.path)
