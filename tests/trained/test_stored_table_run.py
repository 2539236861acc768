"""A run on a user's table, stored by a release that sorted channels by name and ignored groups."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.nn import functional

import neurobench_temporal as ntb

STORED = Path(__file__).parents[1] / "stored_runs" / "sorted-channels"
TEST_LOSS = 0.8415160
"""As that release computed it."""


def write_table(path):
    sample, step = np.divmod(np.arange(60 * 8), 8)
    noise = np.random.RandomState(0).normal(size=(3, len(step)))
    z, ch10, ch2 = (noise + np.outer([1, -2, 0.5], sample % 3)).round(2)
    label = np.array(["walk", "run", "sit"])[sample % 3]
    names = {"subject": sample // 6, "sample": sample, "t": step}
    pd.DataFrame(names | {"z": z, "ch10": ch10, "ch2": ch2, "label": label}).to_csv(
        path, index=False
    )


@pytest.mark.parametrize("is_finished", [True, False])
def test_it_gets_its_channels_and_split_back(is_finished, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_table("walks.csv")
    folder = shutil.copytree(STORED, tmp_path / "run")
    if not is_finished:
        (folder / "result.json").unlink()
    model = ntb.load_model(folder, backend="torch")
    (batch,) = model.load_data().test.batches(100)
    with torch.no_grad():
        loss = functional.cross_entropy(model(batch.inputs), batch.targets)
    assert loss.item() == pytest.approx(TEST_LOSS, rel=1e-5)
