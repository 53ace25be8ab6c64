import gzip

import numpy as np
import pandas as pd
import pytest

from fedsim_des.core.tabular import read_table
from fedsim_des.problems.describe import describe

CLEAN = "site,age,income,label\nOslo,31,1200.5,sí\nMálaga,45,-0.25,no\nOslo,22,3,no\n"
SEMICOLONS = CLEAN.replace(",", ";")
SAVED = {
    "clean": CLEAN,
    "byte-order mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": SEMICOLONS.replace(".", ","),
    "grouped thousands": SEMICOLONS.replace(".", ",").replace("1200", "1.200"),
    "quoted thousands": CLEAN.replace("1200.5", '"1,200.5"'),
    "quoted decimal commas": CLEAN.replace("1200.5", '"1200,5"').replace("-0.25", '"-0,25"'),
    "title": 'Survey, by site and "label\n\nlabel,what we predict\n' + CLEAN,
    "sep line": "sep=;\n" + SEMICOLONS,
    "blank rows": CLEAN.replace("\nM", "\n\n  \n,,,\nM") + "\n\n",
    "header case and spaces": CLEAN.replace("label", " Label ").replace("site", "SITE").replace(",", ", "),
    "trailing separators": CLEAN.replace("\n", ",\n").replace("label,", "label"),
    "index column": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
    "other Unicode forms": CLEAN.replace("á", "a\u0301").replace("-", "\u2212"),
}


@pytest.fixture
def csv(tmp_path):
    def save(text, name="my data (é).csv", **options):
        (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return {"kind": "csv", "path": tmp_path / name, **options}

    return save


def assert_clean(instance):
    assert instance.train.x.tolist() == [[31, 1200.5], [45, -0.25], [22, 3]]
    assert (instance.train.y.tolist(), instance.class_names) == ([1, 0, 0], ["no", "sí"])
    assert (instance.client_names, instance.train.rows.tolist()) == (["Málaga", "Oslo"], [1, 0, 2])


@pytest.mark.parametrize("form", SAVED)
def test_files_as_people_save_them(load, csv, form):
    assert_clean(load(csv(SAVED[form], client="site")))


def test_compressed_and_other_encodings(load, refused, csv):
    assert_clean(load(csv(gzip.compress(CLEAN.encode()), "data.CSV.GZ", client="site")))
    assert_clean(load(csv(CLEAN.encode("utf-16"), client="site", encoding="utf-16")))
    assert load(csv(CLEAN.encode("cp1252"), client="site")).train.y.tolist() == [1, 0, 0]
    refused("not UTF-8", csv(CLEAN.encode("utf-16"), client="site"))


@pytest.mark.parametrize("kind", ["parquet", "csv"])
def test_parquet(load, refused, csv, tmp_path, kind):
    frame = pd.read_csv(csv(CLEAN)["path"]).astype({"label": "category"})
    data = {"kind": kind, "path": tmp_path / "data.parquet", "client": "site"}
    frame.set_axis([7, 3, 9]).to_parquet(data["path"])
    assert_clean(load(data))
    frame.assign(age=[1, None, 3]).to_parquet(data["path"])
    refused("row 2, column 'age': found no value", data)
    frame.assign(photo=b"\xff").to_parquet(data["path"])
    refused("column 'photo': found '<.*binary>'", data)
    assert_clean(load(data | {"ignore": "photo"}))
    data["path"].write_text(CLEAN)
    refused("cannot read .*data.parquet", data)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("45", "NaN", "row 5, column 'age': found 'NaN'"),
        ("45", "", "row 5, column 'age': found no value"),
        ("45", "1e999", "row 5, column 'age'"),
        ("-0.25", "about 3", "row 5, column 'income': found 'about 3'"),
        ("-0.25", '"0,25"', "row 5, column 'income': found '0,25'"),
        ("-0.25", "0,25", "row 5: found 5 cells, but the table has 4"),
        ("45,-0.25", "4,5,0,25", "row 5: found 6 cells, but the table has 4"),
        (",-0.25,no", "", "row 5, column 'income': found no value"),
        ("25,no", "25,#N/A", "row 5, column 'label': found '#N/A'"),
        ("25,no", "25,No", "row 6, column 'label': found 'no'; another row has 'No'"),
        ("Málaga", '"Málaga', "quotation mark"),
        ("Oslo,22", "Total,22", "row 6, column 'site'.*row of totals"),
        ("income", "", "row 4: a cell has no column name"),
        ("45", "4_5", "row 5, column 'age': found '4_5'"),
        ("income", "age", "'age' appears twice"),
        ("label", "labels", "unknown column 'label'. Did you mean 'labels'"),
    ],
)
def test_a_bad_cell_is_named(refused, csv, old, new, message):
    error = refused(message, csv("A title\n\n" + CLEAN.replace(old, new), client="site"))
    assert error.key == ("problem", "data", "path")


def test_an_ambiguous_mark_is_settled_by_the_file_or_by_the_user(load, refused, csv):
    text = "a;b;label\n1.234;1;0\n5.000;2;1\n"
    refused("row 2, column 'a'.*'decimal'", csv(text))
    assert load(csv(text, decimal="."), dtype="float64").train.x[:, 0].tolist() == [1.234, 5]
    assert load(csv(text.replace(";2;", ";2,5;"))).train.x.tolist() == [[1234, 1], [5000, 2.5]]


