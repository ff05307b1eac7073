"""Which engine a setting or an archive selects, and what each setting does on the native one."""

import datetime
import json
import re
import socket
import tarfile
import time
import zipfile

import pytest

import tensorferry
from benchmarks.archiver import archive
from tensorferry import Error
from tensorferry.engines import settings as server_settings
from tensorferry.engines.archives import find_archives
from tensorferry.engines.native import launcher as native
from tensorferry.files.mar import FRONTEND_ONLY_KEYS, read_archive
from tests.managed.helpers import manage, route
from tests.managed.test_commands import run, serving
from tests.packed.test_serve import free_port
from tests.paths import PROBE, ROOT
from tests.served.helpers import http, key_of

REPORTER = """
import os
def handle(data, context):
    if data is not None:
        return [{
            "got": repr(data[0]["body"]),
            "variables": [name for name in os.environ if name.startswith("FERRY_")],
            "limits_pixels": context.system_properties["limit_max_image_pixels"],
            "metrics": context.metrics.cache_keys(),
        }]
"""
METRICS = """
dimensions: [&model_name "ModelName"]
model_metrics:
  gauge: [{name: FromOurFile, unit: ms, dimensions: [*model_name]}]
"""


def test_the_native_server_refuses_by_name_what_only_torchserve_can_do(archives, tmp_path):
    def refusal(path=archives["1.0"], **settings):
        with pytest.raises(Error, match="the native server cannot do what is asked") as caught:
            tensorferry.serve(path, engine="native", settings=settings)
        return str(caught.value)

    assert "the setting workflow_store is" in refusal(workflow_store="flows")
    several = refusal(vmargs="-Xmx1g", io_ratio=70, job_queue_size=9, metrics_mode="log")
    assert "the settings vmargs, metrics_mode are" in several
    assert "allowed_urls" in refusal(allowed_urls=None)  # TorchServe's default allows any
    (config := tmp_path / "config.yaml").write_text("parallelType: tp\n")
    parallel = archive(tmp_path, "probe", PROBE, config_file=config)
    assert f"{parallel} sets parallelType" in refusal(parallel)
    with pytest.raises(Error, match=r"takes none, and it is needed as .* sets parallelType"):
        tensorferry.serve(parallel, key="0123456789abcdef")
    with pytest.raises(Error, match='expected the engine to be "native", "torchserve" or "ray"'):
        tensorferry.serve(parallel, engine="triton")


def test_no_setting_is_accepted_and_dropped(archives, monkeypatch):
    page = (ROOT / "docs" / "serving.md").read_text()
    table = page.partition("\n## Settings")[2].partition("\n#")[0]
    documented = set(re.findall(r"`(\w+)`", "".join(re.findall(r"(?m)^\|[^|]*", table))))
    accepted = {name for name in server_settings.KNOWN if not native.obstacle([], {name: "7"})}
    assert accepted == documented
    for key in FRONTEND_ONLY_KEYS:
        assert f"`{key}`" in (ROOT / "docs" / "torchserve.md").read_text()
        assert key in native.obstacle([read_archive(archives["1.0"])._replace(config={key: 1})], {})
    monkeypatch.setenv("TS_IPEX_ENABLE", "true")
    with pytest.raises(Error, match="the setting ipex_enable is"):
        tensorferry.serve(
            archives["1.0"], engine="native", settings={"enable_envvars_config": True}
        )


def test_a_setting_that_asks_for_nothing_selects_no_engine():
    off = {"install_py_dep_per_model": False, "ipex_enable": "false", "workflow_store": None}
    assert native.obstacle([], server_settings.tuned() | off) is None


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"job_queue_size": "many"}, 'job_queue_size: expected 1 or more, got "many"'),
        ({"enable_metrics_api": "no"}, 'enable_metrics_api: expected true or false, got "no"'),
        ({"enable_envvars_config": "yes"}, "enable_envvars_config: expected true or false"),
        ({"token_expiration_min": 0}, "token_expiration_min: expected a number above 0"),
        ({"blacklist_env_vars": "("}, "blacklist_env_vars: expected a pattern"),
        ({"grpc_inference_port": 7, "grpc_management_port": 7}, "both have port 7"),
    ],
)
def test_a_bad_value_is_named(archives, settings, said):
    with pytest.raises(Error, match=said):
        tensorferry.serve(archives["1.0"], settings=settings)


def test_a_files_name_is_not_taken_for_a_key(archives, tmp_path):
    (tmp_path / "key").write_text("0123456789abcdef")
    for name in (tmp_path / "key", tmp_path / "not-mounted", "~/inference.key", "./key"):
        with pytest.raises(Error, match=r"key is a file's name.*key=Path"):
            tensorferry.serve(archives["1.0"], key=str(name))


def test_load_models_chooses_from_the_model_store(archives, tmp_path, capsys):
    def chosen(wanted, store=archives["1.0"].parent):
        found = find_archives([], {"model_store": store, "load_models": wanted})
        return sorted((each.name, each.version) for each in found)

    assert chosen("ALL") == [("probe", version) for version in sorted(archives)]
    assert chosen("probe-2.0.mar, twin=probe-2.0.mar,") == [("probe", "2.0"), ("twin", "2.0")]
    assert chosen("standalone") == chosen(None) == []
    tarfile.open(tmp_path / "data.tar.gz", "w:gz").close()
    assert chosen("all", tmp_path) == []
    assert "data.tar.gz has no MAR-INF/MANIFEST.json, and is not" in capsys.readouterr().err
    with pytest.raises(Error, match=r"cannot read .*absent\.mar"):
        chosen("absent.mar")
    with pytest.raises(Error, match=r"download .* to the model_store"):
        chosen("s3://bucket/probe.mar")
    with pytest.raises(Error, match="model_store to name a folder"):
        chosen("all", tmp_path / "absent")
    with pytest.raises(Error, match="there is nothing to serve"):
        tensorferry.serve()


