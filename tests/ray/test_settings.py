"""What carries over to Ray. None of this starts it."""

import re
import sys
from pathlib import Path

import pytest
import yaml

import tensorferry
from tensorferry.engines.ray import settings as ray_settings
from tensorferry.engines.ray.settings import Cluster, Settings, options_for, plan, wants_more_gpus
from tensorferry.files.mar import ArchiveFacts
from tests.paths import ROOT

NET = ROOT / "tests" / "data" / "release-0.1" / "net.mar"
LOCAL, CLUSTER = Cluster(0, is_local=True), Cluster(0, is_local=False)


def facts(name="m", version="1.0", **config):
    return ArchiveFacts(Path(f"{name}.mar"), name, version, "handler.py", config, None, {})


def options(*archives, where=LOCAL, sizes=None, defaults=None):
    planned = plan(archives, Settings.of({}), sizes or {}, defaults or {})
    return [options_for(each, planned, where) for each in planned]


def test_workers_become_replicas_and_a_range_becomes_autoscaling():
    archives = facts("a"), facts("b", minWorkers=3), facts("c", minWorkers=2, maxWorkers=5)
    one, three, some = options(*archives)
    assert (one["num_replicas"], three["num_replicas"], "num_replicas" in some) == (1, 3, False)
    assert [some["autoscaling_config"][f"{end}_replicas"] for end in ("min", "max")] == [2, 5]
    assert [each["num_replicas"] for each in options(*archives, sizes={"workers": 4})] == [4] * 3


@pytest.mark.parametrize(
    ("config", "sizes", "expected"),
    [
        ({}, {}, (1, 0)),
        ({"batchSize": 8}, {}, (8, 0.1)),
        ({"batchSize": 8, "maxBatchDelay": 20}, {"batch_size": 2}, (2, 0.02)),
        ({}, {"batch_size": 2}, (2, 0.005)),
        ({"batchSize": "many"}, {}, (1, 0)),
    ],
)
def test_batches(config, sizes, expected):
    [deployment] = plan([facts(**config)], Settings.of({}), sizes, {})
    assert (deployment.model.batch_size, deployment.model.batch_delay) == expected


@pytest.mark.parametrize(
    ("where", "shares"),
    [
        (LOCAL, [0, 0, 0]),
        (CLUSTER, [0, 1, 0]),
        (Cluster(1, is_local=True), [0.1666, 0.1666, 0]),
        (Cluster(1, is_local=False), [0.5, 0.5, 0]),
        (Cluster(8, is_local=True), [1, 1, 0]),
    ],
)
def test_gpus_are_shared_so_that_every_replica_fits(where, shares):
    archives = facts("a"), facts("b", deviceType="gpu", maxWorkers=5), facts("c", deviceType="cpu")
    assert [o["ray_actor_options"]["num_gpus"] for o in options(*archives, where=where)] == shares


@pytest.mark.parametrize(
    ("config", "gpus", "expected"),
    [
        ({}, 0, True),
        ({"minWorkers": 2}, 1, True),
        ({"minWorkers": 2}, 2, False),
        ({"deviceType": "cpu"}, 0, False),
        ({"deviceType": "gpu"}, 0, False),  # it waits for a whole one already
    ],
)
def test_a_cluster_plans_again_only_if_more_gpus_would_help(config, gpus, expected):
    planned = plan([facts(**config)], Settings.of({}), {}, {})
    assert wants_more_gpus(planned, Cluster(gpus, is_local=False)) is expected


def test_the_config_keeps_clear_of_kuberays_ports():
    config = yaml.safe_load((ROOT / "deploy" / "ray.yaml").read_text())
    front = Settings.of(config["applications"][0]["args"]["settings"]).for_front()
    assert config["http_options"]["port"] == 8000  # where it asks for /-/healthz
    assert not {front.grpc.port, front.http.port, front.metrics.port} & {8000, 8080}


def test_the_default_version_has_the_models_name():
    archives = facts(version="2.0"), facts(version="10.0"), facts(version="a#1")
    assert [o["name"] for o in options(*archives)] == ["m@2.0", "m", "m@a%231"]
    assert [o["name"] for o in options(*archives, defaults={"m": 2.0})][:2] == ["m", "m@10.0"]


@pytest.mark.parametrize("key", ray_settings._UNSUPPORTED_ARCHIVE_KEYS)
def test_an_archives_setting_that_does_not_carry_over_is_refused_and_listed(key):
    with pytest.raises(tensorferry.Error, match=f"m.mar sets {key}, which does not carry over"):
        options(facts(**{key: [1]}))
    assert options(facts(**{key: False}))
    assert f"`{key}`" in (ROOT / "docs" / "ray.md").read_text()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"engine": "triton"}, 'expected the engine to be "native", "torchserve" or "ray"'),
        ({"engine": "torchserve", "ray_address": "auto"}, 'only with engine="ray"'),
        ({"settings": {"enable_grpc_ssl": True}}, '"enable_grpc_ssl" does not carry over'),
        ({"settings": {"max_request_sise": 1}}, 'did you mean "max_request_size"'),
        ({"settings": {"job_queue_size": "many"}}, "job_queue_size: expected 1 or more"),
        ({"settings": {"disable_token_authorization": "yes"}}, "expected true or false"),
        ({"ray_address": "auto", "key": Path("key")}, "a cluster does not follow a key file"),
        ({"settings": {"inference_address": "https://127.0.0.1:8443"}}, "TLS does not carry over"),
        ({"ray_address": "ray://head:10001"}, "use `serve deploy`"),
        ({"ray_address": "auto", "install_requirements": True}, "add them to its image"),
        ({"default_versions": {"net": "9"}}, 'net has no version "9"'),
    ],
)
def test_what_is_refused_before_anything_starts(arguments, cause, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)  # so that a missed refusal starts nothing
    with pytest.raises(tensorferry.Error, match=re.escape(cause)):
        tensorferry.serve(NET, **{"engine": "ray", **arguments})


def test_without_ray_it_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    for start in (
        lambda: tensorferry.serve(NET, engine="ray"),
        lambda: tensorferry.ray_application({}),
    ):
        with pytest.raises(ModuleNotFoundError, match=r'pip install "\.\[ray\]"'):
            start()


def test_the_builder_names_a_mistyped_argument():
    with pytest.raises(tensorferry.Error, match='did you mean "archives"'):
        tensorferry.ray_application({"archive": "model_store"})
