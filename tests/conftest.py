import gc
import os
import zlib
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from neurobench_temporal import DataFile
from neurobench_temporal.base.devices import usable_device
from neurobench_temporal.cli import main
from neurobench_temporal.runs.config import assembly
from ntb_backends.cupy_cuda import CupyCuda

# Each full collection walks all of PyTorch and Numba, which took a tenth of the tests' time.
gc.set_threshold(50_000)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := CupyCuda().unavailable()):
        pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Only a test that is marked `gpu` finds one, in this process or in those that it starts."""
    with pytest.MonkeyPatch.context() as patch:
        if torch.cuda.is_available() and not item.get_closest_marker("gpu"):
            torch.cuda.init()
            patch.setenv("CUDA_VISIBLE_DEVICES", "")
            patch.setattr(
                assembly, "usable_device", lambda name: usable_device(name.replace("auto", "cpu"))
            )
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def kernel_cache(tmp_path_factory):
    """One new folder for all test processes, so that each kernel is compiled once."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    os.environ.setdefault("NTB_CACHE_DIR", str(shared / "cache"))


@pytest.fixture(autouse=True)
def poisoned_workspace(monkeypatch):
    """Fill the kernels' memory with NaN before each use, so that reading stale rows fails."""
    from ntb_backends.numba_cpu.plan import workspace

    reserve = workspace.reserve
    monkeypatch.setattr(workspace, "reserve", lambda *args: reserve(*args).fill_(torch.nan))
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def small_as_large(request, monkeypatch):
    """In half the tests, give small networks the several windows and the gates of large ones."""
    if zlib.crc32(request.node.name.encode()) % 2:
        monkeypatch.setattr("ntb_backends.numba_cpu.sweep._WINDOW_ROWS", 22)
        monkeypatch.setattr("ntb_backends.numba_cpu.gated.SHORTEST_DOT", 1)


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """Run `ntb` in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return lambda line, *more: CliRunner().invoke(
        main, [*line.split(), *more], catch_exceptions=False
    )


@pytest.fixture(scope="session")
def real_data():
    folder = Path(os.environ.get("NTB_DATA_DIR", "missing")).resolve()
    if not all((folder / name).is_dir() for name in ("ptb", "mnist")):
        pytest.skip("set NTB_DATA_DIR to a folder that `ntb data` has filled")
    return folder


@pytest.fixture(autouse=True)
def only_loopback_downloads(monkeypatch):
    download = DataFile._download_from

    def guarded(file, url, target):
        assert url.startswith("http://127.0.0.1:"), f"a test tried to fetch {url}"
        download(file, url, target)

    monkeypatch.setattr(DataFile, "_download_from", guarded)
