"""A model's own packages: recorded by pack, checked by serve, and installed only when asked."""

import json
import os
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from click.testing import CliRunner

import tensorferry
from benchmarks.archiver import archive
from tensorferry import Error
from tensorferry.cli import main
from tensorferry.engines.archives import prepare_environment
from tensorferry.files.mar import read_archive
from tensorferry.files.requirements import read_requirements, requirements_in, unmet
from tests.paths import PROBE

HANDLER = """
import tensorferry
class Handler(tensorferry.TensorHandler):
    def load(self, model_dir): return lambda x: __import__("ferry_sample").VERSION
"""
SAVED = """# pinned \\
--extra-index-url https://${TOKEN}@example.com/simple
numpy>=1.26  # arrays, é
PyYAML==6.0.1 \\
    --hash=sha256:aa \\
    --hash=sha256:bb
    # via nothing
-r more\\base.txt
tool @ git+https://example.com/tool.git#subdirectory=lib
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it(tmp_path, encoding):
    (tmp_path / "r.txt").write_bytes(SAVED.replace("\n", "\r\n").encode(encoding))
    (tmp_path / "more").mkdir()
    (tmp_path / "more" / "base.txt").write_text("--requirement=last.txt")
    (tmp_path / "more" / "last.txt").write_text('pywin32; os_name == "nt"\\')
    assert read_requirements(tmp_path / "r.txt") == [
        "--extra-index-url https://${TOKEN}@example.com/simple",
        "numpy>=1.26",
        "PyYAML==6.0.1 --hash=sha256:aa --hash=sha256:bb",
        'pywin32; os_name == "nt"',
        "tool @ git+https://example.com/tool.git#subdirectory=lib",
    ]


@pytest.mark.parametrize(
    ("line", "kept"),
    [
        ("git+https://x.org/a.git#egg=tool", "tool @ git+https://x.org/a.git"),
        ("-e git+https://x.org/a.git@9f#egg=tool[all]", "tool[all] @ git+https://x.org/a.git@9f"),
        (
            "git+ssh://git@x.org/a#egg=tool&subdirectory=b",
            "tool @ git+ssh://git@x.org/a#subdirectory=b",
        ),
        (
            "https://x.org/tool-1%2Bcpu-py3-none-any.whl; os_name != ''",
            "tool @ https://x.org/tool-1%2Bcpu-py3-none-any.whl ; os_name != ''",
        ),
        ("tool @ https://x.org/a.zip; os_name != ''", "tool @ https://x.org/a.zip ; os_name != ''"),
    ],
)
def test_a_url_that_tells_its_packages_name(tmp_path, line, kept):
    (tmp_path / "r.txt").write_text(line)
    assert read_requirements(tmp_path / "r.txt") == [kept]
    assert [package.name for package in requirements_in(kept.encode())[0]] == ["tool"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("-e .", "editable checkout"),
        ("./libs/mine", "local path"),
        ("mine-1.0-py3-none-any.whl", "local path"),
        ("C:\\libs\\mine", "local path"),
        ("mine @ file:///libs/mine", "local path"),
        ("six @ file:///home/conda/feedstock_root/six_17/work", "pip list --format=freeze"),
        ('six; python_version ~= "3"', "expected a requirement"),
        ("-e git+https://example.com/tool.git", "NAME @ URL"),
        ("--find-links wheels", "local path"),
        ("git+https://example.com/tool.git", "NAME @ URL"),
        ("numpy=1.26", "expected a requirement"),
        ("-c pins.txt", "no constraints"),
        ("--upgrade", "no option"),
        ("-r r.txt", "includes itself"),
        ("-r absent.txt", "cannot read"),
    ],
)
def test_what_a_server_could_not_install_is_refused(pack, tmp_path, line, cause):
    (tmp_path / "r.txt").write_text(f"numpy\n{line}\n")
    with pytest.raises(Error, match=cause) as refusal:
        pack(None, handler=PROBE, requirements=tmp_path / "r.txt")
    assert "r.txt: line 2" in str(refusal.value) or "absent" in line


def test_versions_markers_and_extras_are_checked(tmp_path, monkeypatch):
    (tmp_path / "has_extra-2.0rc1.dist-info").mkdir()
    (tmp_path / "has_extra-2.0rc1.dist-info" / "METADATA").write_text(
        'Name: has-extra\nVersion: 2.0rc1\nRequires-Dist: absent-part; extra == "all"\n'
    )
    monkeypatch.syspath_prepend(tmp_path)
    lines = b'Has.Extra>1\nhas-extra<1\nhas-extra[all]\nabsent>=2\nother; os_name == "nt"'
    assert unmet(requirements_in(lines)[0]) == [
        "has-extra<1 is installed as 2.0rc1",
        "absent-part is not installed, for has-extra[all]",
        "absent>=2 is not installed",
    ]


def test_extras_that_include_each_other_are_followed(tmp_path, monkeypatch):
    parts = ['nest[io]; extra == "all"', 'nest[all]; extra == "io"', 'absent; extra == "io"']
    parts += ['old>=1.9.*; extra == "other"', "not-an-extra"]
    (tmp_path / "nest-1.dist-info").mkdir()
    (tmp_path / "nest-1.dist-info" / "METADATA").write_text(
        "\nRequires-Dist: ".join(["Name: nest\nVersion: 1", *parts])
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert unmet(requirements_in(b"nest[all]")[0]) == ["absent is not installed, for nest[all]"]


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    """Its handler imports the package only when called, so it packs without it."""
    folder = tmp_path_factory.mktemp("requiring")
    (folder / "handler.py").write_text(HANDLER)
    (folder / "r.txt").write_text("numpy\nferry-sample==1.0\n", encoding="utf-16")
    options = {"handler": folder / "handler.py", "requirements": folder / "r.txt"}
    return tensorferry.pack(None, name="m", store=folder, progress=False, **options)


def test_inspect_shows_what_an_archive_needs(packed):
    shown = CliRunner().invoke(main, ["inspect", str(packed)]).output
    assert "needs Python 3.9 or later; torch 2.4 or later\n" in shown
    assert "requirements: numpy, ferry-sample==1.0\n" in shown
    facts = json.loads(CliRunner().invoke(main, ["inspect", str(packed), "--json"]).output)
    assert facts["requirements"] == ["numpy", "ferry-sample==1.0"]


def test_serve_names_what_is_missing(packed):
    said = "ferry-sample==1.0 is not installed. Install them, or"
    with pytest.raises(Error, match=said):
        tensorferry.serve(packed)
    assert said in CliRunner().invoke(main, ["serve", str(packed)]).output
    prepare_environment([read_archive(packed)], {"install_py_dep_per_model": True}, install=False)


def test_serve_installs_when_asked(packed, tmp_path):
    venv.create(tmp_path / "venv", symlinks=True)
    [site] = tmp_path.glob("venv/lib/*/site-packages")
    (site / "borrowed.pth").write_text("\n".join(filter(None, sys.path)))
    script = f"""
