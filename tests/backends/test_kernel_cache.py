"""The cache of compiled CPU kernels is shared, rebuilt if damaged, and bypassed if unwritable."""

import ctypes
import os
import subprocess
import sys

import numba
import pytest

from ntb_backends.numba_cpu.compilation import load_generated

PROGRAM = """
import torch, neurobench_temporal as ntb
layer = ntb.spiking_layer("lif", 5, backend="numba", threshold={threshold})
assert layer(torch.ones(3, 1, 5))[0].all()
"""
KERNEL = """
from ntb_backends.numba_cpu.compilation import INTEGERS, native

@native(INTEGERS)
def triple(number):
    number[0] *= 3
"""
DAMAGES = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    # In a data file, this hits the machine code and leaves a valid pickle.
    "overwritten": lambda data: data[:100] + b"\xff" * 400 + data[500:],
}


def load_and_run():
    """Load the kernel as a new process would, check it, and return whether it was cached."""
    compiled = load_generated.__wrapped__(KERNEL).triple.compiled
    number = ctypes.c_int64(14)
    compiled.ctypes(number)
    assert number.value == 42
    return bool(compiled.cache_hits)


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("pattern", ["*.py", "*.nbi", "*.nbc", "*.*"])
def test_a_damaged_cache_is_rebuilt(pattern, damage, tmp_path, monkeypatch):
    monkeypatch.setenv("NTB_CACHE_DIR", str(tmp_path))
    assert not load_and_run()
    files = [path for path in tmp_path.rglob(pattern) if path.is_file()]
    assert files
    for path in files:
        path.write_bytes(DAMAGES[damage](path.read_bytes()))
    load_and_run()
    assert load_and_run()


def test_an_unwritable_cache_is_bypassed_with_one_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NTB_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert [load_and_run(), load_and_run()] == [False, False]
    assert sum("NTB_CACHE_DIR" in message for message in caplog.messages) == 1


def test_numba_caches_nowhere_else_if_its_folder_cannot_be_made(tmp_path, monkeypatch):
    monkeypatch.setenv("NTB_CACHE_DIR", str(tmp_path))
    load_and_run()
    (index,) = tmp_path.rglob("*.nbi")
    for path in [*index.parent.iterdir(), *tmp_path.rglob("*.checksum")]:
        path.unlink()
    index.parent.rmdir()
    index.parent.parent.rmdir()
    index.parent.parent.symlink_to(tmp_path / "missing" / "folder")
    assert not load_and_run()
    assert not list(tmp_path.rglob("*.nbi"))


def test_numbas_own_cache_settings_are_left_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("NTB_CACHE_DIR", str(tmp_path))
    numba.config.reload_config()
    monkeypatch.setattr(numba.config, "CACHE_DIR", "mine")
    load_and_run()
    assert (numba.config.CACHE_DIR, numba.config.CACHE_LOCATOR_CLASSES) == ("mine", "")


@pytest.mark.slow
def test_processes_compile_each_kernel_once_and_only_into_the_cache_folder(tmp_path):
    environment = os.environ | {"NTB_CACHE_DIR": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    processes = [
        subprocess.Popen(
            [sys.executable, "-c", PROGRAM.format(threshold=threshold)],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for threshold in (0.3, 0.7)
    ]
    logs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    saved = [line for log in logs for line in log.splitlines() if "data saved" in line]
    assert len(saved) == len(set(saved)) == len(list(tmp_path.rglob("*.nbc")))
    assert sum("ntb_kernel" in line for line in saved) == 2  # Forward, and backward for the trial.
