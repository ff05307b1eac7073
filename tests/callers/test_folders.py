"""tensorferry predict on a folder, and again."""

import json
import os
import time
from pathlib import Path

import pytest
import torch

from tensorferry.files.detect import Format
from tensorferry.files.readers import Record
from tensorferry.files.writers import write_checked

TO_JSON = "--output", "out", "--to", "json"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    time.sleep(0.02)  # a file's time moves in ticks, and an answer has to be newer


def answers():
    paths = (path for path in Path("out").rglob("[!.]*") if path.is_file())
    return {str(path.relative_to("out")): json.loads(path.read_text()) for path in paths}


def sent(result):
    return [line.split()[-1] for line in result.stdout.splitlines() if not line.startswith(" ")]


def test_a_second_run_sends_only_what_is_missing_or_changed(predict):
    write({"in/a.csv": "1,1", "in/a.json": "[[2, 2]]", "in/bad.csv": "x", "in/sub/a.csv": "3,3"})
    write(dict.fromkeys(["in/.DS_Store", "in/Thumbs.db", "in/.git/config"], "junk"))
    os.mkfifo("in/pipe")
    Path("in/sub/loop").symlink_to("..")
    result = predict("price", "in", *TO_JSON, status=1, env={"FORCE_COLOR": "1"})
    assert "1 of 4 requests failed" in result.stderr
    assert "4/4" in result.stderr  # the bar
    assert answers() == {
        "in/a.csv.json": [[101]],
        "in/a.json.json": [[202]],
        "in/sub/a.csv.json": [[303]],
    }

    write({"in/bad.csv": "4,4", "in/0.csv": "5,5", "in/a.json": "[[6, 6]]"})
    os.utime("in/a.json", (0, 0))  # as after unzip
    result = predict("price", "in", *TO_JSON)
    assert sent(result) == ["in/0.csv", "in/a.json", "in/bad.csv"]
    assert "skipped 2 already answered" in result.stderr
    assert answers()["in/a.json.json"] == [[606]]
    assert sent(predict("price", "in/", *TO_JSON)) == []
    assert len(sent(predict("price", "in", *TO_JSON, "--overwrite"))) == 5


def test_a_run_that_is_cut_while_saving_leaves_nothing_done(predict, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    write({"in/a.csv": "1,1"})
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", interrupt)
        predict("price", "in", *TO_JSON, status=1)
    assert sent(predict("price", "in", *TO_JSON)) == ["in/a.csv"]


def test_no_input_takes_anothers_answer_for_its_own(predict):
    write({"day1/a.csv": "1,1", "day1/A.csv": "2,2", "day2/a.csv": "3,3"})
    predict("price", "day1", *TO_JSON)
    predict("price", "day2", *TO_JSON)
    assert sorted(answers().values()) == [[[101]], [[202]], [[303]]]
    for day in ("day1", "day2"):  # files that are named one by one are always sent
        predict("price", f"{day}/a.csv", "--output", "out/", "--to", "json")
    assert answers()["a.json"] == [[303]]


def test_a_change_to_a_shared_input_sends_all_again(predict):
    write({"in/a.txt": "a", "top.json": "1"})
    assert sent(predict("texts", "in", "top=top.json", *TO_JSON))
    assert not sent(predict("texts", "in", "top=top.json", *TO_JSON))
    write({"top.json": "2"})
    assert sent(predict("texts", "in", "top=top.json", *TO_JSON))


def test_records_are_resumed_one_by_one(predict):
    records = [Record({"input": torch.full((1, 2), n)}, {}) for n in (1.0, 2.0)]
    Path("in").mkdir()
    Path("in/warm").write_bytes(write_checked(Format.WARMUP, records)[0])
    write({})
    predict("price", "in", *TO_JSON)
    Path("out/in/warm-record-2.json").unlink()
    assert sent(predict("price", "in", *TO_JSON)) == ["2"]
    assert answers() == {"in/warm-record-1.json": [[101]], "in/warm-record-2.json": [[202]]}


def test_answers_inside_the_folder_are_not_inputs(predict):
    write({"a.csv": "1,1"})
    assert sent(predict("price", ".", *TO_JSON)) == ["a.csv"]
    assert sent(predict("price", ".", *TO_JSON)) == []


def test_a_broken_link_or_a_long_name_fails_alone(predict):
    write({"in/z.csv": "1,1", f"in/{'a' * 251}.csv": "1,1"})
    Path("in/gone.csv").symlink_to("nowhere")
    assert "2 of 3 requests failed" in predict("price", "in", *TO_JSON, status=1).stderr
    assert list(answers()) == ["in/z.csv.json"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("empty", "expected files in the folder empty"),
        ("a/in b/in --output out", "would both go to out/in"),
        ("a/in --output a", "among the inputs"),
        ("a/in --output a/in", "among the inputs"),
        ("a/in --output out.npy", "expected a folder"),
    ],
)
def test_a_mistake_sends_nothing(predict, words, message):
    write({"a/in/x.csv": "1,1", "b/in/x.csv": "1,1", "empty/.DS_Store": ""})
    result = predict("price", *words.split(), status=1)
    assert message in result.stderr
    assert not result.stdout
