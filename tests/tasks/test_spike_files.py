import h5py
import numpy as np
import pytest
from official_formats import spike_file

import neurobench_temporal as ntb
from ntb_tasks.spike_files import Extent, SpikeFile


def test_frames_count_every_spike_up_to_the_end_of_the_window(tmp_path):
    random = np.random.default_rng(0)
    samples = [(random.random(n) * 900, random.integers(37, size=n)) for n in (0, 1, 400)]
    file = SpikeFile(spike_file(tmp_path / "a.h5", samples, ["é", "b", "b"]))
    assert file.labels.tolist() == ["é", "b", "b"]
    window = Extent(37, max(file.spikes(n)[0].max() for n in (1, 2)))
    for steps in (1, 7, 1000):
        for n, (_, units) in enumerate(samples):
            counts = file.frames(n, steps, window)
            assert counts.sum(0).tolist() == np.bincount(units, minlength=37).tolist()


@pytest.mark.parametrize(
    ("samples", "labels", "message"),
    [
        ([([0.1], [1])], [0, 1], "1 in spikes/units, 2 in labels"),
        ([([0.1], [1]), ([0.1, 0.2], [1])], [0, 1], "sample 1: expected two lists"),
        ([([np.nan], [1])], [0], "sample 0 has the time nan"),
        ([([np.inf], [1])], [0], "sample 0 has the time inf"),
    ],
)
def test_invalid_spikes_are_refused_with_the_file_and_cause(tmp_path, samples, labels, message):
    with pytest.raises(ntb.UserError, match=f"a.h5.*{message}"):
        SpikeFile(spike_file(tmp_path / "a.h5", samples, labels)).spikes(len(samples) - 1)


def test_hdf5_file_of_another_layout_is_refused_with_its_entries(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["images"] = [1]
    with pytest.raises(ntb.UserError, match=r"no array 'spikes/times'.*this one has images"):
        SpikeFile(tmp_path / "a.h5")


def test_a_file_that_is_no_hdf5_is_refused(tmp_path):
    (tmp_path / "a.h5").write_text("no HDF5")
    with pytest.raises(ntb.UserError, match=r"a\.h5.*cut short"):
        SpikeFile(tmp_path / "a.h5")