def test_choosing_columns(load, refused, csv):
    refused("row 2, column 'site'.*'ignore'", csv(CLEAN))
    assert load(csv(CLEAN, ignore="site")).input_shape == (2,)
    assert load(csv(CLEAN, features=["INCOME"])).train.x.tolist() == [[1200.5], [-0.25], [3]]
    refused("is the label", csv(CLEAN, features=["age", "label"]))


def test_regression_with_a_test_file(load, refused, csv):
    test = csv("y;z;flag\n0,5;7;false\n", "test.csv")["path"]
    data = csv("flag,z,y\nTrue,1,2.5\nFalse,3,4\n", label=["y", "z"], test_path=test)
    instance = load(data, model="linear")
    assert (instance.train.x.tolist(), instance.train.y.tolist()) == ([[1], [0]], [[2.5, 1], [4, 3]])
    assert (instance.test.x.tolist(), instance.test.y.tolist(), instance.outputs) == ([[0]], [[0.5, 7]], 2)
    test.write_text("y,z\n1,2\n")
    assert refused("unknown column 'flag'", data, model="linear").key == ("problem", "data", "test_path")


def test_label_spellings(load, refused, csv):
    text = "x,label\n1,Yes\n2,yes.\n3,a\n4,A\n"
    assert load(csv(text, merge_spellings=True)).class_names == ["A", "Yes", "a"]
    assert load(csv(text, merge_spellings=False)).outputs == 4
    assert load(csv("x,label\n1,1.0\n2,1\n3,2\n"), model="mlp").class_names == [1, 2]
    refused("row 4, column 'label'", csv("x,label\n1,1\n2,2\n3,3+\n"))
    assert load(csv("x,label\n1,1\n2,2\n3,3+\n", task="classification")).class_names == ["1", "2", "3+"]


def test_cells_that_stand_for_missing(csv):
    table = read_table(csv("Rate,t\n1.5,0\n-,1\n")["path"], ["rate"])
    np.testing.assert_array_equal(table.numbers("rate", gaps=True), [1.5, np.nan])


@pytest.mark.parametrize("space", [" ", "\N{NO-BREAK SPACE}", "\N{NARROW NO-BREAK SPACE}"])
def test_thousands_grouped_by_any_space(csv, space):
    path = csv(f"site;income\nOslo;5{space}000,5\nLyon;12\n")["path"]
    assert read_table(path, ["income"]).numbers("income").tolist() == [5000.5, 12]


VISITS = "smoker,age,ward,label\nnever,31,10,a\ncurrent,45,2,b\n,22,2,a\n"


def test_categories_are_one_hot_in_one_order_for_both_files(load, csv):
    test = csv("label,WARD,age,smoker\nb,2.0,50,former\n", "test.csv")["path"]
    instance = load(csv(VISITS, categorical=["Ward", "smoker"], test_path=test))
    names = ["smoker=", "smoker=current", "smoker=former", "smoker=never", "age", "ward=2", "ward=10"]
    assert instance.feature_names == names
    assert instance.train.x.tolist() == [[0, 0, 0, 1, 31, 0, 1], [0, 1, 0, 0, 45, 1, 0], [1, 0, 0, 0, 22, 1, 0]]
    assert instance.test.x.tolist() == [[0, 0, 1, 0, 50, 1, 0]]
    assert f"features: {', '.join(names)}" in describe(instance)


def test_categories_from_parquet_are_those_of_pandas(load, csv, tmp_path):
    frame = pd.read_csv(csv(VISITS)["path"]).fillna("former").astype({"smoker": "category"}).drop(columns="age")
    frame.to_parquet(tmp_path / "data.parquet")
    instance = load({"kind": "parquet", "path": tmp_path / "data.parquet", "categorical": ["smoker", "ward"]})
    expected = pd.get_dummies(frame.drop(columns="label"), columns=["smoker", "ward"], prefix_sep="=")
    assert (instance.feature_names, instance.train.x.tolist()) == (list(expected), expected.to_numpy().tolist())


def test_categories_that_cannot_be_meant(refused, csv):
    refused("Columns of text: a, c. .*'categorical'.*'ignore'", csv("a,b,c,label\nx,1,yes,0\ny,2,no,1\n"))
    refused("'label' is the label", csv(VISITS, categorical=["smoker", "label"]))
    refused("another row has 'never'", csv(VISITS.replace("current", "Never"), categorical="smoker"))
    ids = "id,label\n" + "".join(f"p{row},{row % 2}\n" for row in range(100))
    assert refused("100 different values.*'ignore'", csv(ids, categorical="id")).key[-1] == "categorical"


def test_a_long_list_of_features_keeps_its_ends(load, csv):
    text = ",".join(["label", *(f"f{n}" for n in range(99)), "id"]) + "\n0" + ",1" * 100 + "\n1" + ",2" * 100
    (line,) = (line for line in describe(load(csv(text))) if line.startswith("features: f0, "))
    assert line.endswith("f13, ... 80 more ..., f94, f95, f96, f97, f98, id")
