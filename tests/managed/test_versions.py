"""Which version is the default, and when the model API is on."""

import os
import socket

import pytest

import tensorferry
from benchmarks.archiver import archive
from tensorferry import Error
from tensorferry.archive.versions import put_in_store
from tensorferry.engines import settings as server_settings
from tensorferry.engines.store import default_versions
from tensorferry.files.mar import read_archive, version_order
from tests.managed.helpers import route
from tests.paths import PROBE
from tests.served.helpers import http, key_of


def marking(version):
    return {"models": {"probe": {version: {"defaultVersion": True}}}}


def resolved(settings):
    return server_settings.resolve(server_settings.in_plain_form(settings), usual_ports=False)


def test_versions_are_ordered_by_their_numbers():
    ordered = ["blue-9", "blue-10", "1", "1.2", "1.10", "v2", "10.0rc1", "10.0", "2026.01.05"]
    assert all(version_order(a) < version_order(b) for a, b in zip(ordered, ordered[1:]))


def test_the_users_choice_wins_then_torchserves_setting_then_the_highest(archives):
    found = [read_archive(path) for path in archives.values()]
    assert default_versions(found, {}, {}) == {"probe": "10.0"}
    assert default_versions(found, {}, resolved(marking("2.0"))) == {"probe": "2.0"}
    assert default_versions(found, {"probe": "1.0"}, resolved(marking("2.0"))) == {"probe": "1.0"}
    with pytest.raises(Error, match=r'no version "3", only.*1\.0.*2\.0.*10\.0'):
        tensorferry.serve(*archives.values(), default_versions={"probe": "3"})
    with pytest.raises(Error, match='no model "pose" to serve'):
        tensorferry.serve(*archives.values(), default_versions={"pose": "1.0"})
    with pytest.raises(Error, match="expected the setting models to be JSON"):
        tensorferry.serve(*archives.values(), settings={"models": "probe=1.0"})


def test_a_server_without_keys_takes_no_new_model(archives):
    settings = marking("1.0") | {"disable_token_authorization": True}
    with tensorferry.serve(archives["1.0"], archives["2.0"], settings=settings) as server:
        assert route(server.client())["version"] == "1.0"
        with pytest.raises(Error, match=r"cannot be added to or removed.*its keys are off"):
            server.deploy(archives["10.0"])
        url = f"{server.management_address}/models?url=anything"
        assert http(url, "", method="POST")[0] == 405
        assert server.rollback("probe", "2.0") == "2.0"
        assert route(server.client())["version"] == "2.0"


@pytest.mark.parametrize(
    ("settings", "is_on"),
    [
        ({}, "true"),
        ({"grpc_inference_address": "0.0.0.0"}, "true"),
        ({"management_address": "http://0.0.0.0:8081"}, "false"),
        ({"grpc_management_address": "0.0.0.0"}, "false"),
        ({"enable_model_api": False}, "false"),
    ],
)
def test_the_model_api_is_on_only_with_management_on_loopback(settings, is_on, monkeypatch):
    on_loopback = ("127.0.0.1", 0)  # the settings are only read here, so expose no port
    monkeypatch.setattr(server_settings, "_listen", lambda *_: socket.create_server(on_loopback))
    assert resolved(settings)["enable_model_api"] == is_on


def test_the_model_api_needs_its_key_and_takes_no_url(server, archives):
    def register(source, key):
        return http(f"{server.management_address}/models?url={source}", key, method="POST")[0]

    assert register("anything", key_of(server, "inference")) == 400
    for source in (archives["2.0"].as_uri(), f"{server.metrics_address}/probe.mar"):
        assert register(source, key_of(server, "management")) >= 400
    assert list(server.status()["probe"]["versions"]) == ["1.0"]


def test_git_hashes_are_served_and_rolled_back_in_the_order_they_were_packed(tmp_path):
    (store := tmp_path / "store").mkdir()
    for number, version in enumerate(["b5d0e7f", "f3a9c01", "07be2d4"]):
        new = archive(tmp_path, "probe", PROBE, version)
        os.utime(put_in_store(new, store, force=False, progress=False), (number, number))
    with tensorferry.serve(store) as server:
        assert route(server.client())["version"] == "07be2d4"
        assert server.rollback("probe") == "f3a9c01"
        assert server.rollback("probe") == "b5d0e7f"
        server.deploy(store / "probe.mar")
        assert route(server.client())["version"] == "07be2d4"
