"""A Hugging Face model's own code, its subfolders, and downloads from a hub on this machine."""

import hashlib
import http.server
import json
import re
import threading

import huggingface_hub
import pytest
import torch
import transformers

import tensorferry
from tensorferry import Error
from tensorferry.archive import hub
from tensorferry.files.mar import read_archive
from tensorferry.runner.loading.hugging_face import load_pretrained
from tensorferry.runner.settings import Settings
from tests.packed import tiny

OLD = "a" * 40
NEW = "b" * 40
TRUSTED = {"trust_remote_code": True}
IDS = torch.tensor([[4, 5]])
CODE = """
import torch
import transformers


class Config(transformers.BertConfig):
    answer = 5.0


class BertModel(transformers.BertModel):
    def forward(self, input_ids):
        return torch.full((len(input_ids),), 7.0)


class Head(transformers.BertModel):
    def forward(self, input_ids):
        return torch.full((len(input_ids),), self.config.answer)


class Tokenizer(transformers.PreTrainedTokenizerFast):
    def encode(self, text, **options):
        return super().encode("the", add_special_tokens=False)
"""


class Hub(http.server.BaseHTTPRequestHandler):
    """Every repository has the server's `commits`. A file whose content is None is refused."""

    def do_GET(self):
        listing = re.fullmatch(r"/api/models/(\w+/\w+)(?:/revision/(\w+))?", self.path)
        file = re.fullmatch(r"/\w+/\w+/resolve/(\w+)/(.+)", self.path)
        revision = listing[2] or "main" if listing else file and file[1]
        commit = self.server.branches.get(revision, revision)
        files = self.server.commits.get(commit)
        body = files.get(file[2]) if files and file else None
        if files and listing:
            siblings = [{"rfilename": name} for name in files]
            body = json.dumps({"id": listing[1], "sha": commit, "siblings": siblings})
        if body is None:
            return self.send_error(403 if files else 404)
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", hashlib.sha1(body.encode()).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        return self.command == "GET" and self.wfile.write(body.encode())

    do_HEAD = do_GET


@pytest.fixture
def remote(tmp_path, monkeypatch):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.branches = {"main": OLD, "v1": OLD}
        server.commits = {
            commit: {"config.json": commit, "model.safetensors": commit, "onnx/model.onnx": None}
            for commit in (OLD, NEW)
        }
        address = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "ENDPOINT": address,
            "HUGGINGFACE_CO_URL_TEMPLATE": address + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_ASSETS_CACHE": str(tmp_path / "assets"),
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        assert huggingface_hub.hf_hub_url("o/m", "file").startswith(address)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def weights_of(name):
    return (hub.download(name, progress=True) / "model.safetensors").read_text()


def test_a_revision_can_be_pinned_and_the_commit_is_named(remote, capsys):
    remote.branches["main"] = NEW
    for name, commit in [("o/m", NEW), ("o/m@v1", OLD), (f"o/m@{OLD}", OLD)]:
        assert weights_of(name) == commit
        assert f"note: took o/m@{commit}" in capsys.readouterr().err
    with pytest.raises(Error, match=r"downloading o/m from Hugging Face failed: .*404"):
        weights_of("o/m@v2")


def test_a_failed_download_takes_no_older_commit(remote):
    assert weights_of("o/m") == OLD
    remote.branches["main"] = NEW
    remote.commits[NEW]["model.safetensors"] = None
    with pytest.raises(Error, match=f"failed: .*403.* downloaded before is o/m@{OLD}"):
        weights_of("o/m")
    remote.commits.clear()
    with pytest.raises(Error, match="failed"):
        weights_of("o/m")
    assert weights_of(f"o/m@{OLD}") == OLD


def test_offline_only_a_whole_download_will_do(remote, monkeypatch, capsys):
    folder = hub.download("o/m", progress=False)
    huggingface_hub.hf_hub_download("o/partial", "config.json")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert hub.download("o/m", progress=False) == folder
    assert f"warning: offline, so o/m@{OLD} may not be the latest" in capsys.readouterr().err
    (folder / "model.safetensors").unlink()
    for name in ("o/m", f"o/m@{OLD}", "o/partial"):
        with pytest.raises(Error, match="from Hugging Face failed"):
            hub.download(name, progress=False)


def test_the_subfolders_that_a_model_uses_are_taken(remote):
    wanted = ["config.json", "model.safetensors", "1_Pooling/config.json", "head/pytorch_model.bin"]
    wanted += ["additional_chat_templates/tools.jinja", "layers/__init__.py", "layers/a/b.py"]
    others = ["pytorch_model.bin", "checkpoint-9/model.safetensors", "onnx/config.json", ".git/x"]
    modules = json.dumps([{"path": path} for path in ("", "1_Pooling", "head")])
    remote.commits[OLD] = dict.fromkeys(wanted + others, "{}") | {"modules.json": modules}
    folder = hub.download("o/m", progress=False)
    assert not any((folder / name).exists() for name in others)
    for name in others:
        huggingface_hub.hf_hub_download("o/m", name)
    assert hub.files_in(folder) == sorted([*wanted, "modules.json"])


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    tiny.text_model(transformers.BertModel, tmp_path / "model")
    (tmp_path / "model" / "own.py").write_text(CODE)
    return tmp_path / "model"


