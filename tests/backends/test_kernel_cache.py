import os
import subprocess
import sys

PROGRAM = """
import torch, neurobench_temporal as ntb
layer = ntb.spiking_layer("lif", 5, backend="numba", threshold={threshold})
assert layer(torch.ones(3, 2, 5))[0].all()
"""


def test_processes_share_kernels_on_disk(tmp_path):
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
    compiled = [
        any("data saved" in line and "ntb_kernel" in line for line in log.splitlines())
        for log in logs
    ]
    assert sorted(compiled) == [False, True]