import tensorferry
with tensorferry.serve({str(packed)!r}, install_requirements=True) as server:
    print(server.client().predict("m", 0))
"""

    def serve():
        command = [tmp_path / "venv" / "bin" / "python", "-c", script]
        offline = {**os.environ, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
        return subprocess.run(command, env=offline, capture_output=True, text=True)

    assert "No matching distribution found for ferry-sample" in serve().stderr
    with zipfile.ZipFile(tmp_path / "ferry_sample-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("ferry_sample.py", "VERSION = 'one'")
        about = "ferry_sample-1.0.dist-info"
        wheel.writestr(
            f"{about}/METADATA", "Metadata-Version: 2.1\nName: ferry-sample\nVersion: 1.0"
        )
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")
        wheel.writestr(f"{about}/RECORD", "")
    run = serve()
    assert run.stdout == "one\n", run.stderr
    assert Path(site, "ferry_sample.py").exists()


def test_a_plain_archive_starts_with_a_warning(tmp_path, capsys):
    (tmp_path / "r.txt").write_text("ferry-sample\n./bundled.whl\n-e .\n")
    plain = archive(tmp_path, "probe", PROBE, requirements_file=tmp_path / "r.txt")
    with tensorferry.serve(plain) as server:
        assert server.client().predict("probe", ("echo", 7)) == 7
    assert "ferry-sample is not installed" in capsys.readouterr().err


def test_pack_says_when_an_import_needs_pythonpath(pack, tmp_path, monkeypatch):
    (tmp_path / "lib" / "my_helpers").mkdir(parents=True)
    (tmp_path / "handler.py").write_text("import my_helpers.text")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "lib"))
    with pytest.raises(
        Error, match=r"through PYTHONPATH.*Add \S+/lib/my_helpers with --extra-file"
    ):
        pack(None, handler=tmp_path / "handler.py")
