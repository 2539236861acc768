import struct

import numpy as np
import pytest
from official_formats import made

import neurobench_temporal as ntb
from ntb_tasks.own_data.sounds import read_clips, read_sounds

WAVE = np.array([[0, 0.5], [-0.5, 0.25], [-1, 0], [0.75, -0.25]])
PCM, FLOAT, EXTENSIBLE = 1, 3, 0xFFFE
GUID_END = bytes.fromhex("000000001000800000aa00389b71")


def wav(path, values=WAVE, rate=8000, bits=16, kind=PCM, extensible=False):
    size, channels = bits // 8, values.shape[1]
    if kind == FLOAT:
        data = values.astype(f"<f{size}").tobytes()
    else:
        whole = (values.ravel() + (bits == 8)) * 2 ** (bits - 1)
        data = b"".join(int(v).to_bytes(size, "little", signed=bits > 8) for v in whole)
    block = size * channels
    form = struct.pack(
        "<HHIIHH", EXTENSIBLE if extensible else kind, channels, rate, rate * block, block, bits
    )
    if extensible:
        form += struct.pack("<HHIH", 22, bits, 3, kind) + GUID_END
    chunks = {b"fmt ": form, b"bext": b"made by a recorder", b"data": data}
    body = b"".join(name + struct.pack("<I", len(own)) + own for name, own in chunks.items())
    made(path).write_bytes(b"RIFF" + struct.pack("<I", len(body) + 4) + b"WAVE" + body)
    return path


@pytest.fixture
def read(tmp_path):
    def read(names, pattern="", **reading):
        for name in names.split():
            wav(tmp_path / name)
        return read_sounds(tmp_path, ntb.Reading(**reading), pattern)

    return read


def labels(found):
    return [target.item() for target in found.targets]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("extensible", [False, True])
@pytest.mark.parametrize(
    ("kind", "bits"), [(PCM, 8), (PCM, 16), (PCM, 24), (PCM, 32), (FLOAT, 32), (FLOAT, 64)]
)
def test_every_sample_format_gives_the_same_values(tmp_path, kind, bits, extensible):
    path = wav(tmp_path / "a.wav", bits=bits, kind=kind, extensible=extensible)
    found = read_clips([path], ntb.Reading())
    assert np.array_equal(found.inputs, [WAVE]) and found.schema.sample_rate == 8000


def test_folders_are_classes_and_what_is_unknown_or_left_out_is_said(read):
    found = read("all/no/a.WAV all/yes/a.wav all/yes/._a.wav all/yes/b.mp3")
    assert (labels(found), found.groups, found.parts) == (["no", "yes"], None, None)
    assert "b.mp3" in found.warnings[0] and "speaker may be in both" in found.warnings[1]


def test_folders_give_parts_and_a_pattern_the_group(read):
    found = read("Test/no/bo_1.wav train/no/al_1.wav train/yes/al_2.wav", "{group}_{}.wav")
    assert (labels(found), found.groups) == (["no", "no", "yes"], ["bo", "al", "al"])
    assert (found.parts, list(found.warnings)) == (["test", "train", "train"], [])


def test_folders_that_differ_only_in_the_part_are_parts(read):
    found = read("audio_test/1_a.wav audio_train/2_a.wav", "{label}_{}")
    assert (labels(found), found.parts) == (["1", "2"], ["test", "train"])


def test_a_class_may_be_called_train(read):
    found = read("car/a.wav test_tone/a.wav train/a.wav")
    assert (labels(found), found.parts) == (["car", "test_tone", "train"], None)


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        ("3_al_0.wav 7_bo_32.wav", "{label}_{group}_{}"),
        ("al/3_x_0.wav bo/7_y_1.wav", "{group}/{label}_{}"),
        ("3/al/a.wav 7/bo/a.wav", "{group}/{}"),
    ],
)
def test_a_pattern_reads_labels_and_groups_from_names(read, names, pattern):
    found = read(names, pattern, objective="regress")
    assert (labels(found), found.groups) == ([3, 7], ["al", "bo"])


def test_sounds_to_predict_need_no_labels_and_must_have_the_stored_rate(read, tmp_path):
    stored = ntb.Reading(schema=read("no/a.wav yes/a.wav").schema)
    for path in (tmp_path / "no", tmp_path / "no/a.wav"):
        found = read_sounds(path, stored)
        assert (found.ids, found.targets) == (["a.wav"], None)
    with pytest.raises(ntb.UserError, match="16,000 samples a second, and the model has 8,000"):
        read_sounds(wav(tmp_path / "b.wav", rate=16_000), stored)


@pytest.mark.parametrize(
    ("names", "pattern", "message"),
    [
        ("3_al_0.wav 7_bo_0.wav", "", "Cannot tell the label .*name_pattern="),
        ("no/a.wav yes/a.wav b.wav", "", r"label of .*b\.wav"),
        ("no/a.wav yes/al/a.wav", "", "label of .*al"),
        ("train/no/a.wav test/no/a.wav more/no/a.wav", "", "more.* outside"),
        ("3_al_0.wav b.wav", "{label}_{group}_{}", r"b\.wav does not fit"),
        ("go_al_0.wav turn_on_al_0.wav", "{label}_{group}_{}", "turn_on.* several ways"),
        ("a_b.wav", "{label}_{speaker}", "Expected {label} or {group}"),
    ],
)
def test_unclear_labels_are_refused(read, names, pattern, message):
    with pytest.raises(ntb.UserError, match=message):
        read(names, pattern)


@pytest.mark.parametrize(
    ("form", "message"),
    [
        ({"rate": 44_100}, "44,100 samples a second"),
        ({"values": WAVE[:, :1]}, "1 channels"),
        ({"values": WAVE[:0]}, "empty"),
        ({"values": WAVE * np.nan, "kind": FLOAT, "bits": 32}, "not finite"),
    ],
)
def test_a_sound_that_is_empty_or_unlike_the_others_is_refused(tmp_path, form, message):
    with pytest.raises(ntb.UserError, match=rf"b\.wav.*{message}"):
        read_clips([wav(tmp_path / "a.wav"), wav(tmp_path / "b.wav", **form)], ntb.Reading())


def test_a_sound_that_is_cut_anywhere_is_refused(tmp_path):
    whole = wav(tmp_path / "a.wav").read_bytes()
    for end in range(len(whole)):
        (tmp_path / "a.wav").write_bytes(whole[:end])
        with pytest.raises(ntb.UserError, match=r"a\.wav.* cut short"):
            read_clips([tmp_path / "a.wav"], ntb.Reading())