def test_a_file_is_read_as_java_reads_it(tmp_path):
    lines = [r"inference_address=http\://127.0.0.1\:8080 ", r"blacklist_env_vars=A\\.\u00e9"]
    (tmp_path / "c").write_text("\r\n".join([*lines, "models={\\", '\t"m":\t{}}']))
    assert server_settings.read_file(tmp_path / "c") == {
        "inference_address": "http://127.0.0.1:8080",
        "blacklist_env_vars": "A\\.é",
        "models": '{"m": {}}',
    }


def test_our_config_properties_runs_natively_on_a_chosen_host(archives, tmp_path):
    ours = (ROOT / "config.properties").read_text()
    more = f"model_store={archives['1.0'].parent}\nload_models=probe-2.0.mar\n"
    (tmp_path / "config.properties").write_text(ours + more)
    words = "--ts-config", tmp_path / "config.properties", "--host", "127.0.0.2"
    with serving(tmp_path, *words) as (address, said):
        assert "Starting the native server with probe" in said()
        ready = re.search(r"gRPC on (127.0.0.2:\d+), HTTP on (http://127.0.0.2:\d+)", said())
        grpc, web = ready.groups()
        assert "Management: HTTP on http://127.0.0.1:" in said()
        assert http(f"{web}/v2/health/ready", "")[0] == 200
        with tensorferry.Client(grpc) as client:
            assert route(client)["version"] == "2.0"
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2])))
        assert "enable_model_api is false" in run(grpc, "deploy", archives["1.0"], status=1)


@pytest.fixture(scope="module")
def configured(tmp_path_factory):
    """It starts with no model, and then registers one whose manifest names no handler."""
    store = tmp_path_factory.mktemp("configured")
    (store / "metrics.yaml").write_text(METRICS)
    manifest = {"model": {"modelName": "reporter", "modelVersion": "1.0"}}
    with zipfile.ZipFile(store / "reporter.mar", "w") as file:
        file.writestr("MAR-INF/MANIFEST.json", json.dumps(manifest))
        file.writestr("reporter.py", REPORTER)
    settings = {
        "blacklist_env_vars": "FERRY_SECRET.*",
        "cors_allowed_origin": "https://example.com",
        "cors_allowed_methods": "POST",
        "cors_allowed_headers": "authorization",
        "decode_input_request": False,
        "default_response_timeout": 77,
        "default_service_handler": "reporter.py",
        "default_startup_timeout": 177,
        "default_workers_per_model": 2,
        "enable_envvars_config": True,
        "enable_metrics_api": False,
        "limit_max_image_pixels": False,
        "max_request_size": 5000,
        "metrics_address": f"http://127.0.0.1:{free_port()}",
        "metrics_config": store / "metrics.yaml",
        "model_store": store,
        "models": {"sized": {"1.0": {"minWorkers": 1, "batchSize": 4, "maxBatchDelay": 3}}},
    }
    with pytest.MonkeyPatch.context() as patch:
        for name in ("FERRY_SECRET_KEY", "FERRY_PLAIN", "TS_JOB_QUEUE_SIZE"):
            patch.setenv(name, "13")
        running = tensorferry.serve(settings=settings, engine="native")
    with running:
        assert running.status() == {}
        assert manage(running, "POST", "/models", url="reporter.mar")[0] == 200
        yield running


def test_the_settings_for_models(configured):
    [model] = manage(configured, "GET", "/models/reporter")[1]
    assert (model["responseTimeout"], model["startupTimeout"]) == (77, 177)
    assert [worker["status"] for worker in model["workers"]] == ["READY"] * 2
    assert model["jobQueueStatus"]["remainingCapacity"] == 13
    assert manage(configured, "POST", "/models", url="reporter.mar", model_name="sized")[0] == 200
    [model] = manage(configured, "GET", "/models/sized")[1]
    assert (model["minWorkers"], model["batchSize"], model["maxBatchDelay"]) == (1, 4, 3)


def test_the_settings_for_handlers_and_for_http(configured):
    url = f"{configured.http_address}/predictions/reporter"
    _, headers, reply = http(url, key_of(configured), b"[1]", "application/json")
    report = json.loads(reply)
    assert report["got"] == "bytearray(b'[1]')"
    assert (report["variables"], report["limits_pixels"]) == (["FERRY_PLAIN"], False)
    assert "FromOurFile" in str(report["metrics"])
    allowed = [headers[f"access-control-allow-{name}"] for name in ("origin", "methods", "headers")]
    assert allowed == ["https://example.com", "POST", "authorization"]
    assert http(url, key_of(configured), bytes(5001))[0] == 413
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", int(configured.metrics_address.rpartition(":")[2])))


def test_the_settings_for_an_envelope_and_for_the_keys_lifetime(tmp_path):
    source = "def handle(data, context): return data and [2 * n for n in data]"
    (tmp_path / "doubler.py").write_text(source)
    settings = {"service_envelope": "kserve", "token_expiration_min": 600}
    path = archive(tmp_path, "doubler", tmp_path / "doubler.py")
    with tensorferry.serve(path, engine="native", settings=settings) as server:
        url, body = f"{server.http_address}/v1/models/doubler:predict", b'{"instances": [1, 2]}'
        reply = http(url, key_of(server), body, "application/json")[2]
        assert json.loads(reply) == {"predictions": [2, 4]}
        expiry = json.loads(server.key_file.read_text())["inference"]["expiration time"]
    ends = datetime.datetime.fromisoformat(expiry[:19] + "+00:00").timestamp()
    assert 590 * 60 < ends - time.time() <= 600 * 60
