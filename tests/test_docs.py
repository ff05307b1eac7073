"""The docs' code, run. A block marked `py` is a fragment, and only has to compile."""

import ast
import io
import re
import shlex
import shutil

import pytest
import torch
import transformers
from PIL import Image

import tensorferry
from benchmarks.archiver import archive
from tests.paths import ROOT, TEST_HANDLERS
from tests.served.helpers import key_of
from tests.test_public_api import flags

GPT = "distilbert/distilgpt2"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]

# These have tests of their own: see test_installed.py, test_tutorial.py and tests/docs/.
FOLLOWED = ["README.md", "tutorial.md", "client.md", "protocol.md", "wire-format.md"]
FOLLOWED += ["monitoring.md", "ray.md", "security.md", "serving.md"]
FOLLOWED += ["batching.md", "handlers.md", "packing.md", "sessions.md", "signatures.md"]
LOOKUP_PAGES = [page for page in PAGES if page.name not in FOLLOWED]


def blocks(page, *languages):
    return re.findall(rf"(?ms)^```(?:{'|'.join(languages)})\n(.*?)^```", page.read_text())


def commands(page):
    text = "".join(blocks(page, "sh", "bash", "console")).replace("\\\n", "")
    lines = re.findall(r"(?m)^(?:\$ )?tensorferry (.*)", text)
    return [shlex.split(line, comments=True) for line in lines]


@pytest.fixture(scope="module")
def store(tmp_path_factory, pose_file):
    folder = tmp_path_factory.mktemp("store")
    streaming = ROOT / "handlers" / "text_stream_handler.py"
    tensorferry.pack(GPT, name="gpt", handler=streaming, store=folder)
    tensorferry.pack(pose_file, name="pose", examples=[torch.rand(1, 3, 320, 256)], store=folder)
    archive(folder, "existing", TEST_HANDLERS / "existing.py", serialized_file=pose_file)
    return folder


@pytest.fixture(scope="module")
def server(store):
    with tensorferry.serve(store) as running:
        yield running


@pytest.mark.hub
@pytest.mark.parametrize(
    "page", [p for p in LOOKUP_PAGES if blocks(p, "python")], ids=lambda p: p.name
)
def test_a_pages_python_runs(page, server, store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model_store").mkdir()
    shutil.copy(store / "pose.mar", "model_store")
    Image.new("RGB", (256, 320)).save(jpeg := io.BytesIO(), "JPEG")
    names = {"KEY": key_of(server), "jpeg_bytes": jpeg.getvalue(), "client": server.client()}
    for code in blocks(page, "python"):
        code = code.replace("localhost:7070", server.address)
        exec(code.replace("localhost:8080", server.http_address.removeprefix("http://")), names)
    if "heatmaps" in names:
        assert tuple(names["heatmaps"].shape[-3:]) == (17, 80, 64)


@pytest.mark.hub
def test_the_worked_stream_is_what_distilgpt2_generates_in_process(server):
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT)
    model = transformers.AutoModelForCausalLM.from_pretrained(GPT)
    with server.client() as client:
        assert list(client.signature("gpt").outputs) == ["id", "text"]
        for prompt in ("The ferry crossed the", "猫 猫 猫 猫"):
            tokens = list(client.stream("gpt", {"prompt": prompt, "max_tokens": 12}))
            ids = tokenizer(prompt, return_tensors="pt")
            expected = model.generate(**ids, max_new_tokens=12, do_sample=False)[0, -12:].tolist()
            assert [token["id"] for token in tokens] == expected
            shown = max(count for count, token in enumerate(tokens, 1) if token["text"])
            text = "".join(token["text"] for token in tokens)
            assert text == tokenizer.decode(expected[:shown])
            assert "\ufffd" not in text
        with pytest.raises(tensorferry.InvalidInput, match="prompt of 1 to 992 tokens"):
            list(client.stream("gpt", ""))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_fragments_compile_flags_exist_and_links_lead_somewhere(page):
    for code in blocks(page, "py"):
        ast.parse(code)
    for name, *words in commands(page):
        used = {word.partition("=")[0] for word in words if word.startswith("--")}
        known = [line.split() for line in flags() if line.startswith(f"tensorferry {name} ")]
        assert known
        assert used <= {flag for line in known for flag in line}
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "x", page.read_text())
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", prose):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]


def test_troubleshooting_quotes_errors_that_exist():
    page = (ROOT / "docs" / "troubleshooting.md").read_text().partition("## From tensorferry")[2]
    trees = (ast.parse(path.read_text()) for path in (ROOT / "src").rglob("*.py"))
    texts = "".join(str(n.value) for t in trees for n in ast.walk(t) if isinstance(n, ast.Constant))
    quotes = re.findall(r"(?m)^\| `([^`]*)`", page)
    assert len(quotes) > 10
    assert [quote for quote in quotes if quote not in texts] == []
