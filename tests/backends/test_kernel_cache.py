"""The cache of compiled CPU kernels is shared, rebuilt if damaged, and bypassed if unwritable."""

import ctypes
import os
import subprocess
import sys
from unittest import mock

import pytest

from ntb_backends.numba_cpu import machine_code
from ntb_backends.numba_cpu.compilation import load_generated

PROGRAM = """
import torch, neurobench_temporal as ntb
from ntb_backends.numba_cpu import machine_code
assemble = machine_code._assemble
machine_code._assemble = lambda *given: print(given[-1]) or assemble(*given)
layer = ntb.spiking_layer("lif", 5, backend="numba", threshold={threshold})
assert layer(torch.ones(3, 1, 5))[0].all()
"""
KERNEL = """
from ntb_backends.numba_cpu.compilation import INTEGERS, native

@native(INTEGERS)
def triple(number):
    number[0] *= 3

@native(INTEGERS)
def count(step):
    for _ in range(0, 9, step[0]):
        step[0] += 1
"""
DAMAGES = {
    "emptied": lambda data: b"",
    "truncated": lambda data: data[: len(data) // 2],
    # This hits the machine code and leaves a valid pickle.
    "overwritten": lambda data: data[:100] + b"\xff" * 400 + data[500:],
}


def load_and_run():
    """Load the kernel as a new process would, check it, and return whether it was cached."""
    with mock.patch.object(machine_code, "_assemble", wraps=machine_code._assemble) as assemble:
        compiled = load_generated.__wrapped__(KERNEL).triple.compiled
    number = ctypes.c_int64(14)
    compiled.ctypes(number)
    assert number.value == 42
    return not assemble.called


@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_cache_is_rebuilt(damage, tmp_path, monkeypatch):
    monkeypatch.setenv("NTB_CACHE_DIR", str(tmp_path))
    assert not load_and_run()
    (path,) = tmp_path.rglob("*.bin")
    path.write_bytes(DAMAGES[damage](path.read_bytes()))
    assert [load_and_run(), load_and_run()] == [False, True]


def test_code_for_another_processor_is_not_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv("NTB_CACHE_DIR", str(tmp_path))
    load_and_run()
    codegen = machine_code.cpu_target.target_context.codegen()
    monkeypatch.setattr(codegen, "magic_tuple", lambda: ("another", "processor"))
    assert not load_and_run()


def test_an_error_in_a_kernel_is_reported(monkeypatch):
    reports = []
    monkeypatch.setattr(sys, "unraisablehook", reports.append)
    load_generated(KERNEL).count.compiled.ctypes(ctypes.c_int64(0))
    assert [report.exc_type for report in reports] == [RuntimeError]


def test_an_unwritable_cache_is_bypassed_with_one_warning(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NTB_CACHE_DIR", str(tmp_path / "file" / "cache"))
    assert [load_and_run(), load_and_run()] == [False, False]
    assert sum("NTB_CACHE_DIR" in message for message in caplog.messages) == 1


@pytest.mark.slow
def test_processes_compile_each_kernel_once_and_only_into_the_cache_folder(tmp_path):
    environment = os.environ | {"NTB_CACHE_DIR": str(tmp_path)}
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
    saved = [line for log in logs for line in log.splitlines()]
    assert len(saved) == len(set(saved)) == len(list(tmp_path.rglob("*.bin")))
    assert sum("ntb_kernel" in line for line in saved) == 2  # Forward, and backward for the trial.
