import functools
import hashlib
import http.server
import threading

import pytest

import neurobench_temporal as ntb
from ntb_tasks.ptb import PennTreebank

TEXT = b" the cat sat on the mat \n" * 40


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a small text in place of the Penn Treebank."""
    (tmp_path / "served").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        (tmp_path / "served" / "text").write_bytes(TEXT)
        url, digest = (
            f"http://127.0.0.1:{running.server_port}/text",
            hashlib.sha256(TEXT).hexdigest(),
        )
        files = tuple(ntb.DataFile(file.path, url, digest) for file in PennTreebank.files)
        monkeypatch.setattr(PennTreebank, "files", files)
        yield running
        running.shutdown()


def stop(server):
    server.shutdown()
    server.server_close()


def test_a_run_downloads_on_first_use_and_then_needs_no_network(cli, server, tmp_path):
    run = cli("run --task ptb --data-dir data --epochs 1 --set steps=5 --set hidden=8,6 --json")
    assert (run.exit_code, run.stderr.count("Downloading")) == (0, 3)
    assert (tmp_path / "data/ptb/ptb.valid.txt").read_bytes() == TEXT
    stop(server)
    assert cli("data ptb --data-dir data").stdout.count("verified") == 3


def test_without_a_network_the_error_names_the_url_the_place_and_the_hash(cli, server, tmp_path):
    stop(server)
    run, file = cli("run --task ptb --data-dir data"), PennTreebank.files[0]
    assert run.exit_code == 2
    assert all(part in run.stderr for part in (file.url, f"data/{file.path}", file.sha256))
    assert not (tmp_path / "runs").exists()


def test_a_damaged_download_is_not_kept(cli, server, tmp_path):
    (tmp_path / "served" / "text").write_bytes(TEXT[:-9])
    assert cli("data --task ptb --data-dir data").exit_code == 2
    assert list((tmp_path / "data/ptb").iterdir()) == []


def test_a_users_own_different_file_is_refused_and_left_alone(cli, server, tmp_path):
    mine = tmp_path / "data/ptb/ptb.train.txt"
    mine.parent.mkdir(parents=True)
    mine.write_text("my own corpus")
    assert "is not the published file" in cli("data ptb --data-dir data").stderr
    assert mine.read_text() == "my own corpus"
