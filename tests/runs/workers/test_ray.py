import importlib.util
import json
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
import ray_cluster
from commands import SMALL_FLAGS, numbers, one_thread, started, wait_until, write_rule

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the ray extra")


@pytest.fixture
def cluster():
    # Not under tmp_path, which is too long for the names of Ray's sockets.
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        environment = ray_cluster.environment(folder)
        command = [sys.executable, ray_cluster.__file__]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, cwd=folder, env=environment, **pipes) as process:
            address = process.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield address, environment, process.stdin


@pytest.mark.slow
def test_a_grid_outlives_a_node_that_dies_mid_cell(cluster, cli, tmp_path):
    address, environment, orders = cluster
    marker = write_rule(
        tmp_path,
        [
            "import beside",
            "if epoch == 2 and 'ON_SECOND_NODE' in os.environ: marker.touch(); time.sleep(600)",
            "while epoch == 2 and not marker.exists(): time.sleep(0.05)",
        ],
    )
    line = f"run {SMALL_FLAGS} --plugin rule.py --epochs 4 --seeds 3 --json"
    source = Path("rule.py").read_text()
    Path("beside.py").touch()
    # --out is relative, and the nodes work in another folder.
    with started(f"{line} --ray {address}", tmp_path, env=environment) as process:
        wait_until(marker.exists, process)
        Path("rule.py").unlink()
        Path("beside.py").unlink()
        print(file=orders, flush=True)
        stdout, stderr = process.communicate(timeout=300)

    assert process.returncode == 0, stderr
    assert "resuming after epoch 2" in stderr
    assert sorted(json.loads(row)["config"]["seed"] for row in stdout.splitlines()) == [0, 1, 2]
    Path("rule.py").write_text(source)
    Path("beside.py").touch()
    with one_thread():
        assert cli(f"{line} --jobs 0 --out here").exit_code == 0
    assert numbers(Path("runs")) == numbers(Path("here"))


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"RAY_AUTH_MODE": "disabled"}, {"RAY_AUTH_TOKEN": "0" * 64}])
def test_a_command_without_the_clusters_token_is_refused(cluster, tmp_path, change):
    address, environment, _ = cluster
    line = f"run {SMALL_FLAGS} --epochs 1 --ray {address}"
    with started(line, tmp_path, env=environment | change) as process:
        stderr = process.communicate(timeout=100)[1]
    assert process.returncode == 2, stderr
    assert "needs its token" in stderr
    assert not (tmp_path / "runs").exists()


def test_an_address_without_a_cluster_is_refused(cli):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        for address in (f"127.0.0.1:{closed.getsockname()[1]}", "local"):
            result = cli(f"run {SMALL_FLAGS} --ray {address}")
            assert result.exit_code == 2
            assert "Cannot join a Ray cluster" in result.stderr
    assert not Path("runs").exists()