def answer_of(folder, **options):
    with tensorferry.load(tensorferry.TensorHandler, model=folder, **options) as model:
        return model.predict(IDS).item()


@pytest.mark.parametrize(
    ("file", "content"),
    [
        ("config.json", {"auto_map": {"AutoModel": "own.BertModel"}}),
        ("config.json", {"auto_map": {"AutoConfig": "own.Config"}}),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": [None, "own.Tokenizer"]}}),
        ("tokenizer_config.json", {"auto_map": ["own.Tokenizer", None]}),
        ("processor_config.json", {"image_processor": {"auto_map": {"Auto": "own.Processor"}}}),
    ],
)
def test_own_code_is_refused_without_trust(folder, file, content):
    (folder / "processor_config.json").write_text("{}")
    tiny.edit_json(folder / file, **content)
    cause = f'auto_map in {file} names "own.* init: {{trust_remote_code: true}}'
    for init in ({}, {"trust_remote_code": False}, {"trust_remote_code": "false"}):
        with pytest.raises(Error, match=cause):  # a handler with a `load` of its own
            tiny.loaded("embedding", folder, init=init)
        with pytest.raises(Error, match=cause):  # as in an archive that `pack` did not make
            load_pretrained(folder, Settings(init=init))


def test_trusted_code_gives_the_answer(folder):
    classes = {"AutoModel": "own.BertModel", "AutoModelForMaskedLM": "own.Head"}
    tiny.edit_json(folder / "config.json", auto_map=classes | {"AutoConfig": "own.Config"})
    assert answer_of(folder, init=TRUSTED) == 7
    for name in ("Head", "AutoModelForMaskedLM"):
        config = {"tensorferry": {"model_class": name}}
        assert answer_of(folder, init=TRUSTED, config=config) == 5
    assert answer_of(folder, init=TRUSTED | {"answer": 3.0}, config=config) == 3
    (folder / "eight.py").write_text("EIGHT = 8.0")
    (folder / "own.py").write_text("from .eight import EIGHT" + CODE.replace("7.0", "EIGHT"))
    assert answer_of(folder, init=TRUSTED) == 8

    tiny.edit_json(folder / "config.json", architectures=["BertForMaskedLM"])
    with pytest.raises(Error, match='name one of "BertModel", "Head" in the setting model_class'):
        answer_of(folder, init=TRUSTED)
    tiny.edit_json(folder / "config.json", auto_map={"AutoModel": "own.BertModel"})
    assert answer_of(folder, init=TRUSTED) == 8


def test_a_ready_made_handler_uses_a_trusted_tokenizer(folder):
    tiny.saved(folder, tiny.reciting([4, 5, 6, 2], 20))
    own = {"auto_map": {"AutoTokenizer": [None, "own.Tokenizer"]}, "tokenizer_class": "Tokenizer"}
    tiny.edit_json(folder / "tokenizer_config.json", **own)
    with tiny.loaded("text_stream", folder, init=TRUSTED) as model:
        assert [token["text"] for token in model.stream("it rains")] == [" ferry", " crosses"]


def test_code_from_another_repository_goes_into_the_archive(remote, folder, pack, monkeypatch):
    remote.branches["main"] = NEW
    remote.commits[OLD]["own.py"] = CODE.replace("7.0", "9.0")
    tiny.edit_json(folder / "config.json", auto_map={"AutoModel": "o/code--own.BertModel"})
    init = TRUSTED | {"code_revision": "v1"}
    with pytest.raises(Error, match=r"o/code, whose own\.py differs"):
        pack(folder, init=init)
    (folder / "own.py").unlink()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # for the process that tries the archive
    archive = pack(folder, init=init, examples=[IDS])
    assert "pretrained/own.py" in read_archive(archive).files
    assert "o/code--own" in (folder / "config.json").read_text()
    remote.commits.clear()
    with tensorferry.load(archive) as model:
        assert model.predict(IDS).item() == 9


def test_a_revision_in_init_is_not_ignored(folder, pack):
    with pytest.raises(Error, match="name the model OWNER/MODEL@REVISION"):
        pack(folder, init={"revision": "v1"})


def test_a_config_from_a_later_major_version_is_refused(folder):
    tiny.edit_json(folder / "config.json", transformers_version="99.0.0")
    with pytest.raises(Error, match=r"saved by transformers 99\.0\.0.* would answer wrongly"):
        load_pretrained(folder, Settings())
