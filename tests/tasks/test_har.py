import zipfile

import numpy as np
import pytest
import torch

import neurobench_temporal as ntb
from ntb_tasks.har import ACTIVITIES, Activities

ROWS = 8


def lines_of(person):
    values = np.random.default_rng(person).normal(person, 3, (len(ACTIVITIES) * ROWS, 3))
    return [
        f"{person},{ACTIVITIES[n // ROWS]},{n},{x},{y},{z};" for n, (x, y, z) in enumerate(values)
    ]


def write_archive(folder, edit=lambda lines: lines, end="\n", people=range(1600, 1610)):
    (folder / "wisdm").mkdir(parents=True)
    with zipfile.ZipFile(folder / "wisdm/wisdm-dataset.zip", "w") as archive:
        archive.writestr("wisdm-dataset/raw/watch/accel/data_1600_accel_watch.txt", "not read")
        archive.writestr("__MACOSX/raw/watch/gyro/._data_1600_gyro_watch.txt", "not read")
        for person in people:
            name = f"wisdm-dataset/raw/watch/gyro/data_{person}_gyro_watch.txt"
            archive.writestr(name, end.join(edit(lines_of(person))) + end)
    return folder


def test_by_default_no_person_is_in_two_parts(tmp_path):
    data = Activities(steps=4).load(write_archive(tmp_path))
    train, valid, test = (data.summary["parts"][p]["groups"] for p in ("train", "valid", "test"))
    assert sorted(train + valid + test) == [str(person) for person in range(1600, 1610)]
    assert (len(valid), len(test)) == (1, 2)
    assert not data.warnings
    assert "holds 10 people, and the published set 51" in data.caveat


def test_windows_have_one_activity_and_are_standardised_by_person(tmp_path):
    data = Activities(steps=4).load(write_archive(tmp_path))
    (person,) = data.summary["parts"]["valid"]["groups"]
    rows = np.array([line[:-1].split(",")[3:] for line in lines_of(int(person))], float)
    rows = torch.from_numpy((rows - rows.mean(0)) / rows.std(0)).float()
    starts = [ROWS * activity + offset for activity in range(18) for offset in (0, 2, 4)]
    torch.testing.assert_close(data.valid.inputs, torch.stack([rows[n : n + 4] for n in starts]))
    assert data.valid.targets.tolist() == [start // ROWS for start in starts]


def test_the_published_split_tests_a_fifth_of_the_windows_and_says_that_it_leaks(tmp_path):
    data = Activities(steps=4, split="published").load(write_archive(tmp_path))
    assert [len(split) for split in (data.train, data.valid, data.test)] == [389, 43, 108]
    assert "split=published leaks" in data.warnings[-1]


def test_windows_line_ends_give_the_same_data(tmp_path):
    plain, other = write_archive(tmp_path / "a"), write_archive(tmp_path / "b", end="\r\n")
    assert Activities(steps=4).load(plain).describe() == Activities(steps=4).load(other).describe()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"edit": lambda lines: [*lines[:2], "1600,N,0,1,2,3;"]}, "1600_gyro_watch.txt: row 3"),
        ({"edit": lambda lines: [*lines[:2], "1600,A,0,1"]}, "1600_gyro_watch.txt: row 3"),
        ({"edit": lambda lines: lines[:1]}, "holds no movement"),
        ({"people": []}, "holds no file like"),
        ({}, "Only 0 windows of 200 rows"),
    ],
)
def test_a_bad_archive_is_refused_with_its_cause(tmp_path, arguments, message):
    with pytest.raises(ntb.UserError, match=message):
        Activities().load(write_archive(tmp_path, **arguments))


@pytest.mark.slow
def test_the_real_files_of_47_people_give_the_known_number_of_windows(real_data):
    if not (real_data / "wisdm").is_dir():
        pytest.skip("put WISDM into the data folder")
    sets = Activities(split="published").datasets(real_data)
    if "47 people" not in sets.caveat:
        pytest.skip("the count is known for the copy that lacks four people")
    assert len(sets.train) + len(sets.test) == 29_247
