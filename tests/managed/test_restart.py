"""What a restart keeps."""

import json
import os
import shutil
import zipfile
from pathlib import Path

import pytest

import tensorferry
from benchmarks.archiver import archive
from tensorferry import Error
from tensorferry.archive.versions import put_in_store
from tensorferry.engines.archives import find_archives
from tensorferry.engines.native.state.file import ModelState, StateFile
from tensorferry.engines.native.state.restoring import restore, usual_path
from tensorferry.files.mar import MANIFEST, ArchiveFacts
from tests.managed.helpers import route
from tests.managed.test_commands import run, serving
from tests.paths import PROBE

FORMAT_1 = Path(__file__).with_name("states") / "format-1.json"


def test_the_command_comes_back_as_the_operator_left_it(archives, tmp_path):
    store = tmp_path / "store"
    store.mkdir()
    for version in ("1.0", "10.0"):
        shutil.copy(archives[version], store)
    outside = Path(shutil.copy(archives["2.0"], tmp_path))
    other = archive(tmp_path, "other", PROBE)
    with serving(tmp_path, store) as (address, said):
        assert "Restored" not in said()
        assert len(list(store.iterdir())) == 2
        run(address, "rollback", "probe")
        run(address, "remove", "probe", "--version", "10.0")
        run(address, "deploy", outside, "--batch-size", 4)
        run(address, "scale", "probe", "0-3")
        run(address, "deploy", other)
        run(address, "remove", "other")
        outside.unlink()

    with serving(tmp_path, store) as (address, said), tensorferry.Client(address) as client:
        assert route(client)["version"] == "2.0"
        models = json.loads(run(address, "status", "--json"))
        assert {name: list(m["versions"]) for name, m in models.items()} == {
            "probe": ["1.0", "2.0"]
        }
        facts = models["probe"]["versions"]["2.0"]
        assert (facts["min_workers"], facts["max_workers"], facts["batch_size"]) == (0, 3, 4)
        for line in [
            f"Restored from {store / 'tensorferry-state.json'}",
            "probe: 10.0 stays removed",
            "probe: the default is 2.0",
            "probe: 2.0 has 0-3 workers and a batch size of 4",
        ]:
            assert line in said()
        assert "probe 1.0 now gets" in run(address, "rollback", "probe")
        run(address, "remove", "probe", "--version", "2.0")
    assert not list((store / "tensorferry-state.json.archives").iterdir())

    with serving(tmp_path, store, "--reload", "--workers", "0-1") as (_, said):
        assert f"only a server without --reload restores {store}/tensorferry-state.json" in said()
        assert "10.0 is the default" in said()


def repacked(source, target, **more_files):
    """As if at another time, and on a file system that lists the files in another order."""
    with zipfile.ZipFile(source) as old:
        files = {name: old.read(name) for name in reversed(old.namelist())}
    files[MANIFEST] = json.dumps(json.loads(files[MANIFEST]) | {"createdOn": "later"})
    with zipfile.ZipFile(target, "w") as new:
        for name, content in (files | more_files).items():
            new.writestr(name, content)
    return target


def test_a_restart_follows_what_happens_to_a_store_of_one_archive(archives, tmp_path):
    file = StateFile(tmp_path / "state.json")
    file.copies.mkdir()
    (notes := file.copies / "notes.txt").touch()
    os.utime(notes, (0, 0))
    served = tmp_path / "probe.mar"

    def pack(version):
        draft = shutil.copy(archives[version], tmp_path / "draft")
        put_in_store(draft, tmp_path, force=False, progress=False)

    def restart(places=(served,), **asked):
        """The default's archive, and what the server would say."""
        start = restore(find_archives(places), file.path, {}, asked, {})
        [default] = (a for a in start.archives if a.version == start.defaults["probe"])
        return default, "\n".join(start.lines)

    pack("1.0")
    with tensorferry.serve(served, state_file=file.path, workers=(0, 1)) as server:
        pack("2.0")
        server.deploy(served)
        server.rollback("probe")
        assert restart()[0].path == tmp_path / "probe@1.0.mar"
        repacked(served, served)
        assert restart()[0].version == "1.0"

        server.remove("probe", "2.0")
        assert restart()[0].version == "1.0"
        default, said = restart(probe="2.0")
        assert default.path == served
        assert "2.0 was removed, but is loaded, as you ask" in said

        fixed = repacked(served, tmp_path / "fixed.mar", fix="")
        default, said = restart([fixed, archives["1.0"]])
        assert default.path == fixed
        assert "warning: 2.0 was removed, but is loaded again" in said
        assert "2.0 is new, and takes over from 1.0" in said

        server.deploy(fixed)
        assert "fix" in restart(probe="2.0")[0].files

        server.deploy(tmp_path / "probe@1.0.mar")  # which the server was started with
        (tmp_path / "probe@1.0.mar").unlink()
        assert restart()[0].version == "1.0"
    assert notes.exists()


