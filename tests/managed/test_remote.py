"""Managing a server by its address and key, as from another host."""

import json
import shutil
import subprocess
import sys
import urllib.parse
import zipfile

import pytest
from click.testing import CliRunner

from benchmarks.archiver import archive
from tensorferry import Error
from tensorferry.cli import main
from tensorferry.engines.manage.remote import Remote
from tests.managed.helpers import versions
from tests.managed.test_commands import run
from tests.native.helpers import Raw
from tests.paths import PROBE, ROOT
from tests.served.helpers import eventually, key_of


def upload(server, size, key="management", **query):
    """A connection on which the head of a deploy has been sent."""
    raw = Raw(urllib.parse.urlsplit(server.management_address).port)
    head = [
        f"POST /tensorferry/deploy?{urllib.parse.urlencode(query)} HTTP/1.1",
        "host: test",
        f"authorization: Bearer {key_of(server, key)}",
        "transfer-encoding: chunked" if size is None else f"content-length: {size}",
    ]
    raw.send("\r\n".join([*head, "", ""]).encode())
    return raw


def uploads(server):
    return list(server.key_file.parent.glob("upload-*"))


@pytest.mark.parametrize(
    ("size", "key", "cause"),
    [(9, "inference", "oken"), (2**60, "management", "no room"), (None, "management", "Length")],
)
def test_an_upload_is_refused_before_its_body(server, size, key, cause):
    with upload(server, size, key) as raw:
        status, _, answer = raw.response()
    assert status >= 400
    assert cause in answer["message"]


def test_a_cut_or_bad_upload_changes_nothing(server, archives, tmp_path):
    whole, before = archives["2.0"].read_bytes(), versions(server)
    with upload(server, len(whole)) as raw:
        raw.send(whole[:-1])
        assert eventually(lambda: uploads(server))
    origin = tmp_path / "theirs.mar"
    for body, query, cause in [
        (whole[:-30], {}, "damaged zip"),
        (whole.replace(b"def do_echo", b"def do_ohce"), {}, "cannot be unpacked"),
        (whole, {"checksum": "0"}, "changed while it was sent"),
    ]:
        with upload(server, len(body), origin=origin, **query) as raw:
            raw.send(body)
            status, _, answer = raw.response()
        assert status == 400
        assert cause in answer["message"]
        assert str(origin) in answer["message"]
    assert not origin.exists()
    assert eventually(lambda: not uploads(server))
    assert versions(server) == before


def test_an_archive_that_would_fill_the_disk_is_not_unpacked(server, archives, tmp_path):
    with zipfile.ZipFile(shutil.copy(archives["2.0"], tmp_path / "big.mar"), "a") as big:
        big.writestr("weights.bin", b"0", zipfile.ZIP_DEFLATED)
        big.getinfo("weights.bin").file_size = 2**60
    with pytest.raises(Error, match="no room for the archive: it needs 1,152,921"):
        server.deploy(tmp_path / "big.mar")


def test_the_key_goes_only_where_and_how_the_user_says(server, monkeypatch):
    address = server.management_address.replace("http://127.0.0.1", "0.0.0.0")  # still this server
    assert "unencrypted" in run(address, "status", "--key-file", server.key_file, status=1)
    for allowed in (f"http://{address}", address.replace("0.0.0.0", "localhost")):
        assert "probe" in run(allowed, "status", "--key-file", server.key_file)

    monkeypatch.delattr(Remote, "connect")  # so that a failure sends nothing to the usual port
    result = CliRunner().invoke(main, ["status", "--key-file", str(server.key_file)])
    assert "--key-file needs --address" in result.output


def test_the_server_checks_the_requirements(server, tmp_path):
    (needs := tmp_path / "requirements.txt").write_text("no-such-package-here\n")
    needy = archive(tmp_path, "needy", PROBE, requirements_file=needs)
    remote = server.management_address, "--key-file", server.key_file
    said = run(remote[0], "deploy", needy, *remote[1:])
    assert f"warning: {needy} has unmet requirements" in said
    assert "Removed needy" in run(remote[0], "remove", "needy", *remote[1:])


def test_mistakes_name_their_cause(server, tmp_path):
    (wrong := tmp_path / "wrong").write_text(key_of(server))
    (empty := tmp_path / "empty").write_text("{}")
    for address, key_file, cause in [
        (server.management_address, wrong, "refused the key"),
        (server.management_address, empty, 'with a "management" key'),
        (server.http_address, server.key_file, "management port"),
        (server.address, server.key_file, "management port"),
        ("8081", server.key_file, "expected an address"),
    ]:
        assert cause in run(address, "status", "--key-file", key_file, status=1)


def test_between_two_network_namespaces(archives, tmp_path):
    own_network = ["unshare", "--user", "--map-root-user", "--net"]
    pair = "ip link add near type veth peer name far"
    if subprocess.run([*own_network, *pair.split()], capture_output=True).returncode:
        pytest.skip("this user cannot join two network namespaces")
    module = [sys.executable, "-m", "tests.managed.two_hosts"]
    command = [*own_network, *module, archives["1.0"], archives["2.0"], tmp_path]
    said = json.loads(subprocess.check_output(command, cwd=ROOT, timeout=300))
    assert "CERTIFICATE_VERIFY_FAILED" in said["untrusted"]
    assert "probe 2.0 now gets every new call" in said["deploy"]
    assert "2.0 (default)  1/1" in said["status"]
    assert "probe 1.0 now gets every new call" in said["rollback"]
