"""Writes tiny data sets in the layouts that their publishers use."""

import pickle
import struct
import wave

import h5py
import numpy as np

from ntb_tasks.cifar10_dvs import Cifar10Dvs


def made(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def spike_file(path, samples, labels):
    """`samples` are pairs of times and units."""
    with h5py.File(made(path), "w") as file:
        for column, (name, dtype) in enumerate([("times", "f2"), ("units", "u2")]):
            entry = file.create_dataset(f"spikes/{name}", (len(samples),), h5py.vlen_dtype(dtype))
            for n, sample in enumerate(samples):
                entry[n] = np.array(sample[column], dtype)
        file["labels"] = labels
    return path


def heidelberg(folder, name, parts, count=12):
    random = np.random.default_rng(0)
    for part in parts:
        samples = [
            (np.sort(random.random(90)), random.integers(700, size=90)) for _ in range(count)
        ]
        spike_file(folder / name / f"{name}_{part}.h5", samples, np.arange(count, dtype="u2") % 20)


def cifar(folder, names, label_key):
    random = np.random.default_rng(0)
    for name in names:
        batch = {"data": random.integers(256, size=(6, 3072), dtype="u1"), label_key: [0, 1, 9] * 2}
        made(folder / name).write_bytes(pickle.dumps(batch, protocol=2))


def n_mnist(folder):
    for part in ("Train", "Test"):
        for digit in range(4):
            events = [(digit, 33, 1 << 23 | 999), (0, 1, 299_999), (2, 2, 300_000)]
            content = b"".join(bytes([x, y]) + rest.to_bytes(3, "big") for x, y, rest in events)
            made(folder / "nmnist" / part / str(digit) / "00001.bin").write_bytes(content)


def aedat2(path, events):
    """`events` are (x, y, polarity, t) as the camera sends them."""
    body = b"".join(struct.pack(">II", y << 8 | x << 1 | p, t) for x, y, p, t in events)
    made(path).write_bytes(b"#!AER-DAT2.0\r\n# Timestamps tick is 1 us\r\n" + body)


def cifar10_dvs(folder, count=2):
    for file in Cifar10Dvs.files:
        kind = folder / file.unpacks_to
        for n in range(count):
            events = [(n, 3, t % 2, t) for t in range(23)]
            aedat2(kind / f"cifar10_{kind.name}_{n}.aedat", events)


def aedat3(path, events):
    content = b"#!AER-DAT3.1\r\n#Format: RAW\r\n#!END-HEADER\r\n"
    for packet in np.array_split(np.array(events), 3):
        content += struct.pack("<HHIIIIII", 1, 1, 8, 4, 0, *[len(packet)] * 3)
        for x, y, p, t in packet.tolist():
            content += struct.pack("<II", x << 17 | y << 2 | p << 1 | 1, t)
    made(path).write_bytes(content)


def dvs_gesture(folder):
    """Gesture k has 45 events at x = k, y = 100, between events that belong to no gesture."""
    folder = folder / "dvsgesture" / "DvsGesture"
    for part, name in [("train", "user01_led"), ("test", "user24_natural")]:
        events = [(k, 100, 1, 1000 * k + t) for k in range(1, 12) for t in range(-1, 46)]
        aedat3(folder / f"{name}.aedat", events)
        rows = [f"{k},{1000 * k},{1000 * k + 45}" for k in (1, 2, 5, 4, 11)]
        text = "\r\n".join(["class,startTime_usec,endTime_usec", *rows, ""])
        (folder / f"{name}_labels.csv").write_text(text)
        (folder / f"trials_to_{part}.txt").write_text(f"{name}.aedat\nuser99_absent.aedat\n\n")
    return folder


def pre_cut_gestures(folder):
    for part in ("Train", "Test"):
        for k in range(3):
            path = folder / "dvsgesture" / f"ibmGesture{part}" / "user01_led" / f"{k}.npy"
            np.save(made(path), np.array([(k, 100, 1, t / 2) for t in range(45)]))


def tone(path, hertz, samples=16_000, rate=16_000):
    signal = 8000 * np.sin(2 * np.pi * hertz * np.arange(samples) / rate)
    signal += np.random.default_rng(0).normal(0, 50, samples)
    with wave.open(str(made(path)), "wb") as file:
        file.setparams((1, 2, rate, 0, "NONE", ""))
        file.writeframes(signal.astype("<i2").tobytes())


def gsc(folder):
    folder = folder / "gsc" / "SpeechCommands" / "speech_commands_v0.02"
    for word, hertz in [("bed", 300), ("go", 1000), ("yes", 3000)]:
        for speaker in "abc":
            tone(
                folder / word / f"{speaker}_nohash_0.wav",
                hertz,
                12_000 if word == "bed" else 16_000,
            )
    tone(folder / "_background_noise_" / "hum.wav", 50, 40_000)
    for name, speaker in [("validation", "b"), ("testing", "c")]:
        clips = [f"{word}/{speaker}_nohash_0.wav\n" for word in ("bed", "go", "yes")]
        (folder / f"{name}_list.txt").write_text("".join(clips))
    return folder


def timit(folder, case=str.upper):
    """Utterances of 23 frames."""
    for part, speaker, hertz in [
        ("train", "fa0", 200),
        ("train", "mb0", 210),
        ("test", "mc0", 900),
    ]:
        for sentence in ("sa1", "si648", "sx27"):
            stem = f"timit/{part}/dr1/{speaker}/{sentence}"
            tone(folder / "timit" / case(f"{stem}.wav"), hertz, 4000)
            (folder / "timit" / case(f"{stem}.phn")).write_text(
                "0 900 h#\n900 3000 aa\n3000 4000 pau\n"
            )
