"""Reading tables, and `speakerver experiments automlp`."""

import json

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

from speakerver.errors import InputError
from speakerver.experiments.automlp import methods
from speakerver.experiments.tables import read_table

ROWS = [(f"{n / 4}" if n != 3 else "?", ["red", "green", "blue"][n % 3], "yes" if n < 30 else "no") for n in range(60)]
BODY = "".join(",".join(row) + "\n" for row in ROWS)
CSV = "size,color,class\n" + BODY
ARFF = "@relation r\n@attribute size real\n@attribute color {red,green,blue}\n@attribute class {yes,no}\n@data\n"


def write_and_read_table(tmp_path, text, name="table.csv", label=None):
    (tmp_path / name).write_text(text, encoding="utf-8")
    return read_table(tmp_path / name, 1500, label)


@pytest.mark.parametrize(
    ("name", "text", "label"),
    [
        ("table.arff", ARFF + BODY, None),
        ("bare.csv", BODY, None),
        ("excel.csv", "\ufeff" + CSV.replace(",", ";").replace(".", ",").replace("\n", "\r\n"), None),
        ("gaps.tsv", CSV.replace(",", "\t").replace("?", ""), None),
        ("r.csv", '"","size","color","class"\n' + "".join(f'"{n}",{",".join(r)}\n' for n, r in enumerate(ROWS)), None),
        ("first.csv", "class,size,color\n" + "".join(f"{c},{a},{b}\n" for a, b, c in ROWS), "class"),
    ],
)
def test_table_formats_give_equal_folds(name, text, label, tmp_path):
    clean, other = (
        next(write_and_read_table(tmp_path, CSV).iterate_folds()),
        next(write_and_read_table(tmp_path, text, name, label).iterate_folds()),
    )
    assert clean.train.shape == (30, 4) and clean.train[:, 0].mean() == pytest.approx(0)
    for expected, actual in zip(clean, other, strict=True):
        np.testing.assert_array_equal(expected, actual)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "", "no rows"),
        ("a.csv", CSV + "1,red\n", "row 61 has no class"),
        ("a.csv", CSV + "1,red,yes,4\n", "line 62: there are more fields"),
        ("a.csv", CSV + "<5,red,yes\n", "line 62: '<5' is in a column of numbers"),
        ("a.csv", CSV + "inf,red,yes\n", "infinite"),
        ("a.csv", CSV.replace("size", "color"), "two columns are named 'color'"),
        ("a.csv", "a,b\n" + "".join(f"1,{n}\n" for n in range(50)), "name it with `label`"),
        ("a.csv", "yes\nno\n" * 20, "at least one other"),
        ("a.arff", BODY, "as dense ARFF"),
        ("a.arff", ARFF + BODY + "1,pink,yes\n", "pink"),
        ("a.npz", BODY, "x_train"),
    ],
)
def test_invalid_table_raises_input_error(name, text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        write_and_read_table(tmp_path, text, name)


@pytest.mark.parametrize(
    ("template", "group", "decimal", "delimiter"),
    [
        ("{:,.1f}", ",", ".", ","),
        ("{:,.0f}", ",", ".", ","),
        ("${:,.2f}", ",", ".", ","),
        ("{:,.1f}", ".", ",", ","),
        ("{:,.0f}", ".", ",", ";"),
        ("{:,.1f} %", "\u202f", ",", ";"),
        ("{:,.1f}", "'", ".", ";"),
    ],
)
@pytest.mark.parametrize("header", ["amount,class\n", ""])
def test_numbers_with_digit_groups_are_one_numeric_column(template, group, decimal, delimiter, header, tmp_path):
    values = [1000 - 70 * index for index in range(40)]
    cells = [template.format(value).translate(str.maketrans({",": group, ".": decimal})) for value in values]
    body = "".join(f'"{cell}"{delimiter}{"ab"[index % 2]}\n' for index, cell in enumerate(cells))
    features = write_and_read_table(tmp_path, header.replace(",", delimiter) + body).features
    assert sorted(features.to_numpy().ravel()) == sorted(values)


def test_column_with_two_decimal_separators_raises_input_error(tmp_path):
    with pytest.raises(InputError, match=r"line 3: '1\.000,5' has another decimal separator"):
        write_and_read_table(tmp_path, "amount,class\n" + '"1,000.5",a\n"1.000,5",b\n' * 20)


def test_npz_images_are_not_standardized(tmp_path):
    images = np.zeros((40, 2, 3), np.uint8)
    images[:, 0, 0] = np.arange(40)
    np.savez(tmp_path / "images.npz", x_train=images, y_train=np.arange(40) % 2)
    fold = next(read_table(tmp_path / "images.npz", 30).iterate_folds())
    assert fold.train.shape == (15, 6) and not fold.train[:, 1:].any()
    assert len(set(zip(fold.train[:, 0] % 2, fold.train_labels, strict=True))) == 2


def test_automlp_command_reports_on_a_csv_table(run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(methods, "HIDDEN", (5, 10))
    monkeypatch.setattr(methods, "SVC_GRID", {"C": [0.001, 8], "gamma": [0.1]})
    load_iris(as_frame=True).frame.to_csv(file := tmp_path / "iris.csv", index=False)
    folds = pd.DataFrame(json.loads(run_cli("experiments", "automlp", file, "--out", tmp_path, "--json").stdout))
    sums = folds.groupby("method")[["tested", "correct"]].sum()
    assert sums.tested.tolist() == [150] * 3 and sums.correct.min() > 130
    assert f"| AutoMLP | {sums.correct['AutoMLP'] / 1.5:.2f} |" in (tmp_path / "automlp.md").read_text()
    assert len(pd.read_csv(tmp_path / "automlp-folds.csv")) == 6 and (tmp_path / "automlp.svg").is_file()
    for arguments, message in (([file, file], "needs unique names"), ([file, "--label", "x"], "no column 'x'")):
        result = run_cli("experiments", "automlp", *arguments, "--out", tmp_path)
        assert result.exit_code == 2 and message in result.stderr
