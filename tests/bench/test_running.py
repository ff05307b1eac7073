"""bench on a running server. A bound on time here is one that a slower machine cannot break."""

import json
import signal
import socket
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import tensorferry
from benchmarks.certificates import tls_settings
from tests.served.helpers import WITH_DEFAULT_SIGNALS, eventually


def test_it_measures_each_number_of_callers_with_the_examples(report):
    found = report("embed", "--callers", "1,12")
    first = "ids int64 [1, 5], mask int64 [1, 5]"
    assert found["requests"] == {"source": "examples", "count": 1, "first": first}
    alone, many = found["results"]
    assert (alone["callers"], many["callers"]) == (1, 12)
    assert list(alone["batch_sizes"]) == ["1"]
    assert 1 < max(map(int, many["batch_sizes"])) <= 4
    assert many["time_ms"]["queue"] > 0
    for result in found["results"]:
        latency = result["latency_ms"]
        assert 10 <= latency["p50"] <= latency["p90"] <= latency["p99"] <= latency["max"]
        assert result["time_ms"]["forward"] >= 10
        assert sum(result["time_ms"].values()) == pytest.approx(latency["mean"], rel=0.02)
        assert sum(result["paths"].values()) == result["calls"]
        assert result["errors"] == result["unfinished"] == 0


def test_it_counts_the_calls_that_the_model_got(report, asking, tmp_path):
    marks = tmp_path / "marks"
    found = report("probe", asking("mark", (str(marks), 0.005, 1)), "--callers", 3, "--warmup", 0)
    [result] = found["results"]
    assert len(marks.read_text()) == result["calls"] + 1  # which checks the request
    assert result["seconds"] >= 0.3
    assert result["calls_per_second"] == pytest.approx(result["calls"] / result["seconds"], 0.01)


def test_the_text_has_tables_and_a_chart_and_progress_stays_out_of_it(bench, tmp_path):
    result = bench("embed", "--callers", "1,2", "--chart", tmp_path / "chart.svg")
    assert result.exit_code == 0
    for expected in ("the model's examples", "P99 MS", "FORWARD"):
        assert expected in result.stdout
    assert "Measuring 2 callers" in result.stderr
    assert "Measuring" not in result.stdout
    texts = {node.text for node in ElementTree.parse(tmp_path / "chart.svg").iterfind(".//{*}text")}
    assert {"p50", "p90", "p99", "1 caller", "2 callers", "forward"} <= texts


@pytest.mark.parametrize(
    ("flag", "path"),
    [
        ("--direct", "direct+shm"),
        ("--no-direct", "grpc+shm"),
        ("--no-shared-memory", "direct"),
    ],
)
def test_it_tells_the_path(report, asking, flag, path):
    [result] = report("probe", asking("zeros", 2**20), "--callers", 1, flag)["results"]
    assert path in result["paths"]
    assert flag == "--direct" or list(result["paths"]) == [path]


def test_a_rate_makes_no_more_calls_than_are_due(report, asking):
    [result] = report("probe", asking("echo"), "--rate", 20, "--seconds", 0.5)["results"]
    assert result["calls"] + result["unsent"] == 10
    assert result["calls_per_second"] <= 20


def test_at_a_rate_latency_counts_from_when_a_call_was_due(report, asking):
    found = report("probe", asking("sleep", 0.05), "--rate", 1e9, "--callers", 1, "--seconds", 1)
    [result] = found["results"]
    assert result["calls"] > 1
    # All were due at once, so the last has waited for all of the others.
    assert result["latency_ms"]["max"] >= 50 * result["calls"] - 0.1
    assert result["time_ms"]["late"] >= 25 * (result["calls"] - 1) - 0.1
    assert result["calls"] + result["unsent"] == 10**9
    assert not result["kept_up"]
    assert any("was not kept up" in note for note in found["notes"])


