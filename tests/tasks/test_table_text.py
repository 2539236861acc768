"""Every way of saving a table gives the same data, and a broken table a message."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import neurobench_temporal as ntb
from ntb_tasks.own_data import OwnData
from ntb_tasks.own_data.tables.table import load_table

COUNT, STEPS = 24, 6
VALUES = np.random.default_rng(0).normal(3, 2, (COUNT, STEPS, 2)).round(4)
WORDS = [("run", "sit", "walk")[n % 3] for n in range(COUNT)]
LENGTHS = [STEPS - n % 4 for n in range(COUNT)]
HEADER = "label," + ",".join(f"t{t}" for t in range(STEPS))


def joined(values):
    return ",".join(map(str, values))


ROWS = [f"{word},{joined(one[:, 0])}" for word, one in zip(WORDS, VALUES, strict=True)]
CLEAN = "\n".join(ROWS)
NAMED = f"{HEADER}\n{CLEAN}"
STEP_ROWS = [
    f"s{n},{t},{joined(VALUES[n, t])},{WORDS[n]}" for n in range(COUNT) for t in range(LENGTHS[n])
]
LONG = "\n".join(["sample,time,x,y,activity", *STEP_ROWS])
FRAME = pd.DataFrame(VALUES[..., 0]).assign(label=WORDS)


def load(path, **options):
    return OwnData(path=str(path), **options).load(Path())


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.csv", **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        described = load(path, **options).describe()
        return described | {"schema": None, "channels": None}

    return read


def with_cell(text, line, column, cell):
    rows = [row.split(",") for row in text.split("\n")]
    rows[line - 1][column : column + 1] = [] if cell is None else [cell]
    return "\n".join(map(",".join, rows))


SAVED = {
    "header": NAMED,
    "header of other words": f"Klasse,a,b,c,d,e,f\n{CLEAN}",
    "header of numbers": f"Klasse,1,2,3,4,5,6\n{CLEAN}",
    "header of times": f"Label,0.0,0.1,0.2,0.3,0.4,0.5\n{CLEAN}",
    "titles": f"Walks of May, 2nd batch\nRate,100\n\n{NAMED}",
    "padded title": f"Walks,,,,,,\n,,,,,,\n{CLEAN}",
    "units": f"{HEADER}\n-,g,g,g,g,g,g\n{CLEAN}",
    "german": "sep=;\n" + NAMED.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": "\n".join(
        ",".join(f'"{cell.replace(".", ",")}"' for cell in row.split(",")) for row in ROWS
    ),
    "spaces": CLEAN.replace(",", "   "),
    "windows": "\ufeff" + NAMED.replace("\n", "\r\n\r\n") + "\r\n,,,,,,\r\n",
    "trailing separator": NAMED.replace("\n", ",\n") + ",",
    "letter case": "\n".join([*ROWS[:3], *(f" {row.title()}" for row in ROWS[3:])]),
    "joined files": "\n".join([HEADER, *ROWS[:9], HEADER, *ROWS[9:]]),
    "headings above the header": f"Who,Values,,,,,\n{NAMED}",
    "rows that end in a semicolon": CLEAN.replace("\n", ";\n") + ";",
    "old line ends": NAMED.replace("\n", "\r"),
    "minus signs": NAMED.replace("-", "−"),
    "pandas": FRAME.to_csv(),
    "label last": FRAME.to_csv(header=False, index=False),
    "other columns": FRAME.rename(columns={t: f"t{t}" for t in range(STEPS)})
    .assign(age=31, note="ok")
    .iloc[:, ::-1]
    .to_csv(),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_table_dialect_gives_the_same_data(read, form):
    assert read(SAVED[form]) == read(CLEAN)


def test_numbers_as_labels_sort_by_size_whatever_their_spelling(read):
    labels = ["10", "2", "-1", "1.0e+01", "2.0", "-1"] * 4
    rows = [f"{label}\t" + row.partition(",")[2] for label, row in zip(labels, ROWS, strict=True)]
    assert read("\n".join(rows).replace(",", "\t"), "a.tsv")["class_names"] == ["-1", "2", "10"]


def test_a_first_sample_that_resembles_a_header_is_kept(read):
    for text in (CLEAN.replace("run", "target"), "\n".join(["run,1,2,3,4,5,6", *ROWS[1:]])):
        assert sum(read(text)["sizes"].values()) == COUNT


def test_a_column_may_give_the_split(read):
    table = FRAME.assign(split=["Test"] * 9 + ["train"] * 15).to_csv(index=False)
    assert read(table)["sizes"] == {"train": 12, "valid": 3, "test": 9}


def test_two_columns_that_could_be_the_label_need_a_choice(read):
    text = "\n".join(f"{n % 2},{joined(VALUES[n, :, 0])},{n % 3}" for n in range(COUNT))
    with pytest.raises(ntb.UserError, match="label_column"):
        read(text)
    assert read(text, label_column="last")["class_names"] == ["0", "1", "2"]
    assert read(text, label_column="1")["class_names"] == ["0", "1"]


BROKEN = [
    ("a.csv", with_cell(NAMED, 5, 2, ""), "line 5: value 2 is missing"),
    ("a.csv", with_cell(NAMED, 5, 2, "NaN"), "line 5: value 2 is missing"),
    ("a.csv", with_cell(NAMED, 5, 6, ""), "line 5: the last value is missing"),
    ("a.csv", with_cell(NAMED, 5, 2, "1e99"), "line 5: value 2 is infinite or too large"),
    ("a.csv", with_cell(CLEAN, 1, 1, "#DIV/0!"), "line 1: found '#DIV/0!'"),
    ("a.csv", with_cell(NAMED, 5, 0, ""), "line 5: the label is missing"),
    ("a.csv", with_cell(NAMED, 5, 0, "wlak"), "line 5: no other sample has the label 'wlak'"),
    ("a.csv", with_cell(NAMED, 5, 2, None), "line 5 has 6 cells"),
    ("a.csv", with_cell(NAMED, 5, 2, "1,2"), "line 5 has 8 cells"),
    ("a.csv", f"run,,,,,,\n{CLEAN}", "line 1: this sample has no values"),
    ("a.csv", f"run,0.5\n{CLEAN}", "line 1 has 2 cells"),
    ("a.csv", with_cell(NAMED, 5, 2, '"1,234"'), "line 5: the mark in '1,234'"),
    ("a.csv", "a;1.234;987\nb;12;13\n" * 4, "line 1: the mark in '1.234'"),
    ("a.csv", "\n".join(ROWS[::3]), "line 1: .* single class"),
    ("a.csv", with_cell(NAMED, 3, 0, "läuft").encode("latin-1"), "line 3: not UTF-8"),
    ("a.csv", "", "no rows"),
    ("a.csv", with_cell(NAMED, 5, 2, "1\x002"), "line 5: a NUL"),
    ("a.csv", f"{NAMED}\nTotal,1,2,3,4,5,6", "line 26: 'Total' sums up"),
    ("a.csv", with_cell(with_cell(NAMED, 5, 2, "x"), 2, 0, '"r\nun"'), "line 6: found 'x'"),
    ("a.csv", "\n".join([NAMED, *ROWS * 20, f"{ROWS[0]},1"]), "line 506 has 8 cells"),
    ("a.csv", "\n".join([NAMED, *ROWS * 20, f"{ROWS[0]},1,2"]), "line 506 has 9 cells"),
    ("a.csv", "\n".join([NAMED, *ROWS * 20, f'"{CLEAN}']), "line 506: a quote is left open"),
    ("a.csv", LONG.replace(",run", " kPa,run").replace(",sit", " kPa,sit"), "line 2: found .* kPa"),
    ("a.csv", with_cell(LONG, 4, 4, "sit"), "line 4: sample 's0' has the label 'sit'"),
    ("a.csv", with_cell(LONG, 4, 1, "0"), "line 4: sample 's0' already has this time"),
    ("a.csv", with_cell(LONG, 4, 2, ""), "line 4: a value is missing"),
    ("a.csv", "time,x,label\n0,1.5,a\n1,2.5,a\n2,1.5,b\n3,0.5,b", "Add a column `sample`"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[b[2] for b in BROKEN])
def test_error_for_a_broken_file_gives_its_name_and_line(read, name, content, message):
    with pytest.raises(ntb.UserError, match=f"{name}.*{message}"):
        read(content, name)


@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_the_text_of_numbers_is_never_taken_from_a_changed_file(line_end, tmp_path):
    (path := tmp_path / "a.csv").write_text(NAMED, newline=line_end)
    columns = load_table(path, ()).columns
    assert columns[1].text.at(0) == str(VALUES[0, 0, 0])
    path.write_text(f"{NAMED}\n{ROWS[0]}")
    with pytest.raises(ntb.UserError, match="changed while it was read"):
        columns[2].text.at(0)
