"""A config.properties as TorchServe's users have it."""

import json
import shutil
import socket

import pytest

import tensorferry
from tensorferry import Error
from tensorferry.engines import launch
from tensorferry.engines import settings as server_settings
from tensorferry.engines.archives import find_archives
from tensorferry.engines.native import launcher as native
from tensorferry.engines.native.state.restoring import usual_path
from tensorferry.engines.store import default_versions
from tensorferry.files.mar import MANIFEST
from tests.managed.helpers import manage, over_http
from tests.moving.helpers import command, snapshot
from tests.packed.test_serve import free_port
from tests.served.helpers import http, key_of

# As Java's Properties.store writes TorchServe's snapshots.
SAVED = r"""#Saving snapshot
python=/usr/bin/python3
model_snapshot={\n  "models"\: {\n    "scorer"\: {"1.0"\: {"marName"\: "a.mar"}}}\n}
tsConfigFile=config.properties
version=0.12.0
model_store=$$STORE$$
workflow_store=$$STORE$$
"""


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def test_a_snapshot_and_one_address_for_calls_and_management(store, monkeypatch, capsys):
    address = f"http://{'[::1]' if has_ipv6() else '127.0.0.1'}:{free_port()}"
    values = {"minWorkers": 1, "maxWorkers": 2, "batchSize": 5, "responseTimeout": 61}
    settings = {
        "inference_address": address,
        "management_address": address,
        "enable_envvars_config": True,
        "load_models": "all",
        "number_of_netty_threads": 4,
        "NUM_WORKERS": 1,
        "model_snapshot": snapshot(scorer={"marName": "b.tar.gz", **values}),
    }
    monkeypatch.setenv("TS_MODEL_STORE", str(store))
    with tensorferry.serve(settings=settings, engine="native") as server:
        assert (server.http_address, server.management_address) == (address, address)
        assert "number_of_netty_threads, NUM_WORKERS have no effect" in capsys.readouterr().err
        assert list(server.status()) == ["scorer"]
        assert values.items() <= manage(server, "GET", "/models/scorer")[1][0].items()
        assert over_http(server, "scorer", {"x": 7}) == {"model": "scorer", "y": 21}
        invoke = f"{address}/models/scorer/invoke"
        assert http(invoke, key_of(server), b'{"x": 1}', "application/json")[0] == 200
        assert http(f"{address}/models", key_of(server))[0] == 400  # the wrong kind of key


def test_a_snapshot_says_what_to_serve_and_a_folder_says_where(store, tmp_path):
    def served(*places, **models):
        found = find_archives(places, {"model_snapshot": snapshot(**models)})
        return [(each.name, each.path.name) for each in found]

    first = {"marName": "a.mar"}
    assert served(store, x=first) == [("x", "a.mar")]
    assert served(store / "a.mar", store / "c", x=first) == [("x", "a.mar"), ("c", "c")]
    for values, said in [
        ({"marName": "gone.mar"}, '"x" "1.0" has the marName "gone.mar", which is not in'),
        ({}, "needs a marName"),
        ({**first, "batchSize": "many"}, "expected batchSize to be a whole number"),
        (7, "to be JSON such as"),
    ]:
        with pytest.raises(Error, match=said):
            served(store, x=values)

    later = shutil.copytree(store / "c", tmp_path / "later")
    (later / MANIFEST).write_text((later / MANIFEST).read_text().replace('"1.0"', '"2.0"'))
    versions = {"1.0": {**first, "defaultVersion": True}, "2.0": {"marName": "later"}}
    found = find_archives(
        [store, later], {"model_snapshot": json.dumps({"models": {"x": versions}})}
    )
    assert [each.version for each in found] == ["1.0", "2.0"]
    assert default_versions(found, {}, {}) == {"x": "1.0"}


def test_load_models_chooses_from_a_store_that_is_named(store):
    listed = {"load_models": "scorer=a.mar"}
    assert [each.name for each in find_archives([store], listed)] == ["scorer"]
    assert [each.name for each in find_archives([store, store / "c"], listed)] == ["scorer", "c"]
    assert [each.name for each in find_archives([store / "c"], listed)] == ["c"]
    assert usual_path([store], listed) != usual_path([store], {})
    words = "serve", store, "--reload", "--set", "load_models=a.mar"
    assert "no list in load_models" in command(*words, status=1)


def test_a_space_after_true_does_not_hide_that_keys_are_off(store):
    keys_off = {"disable_token_authorization": "true "}
    resolved = server_settings.resolve(launch.overrides(keys_off, None), usual_ports=False)
    assert resolved["enable_model_api"] == "false"
    with pytest.raises(Error, match="a key is of no use"):
        tensorferry.serve(store, key="0123456789abcdef", settings=keys_off)


def test_a_saved_snapshot_file_needs_no_java(store, tmp_path, monkeypatch):
    (tmp_path / "startup.cfg").write_text(SAVED)
    monkeypatch.setenv("TS_CONFIG_FILE", str(tmp_path / "startup.cfg"))
    assert "uses the variable STORE, which is not set" in command("serve", status=1)
    monkeypatch.setenv("STORE", str(store))
    settings = server_settings.read_file(tmp_path / "startup.cfg")
    assert [each.name for each in find_archives([], settings)] == ["scorer"]
    assert native.obstacle([], settings) is None


def test_an_old_setting_that_asks_for_what_is_done_anyway_needs_no_java():
    assert native.obstacle([], launch.overrides({"metrics_format": "prometheus"}, None)) is None


def test_no_line_of_a_file_is_lost(tmp_path):
    lines = ["a.b-c = 1", r"path=C:\\", "bare", "list=x,\\", "  #y", "! note \\", "last: 2\\"]
    (tmp_path / "c").write_text("\n".join(lines), "utf-8-sig")
    read = server_settings.read_file(tmp_path / "c")
    assert read == {"a.b-c": "1", "path": "C:\\", "bare": "", "list": "x,#y", "last": "2"}


def test_variables_count_as_on_torchserve_and_a_flag_overrides_them(monkeypatch):
    variables = {"TOKEN_EXPIRATION_TIME_MIN": "5", "ALLOWED_URLS": ".*", "GRPC_INFERENCE_PORT": "1"}
    for name, value in variables.items():
        monkeypatch.setenv(f"TS_{name}", value)
    assert launch.overrides({}, None) == {}
    assert launch.overrides({"enable_envvars_config": "TRUE"}, 2) == {
        "token_expiration_min": "5",
        "grpc_inference_port": 2,
    }


@pytest.mark.parametrize(
    ("key", "given", "plain"),
    [
        ("inference_address", "HTTPS://localhost", "https://localhost:443"),
        ("management_address", "http://[::1]", "http://[::1]:8081"),
        ("metrics_address", "http://127.0.0.1:9/", "http://127.0.0.1:9"),
        ("grpc_inference_port", "http://127.0.0.1:7070", "7070"),
    ],
)
def test_an_address_may_take_any_of_torchserves_forms(key, given, plain):
    assert launch.overrides({key: given}, None)[key] == plain


def test_an_address_that_cannot_be_used_is_named(store, tmp_path):
    with pytest.raises(Error, match=r"management_address .* a Unix socket cannot be used"):
        tensorferry.serve(store, settings={"management_address": f"unix:{tmp_path}/socket"})
    settings = {"inference_address": "http://[::1]:8080", "vmargs": "-Xmx1g"}
    with pytest.raises(Error, match=r"no IPv6 address in inference_address, .* as .* vmargs"):
        tensorferry.serve(store, settings=settings)
