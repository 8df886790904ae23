"""Inputs by URL, from servers that these tests start on loopback."""

import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from http.server import ThreadingHTTPServer
from pathlib import Path

import pytest
from range_server import RangeHandler
from toy import assert_same, read_metadata, read_ntuple, snapshot, toy_config, toy_events, write_tree

import bdgcnn
from bdgcnn.io import trees

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr("bdgcnn.io.root_files.BYTES_PER_BLOCK", 1)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return write_tree(tmp_path / "in" / "a.root", toy_events(900, 2), per_basket=150)


@pytest.fixture
def web(source):
    with ThreadingHTTPServer(("127.0.0.1", 0), RangeHandler) as server:
        server.content, server.drops_at, server.honours_ranges = source.read_bytes(), -1, True
        server.url = f"http://127.0.0.1:{server.server_port}/a.root"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def test_http_gives_the_local_result_and_stores_no_token(run, source, web, tmp_path):
    (local,) = bdgcnn.predict(run, source, tmp_path / "local")
    url = web.url.replace("//", "//me:SECRET@") + "?token=SECRET"
    (remote,) = bdgcnn.predict(run, url, tmp_path / "out")
    assert_same(read_ntuple(remote), read_ntuple(local))
    assert remote.name == "a.bdgcnn.root" and read_metadata(remote)["source_file"] == web.url
    bdgcnn.train(toy_config(url, tmp_path / "out" / "run", training__epochs=1))
    assert not any(b"SECRET" in content for content in snapshot(tmp_path / "out").values())


def test_a_dropped_http_connection_is_an_error(run, web, tmp_path, cli):
    web.drops_at = len(web.content) * 2 // 3
    status, text = cli("predict", run.folder, web.url, "--output", tmp_path / "out")
    assert status == 1 and "connection dropped" in text
    assert not snapshot(tmp_path / "out")


def test_urls_that_cannot_be_read_are_named(run, web, tmp_path, refusal):
    def predict(url):
        return refusal("predict", run.folder, url, "--output", tmp_path / "out")

    message = predict(web.url.replace("a.root", "b.root?token=SECRET"))
    assert "b.root" in message and "SECRET" not in message
    assert "SECRET" not in predict(web.url.replace("a.root", "*.root?token=SECRET"))
    assert "plain root://" in predict("simplecache::" + web.url)
    web.honours_ranges = False
    assert "byte ranges" in predict(web.url)


@pytest.fixture
def xrootd(source):
    program = shutil.which("xrootd")
    if not program:
        pytest.skip("xrootd-server is not installed")
    client = pytest.importorskip("XRootD.client")
    for setting, value in (
        ("ConnectionWindow", 1),
        ("ConnectionRetry", 1),
        ("RequestTimeout", 3),
        ("TimeoutResolution", 1),
    ):
        client.EnvPutInt(setting, value)
    # The server refuses to run as root, and its user must be able to reach the folder.
    with tempfile.TemporaryDirectory() as name, socket.create_server(("127.0.0.1", 0)) as listener:
        folder, port = Path(name), listener.getsockname()[1]
        folder.chmod(0o777)
        for copy in ("a.root", "b.root"):
            shutil.copy(source, folder / copy)
        (folder / "xrootd.cfg").write_text(
            f"all.export {folder} r/o\nall.adminpath {folder}\nall.pidpath {folder}\nxrd.network nodnr\n"
        )
        as_user = {"user": 65534} if os.geteuid() == 0 else {}
        # It has no option for the address to listen on, but takes a socket as systemd would hand it over.
        launch = f'exec 3<&0 0</dev/null; LISTEN_PID=$$ LISTEN_FDS=1 exec "$0" -I v4 -p {port} -c xrootd.cfg'
        with (folder / "log").open("w") as log:
            server = subprocess.Popen(
                ["sh", "-c", launch, program], cwd=folder, stdin=listener, stderr=log, **as_user
            )
        listener.close()
        try:
            deadline = time.monotonic() + 30
            while (
                "initialization completed"
                not in (text := (folder / "log").read_text()).rpartition("------ xrootd ")[2]
            ):
                assert server.poll() is None and time.monotonic() < deadline, text
                time.sleep(0.05)
            yield server, f"root://127.0.0.1:{port}/{folder}"
        finally:
            server.kill(), server.wait()


def test_xrootd_gives_the_local_result_for_a_glob(run, source, xrootd, tmp_path):
    (local,) = bdgcnn.predict(run, source, tmp_path / "local")
    outputs = bdgcnn.predict(run, xrootd[1] + "/*.root", tmp_path / "out")
    assert [path.name for path in outputs] == ["a.bdgcnn.root", "b.bdgcnn.root"]
    assert_same(read_ntuple(outputs[1]), read_ntuple(local))


def test_a_dead_xrootd_server_is_an_error(run, xrootd, tmp_path, cli, monkeypatch):
    (server, url), read = xrootd, trees.Tree.read

    def read_until_half_way(tree, name, start, stop):
        if start > 400:
            server.kill(), server.wait()
        return read(tree, name, start, stop)

    monkeypatch.setattr(trees.Tree, "read", read_until_half_way)
    status, text = cli("predict", run.folder, url + "/a.root", "--output", tmp_path / "out")
    assert status == 1 and "connection dropped" in text
    assert not snapshot(tmp_path / "out")
