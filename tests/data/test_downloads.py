import functools
import hashlib
import http.server
import os
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import neurobench_temporal as ntb
from ntb_tasks.ptb import PennTreebank

TEXT = b" the cat sat on the mat \n" * 40


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/accepted":
            super().do_GET()
            return
        self.send_response(202)
        self.send_header("Content-Length", "0")
        self.end_headers()


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves a small text in place of the Penn Treebank."""
    (tmp_path / "served").mkdir()
    handler = functools.partial(Handler, directory=tmp_path / "served")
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


def test_mirrors_are_tried_until_one_gives_the_published_file(server, tmp_path, capsys):
    (tmp_path / "served" / "cut").write_bytes(TEXT[:-9])
    names = ("accepted", "absent", "cut", "text", "unused")
    url, *mirrors = (f"http://127.0.0.1:{server.server_port}/{name}" for name in names)
    digest = hashlib.sha256(TEXT).hexdigest()
    with pytest.raises(ntb.UserError, match=r"(?s)accepted.* 0 bytes.*absent.*404.*cut.*Save"):
        ntb.DataFile("a/text", url, digest, mirrors=tuple(mirrors[:2])).fetch(tmp_path)
    assert list((tmp_path / "a").iterdir()) == []
    path = ntb.DataFile("a/text", url, digest, mirrors=tuple(mirrors)).fetch(tmp_path)
    assert path.read_bytes() == TEXT and "unused" not in capsys.readouterr().err


def test_existing_file_with_another_hash_is_refused_and_kept(cli, server, tmp_path):
    mine = tmp_path / "data/ptb/ptb.train.txt"
    mine.parent.mkdir(parents=True)
    mine.write_text("my own corpus")
    assert "is not the published file" in cli("data ptb --data-dir data").stderr
    assert mine.read_text() == "my own corpus"


@pytest.fixture(params=["zip", "gztar"])
def archive(request, server, tmp_path):
    """The zip has a top folder, and the tar has none. Both hold owner-only files."""
    (tmp_path / "packed/set").mkdir(parents=True)
    (tmp_path / "packed/set/text").write_bytes(TEXT)
    (tmp_path / "packed/set/text").chmod(0o600)
    (tmp_path / "packed/set").chmod(0o700)
    root = tmp_path / ("packed" if request.param == "zip" else "packed/set")
    path = Path(shutil.make_archive(tmp_path / "served/archive", request.param, root))
    url = f"http://127.0.0.1:{server.server_port}/{path.name}"
    md5 = hashlib.md5(path.read_bytes()).hexdigest()
    return ntb.DataFile(f"mine/{path.name}", url, md5=md5, unpacks_to="mine/set")


def test_concurrent_runs_fetch_and_unpack_an_archive_once(archive, tmp_path, capsys):
    with ThreadPoolExecutor(3) as pool:
        (folder,) = set(pool.map(archive.fetch, [tmp_path / "data"] * 3))
    assert (folder / "text").read_bytes() == TEXT and folder == tmp_path / "data/mine/set"
    messages = capsys.readouterr().err
    assert (messages.count("Downloading"), messages.count("Unpacking")) == (1, 1)


@pytest.mark.parametrize("umask", [0o002, 0o022, 0o077])
def test_downloaded_and_unpacked_files_follow_the_umask(archive, tmp_path, umask):
    before = os.umask(umask)
    try:
        folder = archive.fetch(tmp_path / "data")
    finally:
        os.umask(before)
    paths = (tmp_path / "data" / archive.path, folder / "text", folder)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in paths]
    assert modes == [0o666 & ~umask, 0o666 & ~umask, 0o777 & ~umask]


@pytest.fixture
def read_only_data(archive, tmp_path, monkeypatch):
    data = tmp_path / "data"
    shutil.copytree(tmp_path / "served", data / "mine")
    monkeypatch.setenv("NTB_CACHE_DIR", str(tmp_path / "cache"))
    # Permissions would not stop a test that runs as root.
    monkeypatch.setattr("os.access", lambda path, mode: not Path(path).is_relative_to(data))
    return data


def test_archive_in_a_read_only_folder_unpacks_into_the_cache_once(archive, read_only_data, capsys):
    before = sorted(read_only_data.rglob("*"))
    for _ in range(2):
        assert (archive.fetch(read_only_data) / "text").read_bytes() == TEXT
    assert sorted(read_only_data.rglob("*")) == before
    assert capsys.readouterr().err.count("Unpacking") == 1


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"cut")])
def test_damaged_copy_in_the_cache_is_unpacked_again(archive, read_only_data, damage):
    damage(archive.fetch(read_only_data) / "text")
    assert (archive.fetch(read_only_data) / "text").read_bytes() == TEXT


def test_unusable_cache_folder_gives_one_message(archive, read_only_data, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(ntb.UserError, match=r"Cannot unpack .* Set NTB_CACHE_DIR"):
        archive.fetch(read_only_data)


@pytest.mark.parametrize("name", ["set.zip", "set.tar.gz"])
def test_unreadable_archive_without_a_hash_gives_one_message(tmp_path, name):
    (tmp_path / name).write_bytes(TEXT)
    with pytest.raises(ntb.UserError, match=f"Cannot unpack {name}"):
        ntb.DataFile(name, "a page", manual=True, unpacks_to="set").fetch(tmp_path)


def test_an_archive_that_is_cut_short_is_not_unpacked(archive, tmp_path):
    shutil.copytree(tmp_path / "served", tmp_path / "mine")
    (tmp_path / archive.path).write_bytes((tmp_path / archive.path).read_bytes()[:-9])
    with pytest.raises(ntb.UserError, match="not the published file: its MD5"):
        archive.fetch(tmp_path)
    assert not (tmp_path / "mine/set").exists()


def test_data_command_without_names_skips_large_and_licensed_sets(cli, monkeypatch):
    monkeypatch.setattr(ntb.DataFile, "fetch", lambda file, folder: file.path)
    lines = cli("data").stdout.splitlines()
    fetched = {line.partition(":")[0] for line in lines if "verified" in line or "found" in line}
    assert fetched == {"mnist", "ps-mnist", "ptb"}
    assert "ssc: left out; ask for it with `ntb data ssc`" in lines


def test_licensed_data_say_where_to_get_them(cli):
    run = cli("data timit --data-dir data")
    assert run.exit_code == 2 and "data/timit" in run.stderr and "LDC93S1" in run.stderr
