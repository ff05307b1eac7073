"""Every format that torch-model-archiver writes, and names other than the archive's own."""

import io
import json
import shutil
import tarfile

import pytest

import tensorferry
from tensorferry import Error
from tensorferry.engines.archives import find_archives
from tensorferry.engines.manage.reloading import Watcher
from tensorferry.engines.native.state.restoring import restore, usual_path
from tensorferry.files.mar import MANIFEST, open_as_mar, read_archive, unpack
from tests.managed.helpers import manage
from tests.moving.conftest import FACTORS, FILES
from tests.moving.helpers import command, score

ABOUT = json.dumps({"model": {"modelName": "m", "handler": "h.py"}}).encode()


def tar_of(path, files, *others):
    with tarfile.open(path, "w:gz") as tar:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            tar.addfile(entry, io.BytesIO(data))
        for entry in others:
            tar.addfile(entry)
    return path


def test_a_store_is_served_whole_and_an_archive_under_another_name(server):
    with server.client() as client:
        for name, factor in {**FACTORS, "scorer": FACTORS["b"]}.items():
            assert score(client, name) == {"model": name, "y": 7 * factor}


@pytest.mark.parametrize("name", FILES)
def test_inspect_takes_each_format(store, name):
    assert f"model {name} 1.0" in command("inspect", store / FILES[name])
    unpacked = read_archive(store / FILES[name])
    assert {"scorer.py", "factor.txt", MANIFEST} == set(unpacked.files)


def test_load_takes_a_tar_and_a_folder(tmp_path):
    source = "import tensorferry\nclass H(tensorferry.TensorHandler): load = lambda *_: abs"
    path = tar_of(tmp_path / "m.tar.gz", {"m/h.py": source.encode(), f"m/{MANIFEST}": ABOUT})
    unpack(read_archive(path), tmp_path / "m")
    for archive in (path, tmp_path / "m"):
        with tensorferry.load(archive) as model:
            assert model.predict(-3) == 3


def test_deployed_and_registered_formats_are_kept_for_a_restart(server, store):
    server.deploy(f"from_folder={store / 'c'}")
    command("deploy", f"from_tar={store / 'b.tar.gz'}", "--address", server.address)
    assert manage(server, "POST", "/models", url="c", model_name="registered")[0] == 200
    with server.client() as client:
        answers = [score(client, name)["y"] for name in ("from_folder", "from_tar", "registered")]
    assert answers == [28, 21, 28]
    kept = {
        each.name: each.checksum for each in restore([], server.state_file, {}, {}, {}).archives
    }
    folder, tar = (read_archive(store / file).checksum for file in ("c", "b.tar.gz"))
    assert kept == {"from_folder": folder, "from_tar": tar, "registered": folder}


@pytest.mark.parametrize("top", ["m/", "./", "./m/", ""])
def test_a_tar_may_have_a_top_folder_or_none(tmp_path, top):
    files = {"deep/weights": bytes(range(256)) * 5000, MANIFEST: ABOUT}
    path = tar_of(tmp_path / "m.tar.gz", {top + name: data for name, data in files.items()})
    unpack(archive := read_archive(path), tmp_path / "out")
    assert {name: (tmp_path / "out" / name).read_bytes() for name in archive.files} == files
    with open_as_mar(archive) as file:
        (tmp_path / "m.mar").write_bytes(file.read())
    assert read_archive(tmp_path / "m.mar").checksum == archive.checksum
    assert read_archive(tmp_path / "out").checksum == archive.checksum
    assert len(find_archives([tmp_path])) == 1  # they are the same archive


@pytest.mark.parametrize("name", ["../outside", "m/../../outside", "{tmp}/outside"])
def test_a_path_that_leaves_the_archive_is_refused(tmp_path, name):
    path = tar_of(tmp_path / "m.tar.gz", {f"m/{MANIFEST}": ABOUT, name.format(tmp=tmp_path): b"x"})
    with pytest.raises(Error, match=r"m\.tar\.gz: .* to stay inside the archive"):
        tensorferry.serve(path)
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("kind", [tarfile.SYMTYPE, tarfile.LNKTYPE, tarfile.FIFOTYPE])
def test_a_link_in_a_tar_is_refused(tmp_path, kind):
    link = tarfile.TarInfo("m/link")
    link.type, link.linkname = kind, str(tmp_path)
    with pytest.raises(Error, match='"m/link" to be a plain file'):
        read_archive(tar_of(tmp_path / "m.tar.gz", {f"m/{MANIFEST}": ABOUT}, link))


def test_a_store_may_hold_other_things(store, tmp_path):
    shutil.copy(store / "a.mar", tmp_path / "old.model")
    (tmp_path / "tokenizer.model").write_bytes(b"\n\x05<unk>")
    (tmp_path / "logs").mkdir()
    link = tarfile.TarInfo("data/latest")
    link.type = tarfile.SYMTYPE
    tar_of(tmp_path / "data.tar.gz", {"/data/rows.csv": b"1"}, link)
    assert [each.name for each in find_archives([tmp_path])] == ["a"]


@pytest.mark.parametrize("lost", [4, 200])
def test_a_cut_tar_is_refused(store, tmp_path, lost):
    (tmp_path / "b.tar.gz").write_bytes((store / "b.tar.gz").read_bytes()[:-lost])
    with pytest.raises(Error, match=r"damaged tar\.gz"):
        find_archives([tmp_path])


def test_a_folders_links_are_followed_but_not_in_a_circle(store, tmp_path):
    folder = shutil.copytree(store / "c", tmp_path / "c")
    (tmp_path / "weights").mkdir()
    (tmp_path / "weights" / "w.bin").write_bytes(b"123")
    (folder / "model").symlink_to(tmp_path / "weights")
    unpack(read_archive(folder), tmp_path / "out")
    assert (tmp_path / "out" / "model" / "w.bin").read_bytes() == b"123"
    (tmp_path / "weights" / "back").symlink_to(folder)
    with pytest.raises(Error, match="is a link to a folder that holds it"):
        read_archive(folder)


def test_an_unpacked_archive_is_watched_whole_and_gets_no_state_file(store, tmp_path):
    folder = shutil.copytree(store / "c", tmp_path / "c")
    watcher = Watcher(lambda: [folder])
    (folder / "factor.txt").write_text("55")
    assert (watcher.poll(), watcher.poll()) == (set(), {folder})
    paths = {usual_path([place], {}) for place in (folder, f"one={folder}", f"two={folder}")}
    assert [path.parent for path in paths] == [tmp_path] * 3


def test_a_files_own_name_may_have_an_equals_sign(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(store / "a.mar", "lr=0.1.mar")
    assert [each.name for each in find_archives(["lr=0.1.mar", "x=lr=0.1.mar"])] == ["a", "x"]
    assert "'absent.mar' does not exist" in command("serve", "x=absent.mar", status=2)
