import io
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from actbench.config import DataSettings
from actbench.data.splits import carve
from actbench.errors import InputError


def make_frame():
    rng = np.random.default_rng(0)
    columns = {
        "petal length": np.where(np.arange(60) % 7 == 3, np.nan, rng.normal(0, 2, 60).round(2)),
        "mass": rng.integers(100, 130, 60),
        "site": rng.choice(["Île Verte", "north", "South"], 60),
        "kind": np.repeat(["fern", "moss", "reed"], 20),
    }
    return pd.DataFrame(columns)


FRAME = make_frame()
CLEAN = FRAME.to_csv(index=False, lineterminator="\n")
HEADER, *ROWS = CLEAN.splitlines()


def with_line(number, line):
    """The clean file with one line replaced. The header is line 1."""
    return "\n".join([HEADER, *ROWS[: number - 2], line, *ROWS[number - 1 :]]) + "\n"


def with_column(values, name="extra"):
    return FRAME.assign(**{name: values}).to_csv(index=False)


@pytest.fixture
def table(load_file):
    return lambda content, name="t.csv", **settings: load_file(name, content, **{"target": "kind"} | settings)


def identity(dataset):
    return dataset.training.fingerprint, dataset.test_fingerprint, dataset.classes


def test_features_agree_with_scikit_learn_fitted_on_training_rows(table):
    dataset = table(CLEAN)
    rows = carve(DataSettings(), np.arange(60) // 20)
    numbers, train = FRAME[["petal length", "mass"]], rows["train"]
    imputed = SimpleImputer(strategy="median").fit(numbers.iloc[train]).transform(numbers)
    scaled = StandardScaler().fit(imputed[train]).transform(imputed)
    sites = OneHotEncoder(categories=[["north", "South", "Île Verte"]], sparse_output=False)
    expected = np.column_stack(
        [scaled[:, 0], FRAME["petal length"].isna(), scaled[:, 1], sites.fit_transform(FRAME[["site"]])]
    )
    for name, split in dataset.splits.items():
        np.testing.assert_allclose(split.x, expected[rows[name]], atol=1e-6)
        assert [dataset.classes[label] for label in split.y] == FRAME["kind"].iloc[rows[name]].tolist()
    assert [column.kind for column in dataset.columns] == ["number", "number", "category", "target"]
    assert dataset.warnings == ()


def test_test_rows_fit_nothing(table):
    changed = FRAME.astype({"mass": float})
    test = carve(DataSettings(), np.arange(60) // 20)["test"]
    changed.loc[test, ["petal length", "mass", "site"]] = [1e6, np.nan, "elsewhere"]
    dataset = table(changed.to_csv(index=False))
    assert dataset.training.fingerprint == table(CLEAN).training.fingerprint
    assert np.isfinite(dataset.test.x).all()
    assert not dataset.test.x[:, 3:].any()


SAME = {
    "byte-order mark and CRLF": ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
    "CR": (CLEAN.replace("\n", "\r"), {}),
    "no last line end": (CLEAN.strip(), {}),
    "semicolons": (CLEAN.replace(",", ";"), {}),
    "tabs": (CLEAN.replace(",", "\t"), {}),
    "tsv": (CLEAN.replace(",", "\t"), {"name": "t.tsv"}),
    "another delimiter": (CLEAN.replace(",", ":"), {"delimiter": ":"}),
    "header case": (CLEAN.replace(HEADER, " Petal_Length ,MASS,Site, KIND "), {}),
    "padding": (CLEAN.replace(",", " , "), {}),
    "quotes": (FRAME.to_csv(index=False, quoting=1), {}),
    "padded quotes": (FRAME.to_csv(index=False, quoting=1).replace(",", ", "), {}),
    "empty rows": ("\n,,,\n" + CLEAN.replace("fern\n", 'fern\n\n,,,\n  \n"","","",""\n') + ", , ,", {}),
    "rows of delimiters": (CLEAN + ",,,\n,,,\n", {}),
    "empty last column": (CLEAN.replace("\n", ",\n"), {}),
    "missing markers": (CLEAN.replace("\n,", "\nn/a,", 2).replace("\n,", "\n-,", 2).replace("\n,", "\nNaN,"), {}),
    "own missing marker": (CLEAN.replace("\n,", "\n-999.0,"), {"missing": [-999]}),
    "title": ("Plants, by kind\n\n" + CLEAN, {}),
    "padded title": ("kind,,,\n" + CLEAN, {}),
    "Excel's hint": ("sep=;\n" + CLEAN.replace(",", ";"), {}),
    "pandas index": (FRAME.to_csv(), {}),
    "ignored column": (with_column(["a\nb, c"] * 60), {"ignore": "Extra"}),
    "decimal commas": (FRAME.to_csv(index=False, sep=";", decimal=","), {"decimal": ","}),
    "quoted decimal commas": (FRAME.to_csv(index=False, decimal=",") + ",,,", {"decimal": "comma"}),
    "typeset": (CLEAN.replace("-", "−").replace("Île Verte", "Île\u00a0Verte", 3), {}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "utf-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    "parquet": (FRAME.to_parquet(), {"name": "t.parquet"}),
    "typed parquet": (
        FRAME.astype({"site": "category", "kind": "category", "mass": str}).set_axis(np.arange(60) ** 2).to_parquet(),
        {"name": "t.parquet"},
    ),
}


@pytest.mark.parametrize(("content", "settings"), SAME.values(), ids=SAME)
def test_files_as_people_save_them_give_the_clean_files_data(table, content, settings):
    assert identity(table(content, **settings)) == identity(table(CLEAN))


REFUSED = {
    "no target set": (CLEAN, {"target": None}, "data.target is not set.*'site', 'kind'"),
    "no such target": (CLEAN, {"target": "type"}, "t.csv has no column 'type'.*'site', 'kind'"),
    "no such column": (CLEAN, {"ignore": ["id"]}, "data.ignore: t.csv has no column 'id'"),
    "two targets": (CLEAN.replace("site", "kind"), {}, "2 columns named 'kind'"),
    "no header": ("\n".join(ROWS), {}, "has no column 'kind'"),
    "no inputs": (CLEAN, {"ignore": "petal length,mass,site"}, "no input column"),
    "missing target": (with_line(9, "1,2,north,"), {}, "t.csv, line 9, column 'kind': the target is missing"),
    "line after gaps": (with_line(9, '\n,,,\n1,2,"a\nb",fern\n1,2,north,NA'), {}, "line 13, column 'kind'"),
    "one class": (re.sub("moss|reed", "fern", CLEAN), {}, "only one class, 'fern'"),
    "short row": (with_line(12, "1,2,fern"), {}, "t.csv, line 12: a ragged row. It has 3 cells"),
    "long row": (with_line(2, "1,5,2,north,fern"), {}, "line 2: a ragged row.*decimal comma"),
    "open quote": (with_line(50, '1,2,north,"reed'), {}, "line 50: a quote is not closed"),
    "word": (with_line(30, "1,heavy,north,moss"), {}, "line 30, column 'mass': 'heavy' is not a number"),
    "infinity": (with_line(30, "1,-inf,north,moss"), {}, "line 30, column 'mass': the value is infinite"),
    "huge": (with_line(30, "1,1e300,north,moss"), {}, "column 'mass' is too large"),
    "repeated header": (CLEAN + CLEAN, {}, "line 62 repeats the header"),
    "repeated header of words": ("a,kind\nx,p\nkind,a\ny,q\n", {}, "line 3 repeats the header"),
    "statistics": (CLEAN + "3.5,70,avg,\n0.5,9,max,\n", {"target": "mass"}, "last 2 rows .* marked 'avg'"),
    "totals": (CLEAN + "3.5,7000,Total,\n", {"target": "mass"}, "last row is marked 'Total'"),
    "decimal commas": (FRAME.to_csv(index=False, sep=";", decimal=","), {}, "line 2.*set data.decimal"),
    "points beside commas": (CLEAN, {"decimal": ","}, "line 2, column 'petal length': '0.25' is not a number"),
    "thousands": (with_column([f"{n},000.5" for n in range(60)]), {}, "column 'extra'.*thousands"),
    "money": (with_column(["$5", "$7"] * 30), {}, "column 'extra': '\\$5' is not a number"),
    "percent": (with_column(["5%", "7.5 %"] * 30), {}, "column 'extra': '5%' is not a number"),
    "units": (with_column([f"{n} kg" for n in range(60)]), {}, "column 'extra': '0 kg' is not a number"),
    "mostly unknown": (with_column(["unknown"] * 50 + list(range(10))), {}, "'unknown'.*add it to data.missing"),
    "head": (CLEAN, {"target": "mass", "head": "tanh"}, "line 2, column 'mass'.*outside the range of the tanh"),
    "cp1252": (CLEAN.encode("cp1252"), {}, "not in the utf-8 encoding.*data.encoding"),
    "utf-16": (CLEAN.encode("utf-16"), {}, "not in the utf-8 encoding.*data.encoding"),
    "unknown delimiter": (CLEAN.replace(",", ":"), {}, "set data.delimiter"),
    "empty": ("\n", {}, "is empty"),
    "header only": (HEADER, {}, "a header and no rows"),
    "not parquet": (CLEAN, {"name": "t.parquet"}, "not a readable Parquet file"),
    "empty parquet": (FRAME[:0].to_parquet(), {"name": "t.parquet"}, "no row has a value"),
    "lists": (FRAME.assign(extra=[[1]] * 60).to_parquet(), {"name": "t.parquet"}, "column 'extra' holds list"),
}


@pytest.mark.parametrize(("content", "settings", "message"), REFUSED.values(), ids=REFUSED)
def test_bad_tables_are_refused_with_the_place_and_the_cause(table, content, settings, message):
    with pytest.raises(InputError, match=message):
        table(content, **settings)


def test_a_bad_cell_far_beyond_the_first_rows_is_found(table):
    with pytest.raises(InputError, match="line 6002, column 'mass': 'x'"):
        table("\n".join([HEADER, *ROWS * 100, "1,x,north,fern"]))


WARNED = {
    "row numbers": (np.arange(60) + 500, "looks like an identifier"),
    "names": ([f"plant-{n}" for n in range(60)], "looks like an identifier"),
    "labels again": (FRAME["kind"].str.upper(), "looks like a copy of the target"),
    "labels as numbers": (np.arange(60) // 20 * 2.5, "looks like a copy of the target"),
    "dates": (["2024-01-05", "2024-02-11"] * 30, "looks like dates"),
    "written dates": (["5 Jan 2024", "Feb 11, 2024"] * 30, "looks like dates"),
    "some numbers": (["a", "b", "c", "4"] * 15, "cells such as '4', and is read as categories"),
    "few quantities": (["2WD", "4WD"] * 30, "cells such as '2WD', and is read as categories"),
    "spellings": (["male", "Male", "female", "female"] * 15, "'Male' and 'male' may be two spellings"),
    "empty": (np.nan, "is empty in the training rows"),
}


@pytest.mark.parametrize(("values", "warning"), WARNED.values(), ids=WARNED)
def test_doubtful_columns_are_pointed_out(table, values, warning):
    (found,) = table(with_column(values)).warnings
    assert "'extra'" in found
    assert warning in found


def test_rare_flags_and_rare_classes_are_not_taken_for_copies(table):
    assert table(with_column([1, 2] + [0] * 58), val_fraction=0, test_fraction=0).warnings == ()
    rare = pd.DataFrame({"flag": np.arange(1000) == 500, "kind": np.arange(1000) < 3})
    assert table(rare.to_csv(index=False), val_fraction=0, test_fraction=0).warnings == ()


def test_a_rescaled_copy_of_a_numeric_target_is_pointed_out(table):
    found = table(with_column(FRAME["mass"] * -2.2 + 7), target="mass", task="regression").warnings
    assert found == ("Column 'extra' looks like a copy of the target, and data.keep keeps it as an input.",)


def test_repeated_rows_are_pointed_out(table):
    assert "val rows repeat a train row" in table("\n".join([HEADER, *ROWS, *ROWS])).warnings[0]


def test_numbers_become_categories_only_on_request(table):
    content = with_column(["10", "9", " 9", ""] * 15)
    assert table(content).columns[-1].kind == "number"
    dataset = table(content, categorical=["extra"], val_fraction=0, test_fraction=0)
    assert dataset.training.train.x[:4, -3:].tolist() == [[0, 1, 0], [1, 0, 0], [1, 0, 0], [0, 0, 1]]


def test_rare_categories_share_no_feature(table):
    dataset = table(with_column(list("aaabbc") * 10), max_categories=2, ignore="site", val_fraction=0, test_fraction=0)
    assert dataset.training.train.x[2:6, 3:].tolist() == [[1, 0], [0, 1], [0, 1], [0, 0]]
    assert "only the 2 commonest" in dataset.warnings[0]


def test_rows_without_a_target_are_dropped_on_request(table):
    dataset = table(CLEAN, target="petal length", drop_unlabelled=True)
    labelled = table(FRAME.dropna().to_csv(index=False), target="petal length")
    assert identity(dataset) == identity(labelled)
    assert dataset.warnings == ("Rows left out because they have no target: 9.",)


def test_booleans_and_the_word_none_are_values(table):
    frame = FRAME.assign(ripe=np.arange(60) % 2 == 0, kind=FRAME["kind"].replace("moss", "None"))
    frame.to_parquet(buffer := io.BytesIO())
    assert identity(table(frame.to_csv(index=False))) == identity(table(buffer.getvalue(), name="t.parquet"))
    assert table(frame.to_csv(index=False)).classes == ("fern", "None", "reed")
