"""tensorferry predict on a folder, and again."""

import json
import os
import time
from pathlib import Path

import pytest
import torch

from tensorferry.cli.saving import Destination
from tensorferry.files.detect import Format
from tensorferry.files.readers import Record
from tensorferry.files.writers import write_checked

TO_JSON = "--output", "out", "--to", "json"


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    time.sleep(0.02)  # a file's time moves in ticks, and the next change has to differ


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


def test_a_cut_run_with_overwrite_leaves_no_old_answer_done(predict, monkeypatch):
    def save_one(self, value, target, model):
        if target.name != "a.txt.json":
            raise KeyboardInterrupt
        return save(self, value, target, model)

    save = Destination.save
    write({"in/a.txt": "a", "in/b.txt": "b", "in/c.txt": "c"})
    predict("texts", "in", *TO_JSON)
    with monkeypatch.context() as patch:
        patch.setattr(Destination, "save", save_one)
        predict("texts", "in", *TO_JSON, "--pick", "count", "--overwrite", status=1)
    with Path("out/in/.tensorferry-answers").open("a") as record:
        record.write('{"b.txt.js')
    assert sent(predict("texts", "in", *TO_JSON, "--pick", "count")) == ["in/b.txt", "in/c.txt"]
    assert list(answers().values()) == [1, 1, 1]
    assert sent(predict("texts", "in", *TO_JSON, "--pick", "count")) == []


def test_an_input_that_changes_during_its_call_is_sent_again(predict, monkeypatch):
    def edit_and_save(*arguments):
        write({"in/a.csv": "2,2"})
        return save(*arguments)

    save = Destination.save
    write({"in/a.csv": "1,1"})
    with monkeypatch.context() as patch:
        patch.setattr(Destination, "save", edit_and_save)
        predict("price", "in", *TO_JSON)
    predict("price", "in", *TO_JSON)
    assert answers() == {"in/a.csv.json": [[202]]}


def test_so_is_an_older_one_of_the_same_size_and_time(predict):
    write({"in/a.csv": "1,1", "older/a.csv": "2,2"})
    for path in ("in/a.csv", "older/a.csv"):
        os.utime(path, (0, 0))
    write({})
    predict("price", "in", *TO_JSON)
    Path("in").rename("newer")
    Path("older").rename("in")
    predict("price", "in", *TO_JSON)
    assert answers() == {"in/a.csv.json": [[202]]}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("texts day2/in", 'day1/in", not "'),
        ("untyped day1/in", 'model "texts", not "untyped"'),
        ("texts day1/in --version 1.0", '--version (none), not "1.0"'),
        ("texts day1/in --pick count", "--pick"),
        ("texts day1/in top=top.json", "INPUT=FILE"),
    ],
)
def test_another_runs_answers_are_neither_taken_nor_replaced(predict, words, message):
    write({"day1/in/a.txt": "one", "day2/in/a.txt": "two", "top.json": "1"})
    predict("texts", "day1/in", *TO_JSON)
    assert message in predict(*words.split(), *TO_JSON, status=1).stderr
    assert answers() == {"in/a.txt.json": {"texts": ["one"], "count": 1}}
    assert "the default then" in predict("texts", "day1/in", *TO_JSON).stderr


def test_nor_are_the_users_own_files(predict):
    write({"in/a.csv": "1,1", "out/in/a.csv.json": '"mine"'})
    assert "no record" in predict("price", "in", *TO_JSON, status=1).stderr
    assert answers() == {"in/a.csv.json": "mine"}
    predict("price", "in", *TO_JSON, "--overwrite")
    assert answers() == {"in/a.csv.json": [[101]]}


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