def test_errors_are_counted_by_cause_and_miss_any_budget(report, asking):
    files = asking("echo"), asking("raise", "row 17 is bad"), asking("raise", "row 5 is bad")
    files += (asking("refuse", "too wide"),)
    found = report("probe", *files, "--rate", 40, "--warmup", 0, "--p99", 1e6, status=1)
    [result] = found["results"]
    failed, refused = result["causes"]
    assert (failed["error"], refused["error"]) == ("InferenceError", "InvalidInput")
    assert "is bad" in failed["message"]
    assert failed["calls"] > refused["calls"] > 0
    assert result["errors"] == failed["calls"] + refused["calls"]
    assert found["best"] is None


def test_a_budget_decides_the_exit_status(bench):
    met, missed = (bench("embed", "--callers", 1, "--p99", ms) for ms in (1e5, 5))
    assert (met.exit_code, missed.exit_code) == (0, 1)
    assert "Best within a p99 of 100000 ms: 1 caller" in met.stdout
    assert "Nothing that was tried meets a p99 of 5 ms. The nearest is" in missed.stdout


def test_files_are_read_as_predict_reads_them(report, tmp_path):
    (tmp_path / "a.json").write_text("[1, 2, 3]")
    np.save(tmp_path / "b.npy", np.ones((1, 3), np.int32))
    (tmp_path / "mask.csv").write_text("1,1,0\n")
    words = tmp_path / "a.json", tmp_path / "b.npy", f"mask={tmp_path / 'mask.csv'}"
    found = report("embed", *words, "--dtype", "int64", "--callers", 2)
    first = "ids int64 [1, 3], mask int64 [1, 3]"
    assert found["requests"] == {"source": "files", "count": 2, "first": first}
    assert found["results"][0]["errors"] == 0


def test_a_shape_makes_up_valid_token_ids(report):
    found = report("embed", "--shape", "ids=2,300", "--callers", 1)
    assert found["requests"]["first"] == "ids int64 [2, 300], mask int64 [2, 300]"
    assert found["results"][0]["errors"] == 0


@pytest.mark.parametrize(
    ("flags", "source"), [([], "examples"), (["--shape", "ids=1,3"], "signature")]
)
def test_a_first_call_that_fails_by_chance_is_made_again(report, monkeypatch, flags, source):
    predict = tensorferry.Client.predict
    failures = [tensorferry.InferenceError("one call in ten")]
    sent = []

    def flaky(client, model, value, **options):
        sent.append(tensorferry.encode(value))
        if failures:
            raise failures.pop()
        return predict(client, model, value, **options)

    monkeypatch.setattr(tensorferry.Client, "predict", flaky)
    assert report("embed", "--callers", 1, *flags)["requests"]["source"] == source
    assert len(set(sent)) == 1


def test_raw_files_go_to_a_handler_of_another_kind(report, tmp_path):
    (tmp_path / "words.txt").write_text("some words")
    words = tmp_path / "words.txt", "--raw", "--direct"
    [result] = report("plain", *words, "--callers", 2)["results"]
    assert list(result["paths"]) == ["direct"]
    assert (result["errors"], result["batch_sizes"]) == (0, {})
    assert "unknown" in result["time_ms"]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["probe"], "the model refused a made-up request"),
        (["probe"], "Give a request as a file: tensorferry bench probe FILE"),
        (["plain"], "tensorferry bench plain FILE --raw"),
        (["plain", __file__], "to send it a file as it is, add --raw"),
        (["probe", __file__, "--raw"], "cannot read the request"),
        (["absent"], 'has no model "absent"'),
        (["embed", "--version", "7"], 'not in version "7"'),
        (["embed", "absent.npy"], "cannot read absent.npy"),
        (["embed", "--key-file", __file__], "pass --key-file"),
    ],
)
def test_what_cannot_be_measured_is_one_clear_error(bench, words, said):
    result = bench(*words, "--json")
    assert (result.exit_code, result.stdout) == (1, "")
    assert said in result.stderr


def test_a_ca_file_turns_tls_on(bench, tmp_path):
    tls_settings(tmp_path, "localhost")
    result = bench("embed", "--ca-file", tmp_path / "ca.pem")  # which this server does not speak
    assert result.exit_code == 1
    assert "TLS" in result.stderr


