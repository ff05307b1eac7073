"""What `pack` keeps, replaces and refuses in a store."""

import json
import os
import shutil
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from tensorferry import Error
from tensorferry.archive.versions import put_in_store
from tensorferry.cli import main
from tensorferry.files.mar import MANIFEST, in_version_order, read_archive


def write(path, version, name="m", weights="first"):
    with zipfile.ZipFile(path, "w") as archive:
        model = {"modelName": name, "modelVersion": version}
        archive.writestr(MANIFEST, json.dumps({"model": model}))
        archive.writestr("weights", weights)
    return path


def put(store, version, *, force=False):
    new = write(Path(tempfile.mkdtemp(dir=store.parent), "m.mar"), version, weights="new")
    put_in_store(new, store, force=force, progress=False)


def versions(store):
    return {path.name: read_archive(path).version for path in store.iterdir()}


@pytest.fixture
def store(tmp_path):
    (tmp_path / "store").mkdir()
    return tmp_path / "store"


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize(("old", "new"), [("1.0", "2.0"), ("1.0", "a1b2c3"), ("f3a9c0", "07be2d")])
def test_another_version_is_kept_and_the_same_one_is_replaced(store, old, new, force, capsys):
    for version in (old, new, new):
        put(store, version, force=force)
    assert versions(store) == {"m.mar": new, f"m@{old}.mar": old}
    assert capsys.readouterr().err == ""


def test_versions_with_no_order_go_by_age_and_numbers_by_size(store, capsys):
    def in_order():
        return [archive.version for archive in in_version_order(map(read_archive, store.iterdir()))]

    packed = ["2.0", "10.0", "3.0", "f3a9c0", "1234567", "07be2d"]
    for number, version in enumerate(packed):
        put(store, version)
        os.utime(store / "m.mar", (number, number))
        if version == "3.0":
            assert in_order() == ["2.0", "3.0", "10.0"]
            assert "also holds version 10.0" in capsys.readouterr().err
    assert in_order() == packed


IN_THE_WAY = {
    r"m@1\.0\.mar already holds m 1\.0": {"m.mar": ["2.0"], "m@1.0.mar": ["1.0"]},
    "already holds m 1.0": {"m@1.0.mar": ["1.0"]},
    "holds another model, other": {"m.mar": ["1.0", "other"]},
    "not an archive that can be read": {"m.mar": None},
    r"kept as .*m@2\.0\.mar": {"m.mar": ["2.0"], "m@2.0.mar": ["2.0", "m", "second"]},
    "which holds something else": {"m.mar": ["2.0"], "m@2.0.mar": None},
}


@pytest.mark.parametrize("cause", IN_THE_WAY)
def test_a_file_in_the_way_needs_force(store, pack, cause):
    for name, content in IN_THE_WAY[cause].items():
        write(store / name, *content) if content else (store / name).write_text("notes")
    before = {path: path.read_bytes() for path in store.iterdir()}
    with pytest.raises(Error, match=f"{cause}.*--force"):
        pack("no-such-model.pt")  # the store is checked before any work
    with pytest.raises(Error, match=cause):
        put(store, "1.0")  # and again after it
    assert {path: path.read_bytes() for path in store.iterdir()} == before
    put(store, "1.0", force=True)
    kept = {"m@2.0.mar": "2.0"} if IN_THE_WAY[cause].get("m.mar") == ["2.0"] else {}
    assert versions(store) == {"m.mar": "1.0", **kept}


@pytest.mark.parametrize("copy", [shutil.copy, os.symlink, os.link])
def test_a_version_that_is_kept_already_stays(store, copy):
    copy(write(store / "m@1.0.mar", "1.0"), store / "m.mar")
    put(store, "2.0")
    assert versions(store) == {"m.mar": "2.0", "m@1.0.mar": "1.0"}


def test_force_leaves_a_file_that_only_has_the_versions_name(store):
    write(store / "m@1.0.mar", "7.0")
    put(store, "1.0", force=True)
    assert versions(store) == {"m.mar": "1.0", "m@1.0.mar": "7.0"}


def test_packs_that_end_together_keep_each_other(store):
    packed = [f"{number}.0" for number in range(16)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda version: put(store, version), packed))
    assert sorted(versions(store).values()) == sorted(packed)


def test_the_commands_force(store, tmp_path):
    write(store / "m@1.0.mar", "1.0")
    write(store / "m.mar", "2.0")
    torch.jit.script(torch.nn.Linear(2, 2).eval()).save(tmp_path / "net.pt")
    command = ["pack", str(tmp_path / "net.pt"), "--name", "m", "--store", str(store)]
    assert CliRunner().invoke(main, command).exit_code == 1
    assert versions(store) == {"m.mar": "2.0", "m@1.0.mar": "1.0"}
    assert "also holds version 2.0" in CliRunner().invoke(main, [*command, "--force"]).output
    assert versions(store) == {"m.mar": "1.0", "m@2.0.mar": "2.0"}
