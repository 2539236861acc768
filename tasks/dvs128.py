"""The file reader and base class of the two tasks recorded with a DVS128 camera."""

import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

import neurobench_temporal as ntb

SIDE = 128
_EVENT_BYTES = 8
_PACKET_HEADER = struct.Struct("<HHIIIIII")
_POLARITY_PACKET = 1


def figshare_archive(folder: str, suffix: str, key: int, md5: str) -> ntb.DataFile:
    """Return the archive of `folder`, at the two addresses where figshare serves scripts."""
    return ntb.DataFile(
        folder + suffix,
        f"https://ndownloader.figshare.com/files/{key}",
        mirrors=(f"https://api.figshare.com/v2/file/download/{key}",),
        md5=md5,
        unpacks_to=folder,
    )


def read_aedat(io: Any, path: Path) -> NDArray[Any]:
    """Return the events of an AEDAT 2.0, 3.1 or 4 file. `io` is `tonic.io`.

    Its `read_dvs_128` and `read_dvs_ibm` fail in release 1.7, so addresses are decoded here.
    """
    if path.suffix == ".aedat4":
        events = io.read_aedat4(str(path))
        return io.make_structured_array(events["x"], events["y"], events["t"], events["on"])
    with path.open("rb") as file:
        if not file.readline(20).startswith(b"#!AER-DAT"):
            raise ValueError("it does not start with #!AER-DAT")
    version, start, _ = io.read_aedat_header_from_file(str(path))
    if version >= 3:
        address, t = _polarity_events(path.read_bytes(), start)
        x, y, p = address >> 17 & 0x1FFF, address >> 2 & 0x1FFF, address >> 1 & 1
        return io.make_structured_array(x, y, t, p)
    if (path.stat().st_size - start) % _EVENT_BYTES:
        raise ValueError("it ends inside an event, so it may be cut short")
    raw = io.get_aer_events_from_file(str(path), version, start)
    address = ~raw["address"]  # Turned upright, as SpikingJelly does.
    x, y, p = address >> 8 & 0x7F, address >> 1 & 0x7F, address & 1
    return io.make_structured_array(x, y, raw["timeStamp"], p)


def _polarity_events(content: bytes, offset: int) -> NDArray[np.int64]:
    """Return the addresses and times of the valid pixel events in AEDAT 3.1 packets.

    tonic reads every packet as pixels, though others hold triggers, frames or motion data.
    """
    packets = [np.empty((0, 2), np.int64)]
    while offset + _PACKET_HEADER.size <= len(content):
        kind, _, size, _, overflows, capacity, count, _ = _PACKET_HEADER.unpack_from(
            content, offset
        )
        body = offset + _PACKET_HEADER.size
        offset = body + size * capacity
        if kind == _POLARITY_PACKET and offset <= len(content):
            events = np.frombuffer(content, "<u4", 2 * count, body).reshape(-1, 2).astype(np.int64)
            events[:, 1] += overflows << 31
            packets.append(events[events[:, 0] & 1 == 1])
    if offset != len(content):
        raise ValueError("it ends inside a packet, so it may be cut short")
    return np.concatenate(packets).T


class Dvs128Task(ntb.DatasetTask):
    fixed_splits = True
    fetched_by_name = True
    methods: ClassVar[Mapping[str, str]] = {"architecture": "vgg11"}
    training: ClassVar[Mapping[str, Any]] = {
        "epochs": 200,
        "lr": 1e-3,
        "schedule": "cosine",
        "hidden": (64, 128, 256, 512),
    }

    steps: int = ntb.option(10, "Frames, each of equally many events", gt=0, le=1_000)
    side: int = ntb.option(SIDE, "Height and width that frames are resized to", gt=1, le=SIDE)

    def frames(self, events: NDArray[Any]) -> Tensor:
        if not len(events):
            raise ValueError("a sample has no events, so the file may be cut short")
        events = events.copy()
        events["t"] = np.arange(len(events))  # SpikingJelly cuts them in the file's order.
        counts = ntb.bin_events(events, (SIDE, SIDE, 2), self.steps, by_count=True)
        if self.side == SIDE:
            return torch.from_numpy(counts)
        return functional.interpolate(
            torch.from_numpy(counts), self.side, mode="bilinear", antialias=True
        )