def test_it_shows_a_certificate_and_says_why_calls_are_not_direct(
    command, probe_archive, asking, tmp_path
):
    settings = tls_settings(tmp_path, "localhost") | {"client_ca_file": tmp_path / "ca.pem"}
    parts = (Path(settings[name]).read_text() for name in ("certificate_file", "private_key_file"))
    (own := tmp_path / "own.pem").write_text("".join(parts))
    with tensorferry.serve(probe_archive, settings=settings, direct=False) as server:
        words = ["probe", asking("echo"), "--address", server.address, "--callers", 1]
        words += ["--seconds", 0.1, "--ca-file", tmp_path / "ca.pem", "--server-name", "localhost"]
        assert command(*words).exit_code == 1
        assert command(*words, "--certificate", own).exit_code == 0
        assert "--direct was given, but" in command(*words, "--certificate", own, "--direct").stderr


def test_no_server_is_a_clear_error(command):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        result = command("embed", "--address", f"127.0.0.1:{unused.getsockname()[1]}")
    assert result.exit_code == 1
    assert "cannot reach the server" in result.stderr


def test_a_model_that_stops_answering_ends_the_run(report, asking, server):
    """The first call gets past the check, and the second holds the worker from then on."""
    files = asking("echo"), *[asking("sleep", 7)] * 3
    flags = "--timeout", 2, "--callers", "1,2,3", "--seconds", 1, "--warmup", 0
    found = report("probe", *files, *flags, status=1)
    assert [result["calls"] for result in found["results"]] == [1, 0]
    assert [cause["error"] for cause in found["results"][1]["causes"]] == ["Timeout"]
    assert "raise --timeout" in found["results"][1]["causes"][0]["message"]
    assert "no call succeeded at 2 callers, so the rest was not measured" in found["notes"]
    with server.client() as client:
        client.wait_ready("probe")


# What tensorferry-client lacks. An import of one of these then fails.
WITHOUT = [
    "torch",
    "ts",
    "click",
    "rich",
    "yaml",
    "psutil",
    "packaging",
    "PIL",
    "google_crc32c",
    "charset_normalizer",
    "matplotlib",
]
AS_CLIENT = f"""
import sys
sys.modules.update(dict.fromkeys({WITHOUT}))
from tensorferry.__main__ import main
main()
"""


def client_command(*words):
    return [*WITH_DEFAULT_SIGNALS, sys.executable, "-c", AS_CLIENT, "bench", *map(str, words)]


def test_it_works_with_only_numpy_and_grpc(server, embed_archive, tmp_path):
    def run(*words):
        flags = "--address", server.address, "--seconds", 0.2, "--callers", 2, "--json"
        done = subprocess.run(client_command(*flags, *words), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        found = json.loads(done.stdout)
        assert found["results"][0]["errors"] == 0
        return found["requests"]["first"]

    np.savez(tmp_path / "in.npz", np.ones((1, 3), np.int64), np.ones((1, 3), np.int64))
    assert run("embed") == "ids int64 [1, 32], mask int64 [1, 32]"
    assert run("embed", embed_archive, tmp_path / "in.npz").startswith("ids int64 [1, 5]")


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["--p99", 5], 1, "serving an archive needs torch"),
        (["--p99", 5, "--chart", "a.svg"], 2, "--chart needs matplotlib, which is not installed"),
        (["--p99", "soon"], 2, "--p99: expected a number"),
    ],
)
def test_its_errors_with_only_numpy_and_grpc(embed_archive, words, status, said):
    done = subprocess.run(client_command(embed_archive, *words), capture_output=True, text=True)
    assert done.returncode == status
    assert said in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_ends_it_with_what_it_has(server, asking, tmp_path, number):
    marks = tmp_path / "marks"
    flags = "--address", server.address, "--seconds", 60, "--warmup", 0, "--json"
    command = client_command("probe", asking("mark", (str(marks), 0.01, 1)), *flags)
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert eventually(lambda: marks.exists() and marks.stat().st_size > 5)
            process.send_signal(number)
            out, err = process.communicate(timeout=30)
        finally:
            process.kill()
    assert (process.returncode, b"Traceback" in err) == (128 + number, False)
    found = json.loads(out)
    [result] = found["results"]
    assert (found["interrupted"], result["complete"], result["errors"]) == (True, False, 0)
    assert result["calls"] >= 4
    assert result["seconds"] < 60