def test_a_change_that_cannot_be_saved_holds_and_says_so(archives, tmp_path, capsys):
    folder = tmp_path / "state"
    file = StateFile(folder / "state.json")
    both = archives["1.0"], archives["2.0"]
    with tensorferry.serve(*both, state_file=file.path, workers=(0, 1)) as server:
        folder.touch()  # which stops root too
        assert server.rollback("probe") == "1.0"
        assert route(server.client())["version"] == "1.0"
        assert "in effect, but could not be saved" in capsys.readouterr().err

        folder.unlink()
        file.update({}, {"theirs": ModelState(default="7")})
        server.remove("probe", "2.0")
        assert "warning" not in capsys.readouterr().err
        saved = file.read()
        assert (saved["probe"].default, saved["theirs"].default) == ("1.0", "7")
        assert not saved["probe"].sizes  # the flag's workers are not the operator's change

        file.copies.touch()
        server.deploy(archives["10.0"])
        server.scale("probe", 1)
        assert capsys.readouterr().err.count("10.0 is loaded, but could not be saved") == 2

        file.update(file.read(), {"probe": ModelState(default="9")})
        server.scale("probe", (0, 2))
        assert "another server has changed probe" in capsys.readouterr().err
        assert file.read()["probe"] == ModelState(default="9")


def restored(found, sizes=None, defaults=None):
    """From the stored file. `found` has two characters of each version's checksum."""
    facts = [
        ArchiveFacts(Path(f"{version}.mar"), "probe", version, "", {}, None, {}, checksum=pair * 32)
        for version, pair in found.items()
    ]
    start = restore(facts, FORMAT_1, sizes or {}, defaults or {}, {})
    return start.models["probe"], "\n".join(start.lines)


SEEN = {"1.0": "a1", "2.0": "b2", "4.0": "d4"}


def test_a_file_of_format_1_is_read():
    model, said = restored(SEEN)
    assert [each.version for each in model.archives] == ["1.0", "2.0"]
    assert (model.default, model.sizes) == ("1.0", {"workers": 0, "max_workers": 4})
    assert model.chosen == {"1.0": {"workers": 0, "max_workers": 4, "batch_size": 8}, "2.0": {}}
    assert "warning: 3.0 is missing, so deploy it again" in said
    assert "probe-3.0-c3c3c3c3c3c3c3c3.mar" in said


@pytest.mark.parametrize(
    ("version", "default"), [("4.0", "4.0"), ("2.0", "2.0"), ("1.1", "1.1"), ("0.9", "1.0")]
)
def test_an_archive_never_seen_is_loaded_and_is_the_default_if_it_is_higher(version, default):
    model, _ = restored(SEEN | {version: "ee"})
    assert (model.default, model.chosen[version]) == (default, {})
    assert model.earlier_defaults == ["1.0" if default == version else version]


def test_flags_win_over_the_file():
    model, said = restored(SEEN, {"workers": 2}, {"probe": "4.0"})
    assert (model.default, model.sizes) == ("4.0", {"workers": 2})
    assert model.chosen["1.0"] == {"workers": 2, "batch_size": 8}
    assert "the default is 4.0, as you ask, and not 1.0" in said


def test_a_default_whose_archive_has_gone_is_named():
    model, said = restored({"2.0": "b2"})
    assert model.default == "2.0"
    assert "warning: the default was 1.0, whose archive has gone" in said
    said = "\n".join(restore([], FORMAT_1, {}, {}, {}).lines)
    assert "probe: warning: it is not served, as the archive of its default, 1.0, has gone" in said


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 2', "has format 2, from a later tensorferry"),
        ("}\n}", "", "is damaged"),
        ('"default": "1.0"', '"default": 1', "expected default to be text"),
        ('"default"', '"defualt"', 'unknown field "defualt"'),
        ('"batch_size": 8', '"batch_size": 0', '"batch_size" cannot be'),
        ('"probe-3.0', '"../probe-3.0', "expected archive to be a .mar file's name"),
    ],
)
def test_a_file_that_cannot_be_used_stops_the_start(archives, tmp_path, old, new, cause):
    path = tmp_path / "state.json"
    path.write_text(FORMAT_1.read_text().replace(old, new))
    with pytest.raises(Error, match=f"the state file {path} .*delete it") as caught:
        tensorferry.serve(archives["1.0"], state_file=path)
    assert cause in str(caught.value)


def test_each_list_of_archives_has_its_own_file(tmp_path, monkeypatch):
    a, b = tmp_path / "a.mar", tmp_path / "b.mar"
    paths = [usual_path(places, {}) for places in ([tmp_path], [a], [b], [a, b])]
    assert len(set(paths)) == 4
    assert {path.parent for path in paths} == {tmp_path}
    assert usual_path([], {"model_store": tmp_path, "load_models": "all"}) == paths[0]
    monkeypatch.chdir(tmp_path)
    assert usual_path([Path("b.mar"), Path("a.mar")], {}).absolute() == paths[3]

    shutil.copy(FORMAT_1, paths[0])
    start = restore([ArchiveFacts(a, "probe", "4.0", "", {}, None, {})], paths[1], {}, {}, {})
    assert start.defaults == {"probe": "4.0"}
    assert f"Not restored: {paths[0]} has changes to probe" in start.lines[0]


@pytest.mark.parametrize("engine", ["torchserve", "ray"], ids=["stock", "cluster"])
@pytest.mark.parametrize(
    "option",
    [{"workers": (0, 2)}, {"idle_timeout": 5}, {"state_file": "x"}, {"log_format": "json"}],
    ids=lambda option: next(iter(option)),
)
def test_other_engines_refuse_what_they_cannot_do(archives, engine, option):
    with pytest.raises(Error, match="only the native engine takes"):
        tensorferry.serve(archives["1.0"], engine=engine, **option)
