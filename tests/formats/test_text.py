"""JSON, settings, labels and keys, however they were saved."""

import datetime
import json
import subprocess
import sys

import pytest
import torch
from ts.utils import util

from tensorferry import DecodeError, Error
from tensorferry.archive.config import model_config, write_config
from tensorferry.client.auth import Auth
from tensorferry.client.runtimes import run_now
from tensorferry.files.mar import read_archive
from tensorferry.worker.stock import load_label_mapping
from tests.formats.samples import archive, sample, value_in
from tests.values import assert_same

SETTINGS = "batchSize: 4\ntensorferry:\n  batching: Never\n  init: {name: café, rate: 1e-3}\n"


@pytest.fixture(params=["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def saved_as(request):
    return lambda text: text.replace("\n", "\r\n").encode(request.param)


@pytest.fixture
def file(tmp_path):
    def file(data, name="mes données.TXT"):
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        return tmp_path / name

    return file


def test_json(saved_as):
    assert_same(value_in(saved_as('\n{"é": [1,\n2]}\n')), {"é": torch.tensor([1, 2])})
    assert_same(value_in(saved_as("[True]")), torch.tensor([True]))
    body = sample("triton_request/json_only.bin")
    assert_same(value_in(saved_as(body.decode())), value_in(body))


def test_settings(saved_as, file, run):
    config = model_config(file(saved_as(SETTINGS)), None, {})
    assert config["batchSize"] == 4
    assert config["tensorferry"] == {"batching": "never", "init": {"name": "café", "rate": 0.001}}
    assert "batch size 4" in run("inspect", archive(saved_as(SETTINGS)))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("batchSize: 4\nbatchSize: 8", 'line 2: "batchSize" is set on line 1 too'),
        ("handler:\n  scale: 0,5", 'line 2: "0,5" is unclear; write decimals with a point'),
        ("handler: {scale: 0,5}", 'line 1: expected a value for "5"'),
        ("batchSize: 010", "octal"),
        ("responseTimeout: 2:00", "base 60"),
        ("handler:\n\tscale: 1", "line 2: expected a space, got a tab"),
        ("handler:\n\u00a0\u00a0scale: 1", "line 2: .* no-break space"),
        ("a: 1\nb: [", "not valid YAML: line 2"),
        ("batchSize:4", "a space after the colon"),
        ("BatchSize: 4", 'did you mean "batchSize"'),
        (SETTINGS.encode("cp1252"), "line 4: expected UTF-8 text, got the byte 0xe9"),
    ],
)
def test_unclear_settings_are_refused(file, text, message):
    with pytest.raises(Error, match=message):
        model_config(file(text), None, {})


def test_dates_reach_the_handler(file, tmp_path):
    text = "trained: 2024-05-01\nhandler: {runs: [2024-05-01 10:30:00], key: !!binary aGk=}"
    write_config(model_config(file(text), None, {}), tmp_path / "packed.yaml")
    config = util.get_yaml_config(tmp_path / "packed.yaml")
    assert config["trained"] == datetime.date(2024, 5, 1)
    assert config["handler"] == {"runs": [datetime.datetime(2024, 5, 1, 10, 30)], "key": b"hi"}


def test_an_archives_config_is_read_as_torchserves_worker_reads_it(file):
    text = "batchSize: 2\nbatchSize: 010\nhandler: {rate: 1e-3, wait: 2:00, mean: '0,5'}\n"
    expected = util.get_yaml_config(file(text))
    assert expected == {"batchSize": 8, "handler": {"rate": "1e-3", "wait": 120, "mean": "0,5"}}
    assert read_archive(file(archive(text), "m.mar")).config == expected


def test_quotes_and_merges_keep_their_meaning(file):
    text = "a: &a {x: '0,5', y: '010'}\nhandler:\n  <<: *a\n  y: [1,5]\n"
    assert model_config(file(text), None, {})["handler"] == {"x": "0,5", "y": [1, 5]}


@pytest.mark.parametrize(
    "labels", [{"0": "café", "1": ["n01", "dog"]}, {"object_type_names": ["café", "dog"]}]
)
def test_labels_are_torchserves(saved_as, file, tmp_path, labels):
    expected = util.load_label_mapping(str(file(json.dumps(labels))))
    assert load_label_mapping(tmp_path / "index_to_name.json") is None
    file(saved_as(json.dumps(labels, ensure_ascii=False, indent=1)), "Index_To_Name.JSON")
    assert load_label_mapping(tmp_path / "index_to_name.json") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"cat": 0}', "write the number first"),
        ('{"0": "cat", "0": "dog"}', "more than once"),
        ('{"0": "cat", "0 ": "dog"}', "each class once"),
        ('{\n"0": "café"}'.encode("cp1252"), "index_to_name.json: line 2: .* save the file as"),
    ],
)
def test_unclear_labels_are_refused(file, text, message):
    with pytest.raises(DecodeError, match=message):
        load_label_mapping(file(text, "index_to_name.json"))


def test_a_key_file(saved_as, file):
    data = saved_as('{\n"inference": {"key": "secret"}}\n')
    metadata = run_now(Auth("localhost:1", None, file(data)).metadata())
    assert metadata == (("authorization", "Bearer secret"),)
    advice = Auth("localhost:1", None, file(data[:-13])).advice()
    assert "is neither one key" in advice
    assert "secret" not in advice


def test_reading_a_key_and_framing_a_call_need_no_torch():
    script = (
        "import sys, tensorferry.client.auth, tensorferry.client.grpc.envelope\n"
        "print({'torch', 'numpy'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
